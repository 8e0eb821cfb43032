"""Writes the tests' small faults in the text form, and a run log, as seeds for the fuzzers."""

import math
import sys
from pathlib import Path

from simulated_runs import judge, simulate
from test_spellings import ALL

for name, spelling in ALL.items():
    spelling.record(Path(sys.argv[1]) / f"{name}.json")

judge(simulate(sys.argv[1], range(40)), 40, math.nan)
