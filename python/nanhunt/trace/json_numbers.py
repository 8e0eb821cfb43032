"""JSON as traces write it: compact, with the non-finite numbers as strings."""

import json
import math
from typing import Any


def spell_numbers(value: Any) -> Any:
    """A copy of `value` in which every number is one that JSON has."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(float(value))
    if isinstance(value, complex):
        return [spell_numbers(value.real), spell_numbers(value.imag)]
    if isinstance(value, dict):
        return {key: spell_numbers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [spell_numbers(item) for item in value]
    return value


def to_json(value: Any) -> str:
    return json.dumps(spell_numbers(value), separators=(",", ":"), ensure_ascii=False)


def to_json_bytes(value: Any) -> bytes:
    # A file name may hold bytes that are not UTF-8.
    return to_json(value).encode("utf-8", errors="replace")
