"""Each suite's results on disk, one file for each entry, so that a part can be run again."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import quote

from suite import Outcome, Result, seed_of


@dataclass
class Entry:
    name: str
    # Of the framework.
    version: str
    samples: int
    results: list[Result]


def save(folder: Path, entry: Entry) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # The names of JAX's harnesses are longer than a file's may be.
    file = folder / f"{quote(entry.name, safe='')[:80]}-{seed_of(entry.name):08x}.json"
    file.write_text(json.dumps(asdict(entry)))


def load(folder: Path) -> list[Entry]:
    entries = []
    for file in folder.glob("*.json"):
        fields = json.loads(file.read_text())
        rows = fields.pop("results")
        results = [Result(**row | {"outcome": Outcome(row["outcome"])}) for row in rows]
        entries.append(Entry(**fields, results=results))
    return sorted(entries, key=lambda entry: entry.name)
