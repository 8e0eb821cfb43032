"""Checks JSON against the files in schemas/."""

import json
from functools import cache
from pathlib import Path

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

SCHEMAS = Path(__file__).parents[2] / "schemas"


def read_schema(name):
    return json.loads((SCHEMAS / f"{name}.schema.json").read_text())


def closed(schema):
    """The schema, refusing fields that it does not describe.

    The published ones allow them, since later releases add fields. What this release writes must
    all be described.
    """
    if isinstance(schema, list):
        return [closed(entry) for entry in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {key: closed(value) for key, value in schema.items()}
    if "properties" in schema and "type" in schema:
        copy.setdefault("additionalProperties", False)
    return copy


@cache
def validator(name, part=None, strict=True):
    schema = read_schema(name)
    if part is not None:
        schema = {"$defs": schema["$defs"], "$ref": f"#/$defs/{part}"}
    return Draft202012Validator(closed(schema) if strict else schema)


def assert_valid(document, name, part=None):
    error = best_match(validator(name, part).iter_errors(document))
    assert error is None, f"at {error.json_path}: {error.message[:500]}"
