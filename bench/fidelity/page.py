#!/usr/bin/env python3
"""Writes docs/coverage.md from the results that run.py left."""

import argparse
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import results
from results import Entry
from suite import FAILURES, Outcome, Result

TITLES = {"torch": "PyTorch", "jax": "JAX", "tensorflow": "TensorFlow"}
REPORTED = (Outcome.NOT_REPRODUCED, Outcome.NOTED)
HEAD = Path(__file__).with_name("page_head.md")


def group_of(entry: Entry) -> str:
    """JAX's harnesses are named `group/harness`."""
    return entry.name.split("/")[0]


def wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, 115, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )


def names(items: Iterable[str]) -> str:
    return ", ".join(f"`{item}`" for item in sorted(set(items))) or "none"


def column_of(result: Result) -> str:
    if result.outcome in FAILURES:
        return "failed"
    if result.outcome is Outcome.WAIVED:
        return "waived"
    return "reported" if result.outcome in REPORTED else "match"


def outcome_table(entries: list[Entry]) -> str:
    columns = ("match", "reported", "waived", "failed")
    rows = defaultdict(Counter)
    for entry in entries:
        for result in entry.results:
            dtype = result.dtype if "float" in result.dtype else "other"
            values = "special" if result.special else "ordinary"
            rows[values, dtype][column_of(result)] += 1
    lines = [f"| Values | Type | {' | '.join(columns)} |", "|---|---|" + "--:|" * len(columns)]
    for (values, dtype), counts in sorted(rows.items()):
        cells = " | ".join(f"{counts[column]:,}" for column in columns)
        lines.append(f"| {values} | {dtype} | {cells} |")
    return "\n".join(lines)


def recomputed_share(suite: str, entries: list[Entry]) -> str:
    """JAX has a harness for each type. The entries of the others all have float32."""

    def counts(result: Result) -> bool:
        return not result.special and (suite == "jax" or result.dtype == "float32")

    def is_recomputed(entry: Entry) -> bool:
        return all(
            not result.opaque and column_of(result) == "match"
            for result in filter(counts, entry.results)
        )

    recomputed = sum(map(is_recomputed, entries))
    return (
        f"**{recomputed:,} of {len(entries):,} entries ({recomputed / len(entries):.1%})** match "
        f"with no opaque op, on ordinary values{'' if suite == 'jax' else ' in float32'}."
    )


def waived_differences(entries: list[Entry]) -> list[str]:
    by_reason = defaultdict(list)
    for entry in entries:
        for reason in (reason for result in entry.results for reason in result.reasons):
            by_reason[reason].append(group_of(entry))
    return [wrapped(f"- Waived in {names(x)}. {reason}", "  ") for reason, x in by_reason.items()]


def groups_reported(entries: list[Entry], special: bool) -> set[str]:
    return {
        group_of(entry)
        for entry in entries
        if any(x.outcome in REPORTED and x.special == special for x in entry.results)
    }


def section(suite: str, entries: list[Entry]) -> str:
    opaque = {op for entry in entries for result in entry.results for op in result.opaque}
    ordinary, special = (groups_reported(entries, special) for special in (False, True))
    unit = "harnesses from each group" if suite == "jax" else "cases of each entry, type and kind"
    kinds = "Groups" if suite == "jax" else "Entries"
    facts = [
        f"- Ops that are opaque in some case: {len(opaque)}.",
        wrapped(f"- Reported on ordinary values: {names(ordinary)}.", "  "),
        f"- {kinds} reported on special values: {len(special)}.",
        *waived_differences(entries),
    ]
    parts = [
        f"## {TITLES[suite]} {entries[0].version}",
        wrapped(f"{recomputed_share(suite, entries)} At most {entries[0].samples} {unit} are run."),
        outcome_table(entries),
        "\n".join(facts),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("build/fidelity"), metavar="DIR")
    parser.add_argument("--output", type=Path, default=Path("docs/coverage.md"), metavar="FILE")
    options = parser.parse_args()
    found = {suite: results.load(options.results / suite) for suite in TITLES}
    sections = [section(suite, entries) for suite, entries in found.items() if entries]
    if not sections:
        parser.error(f"{options.results} holds no results")
    options.output.write_text("\n".join([HEAD.read_text(), *sections]))


if __name__ == "__main__":
    main()
