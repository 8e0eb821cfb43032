"""Writes the tests' small faults in the text form, as seeds for the fuzzers."""

import sys
from pathlib import Path

from test_spellings import ALL

for name, spelling in ALL.items():
    spelling.record(Path(sys.argv[1]) / f"{name}.json")
