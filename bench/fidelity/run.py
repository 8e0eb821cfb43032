#!/usr/bin/env python3
"""Runs one framework's own test inputs through the recorder and the engine.

It fails on a recording error, and on a difference that `replay` does not report and that
tolerated.py does not list. docs/coverage.md has the method, and page.py writes it.
"""

import argparse
import gc
import importlib
import shutil
import sys
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

import results
from suite import Outcome, choose
from tolerated import is_failure
from trial import Trials

SAMPLES = {"torch": 12, "jax": 12, "tensorflow": 8}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SAMPLES)
    parser.add_argument("--results", type=Path, default=Path("build/fidelity"), metavar="DIR")
    parser.add_argument("--samples", type=int, metavar="N", help="the most cases in each batch")
    parser.add_argument("--only", nargs="+", metavar="PATTERN", help="run these entries again")
    parser.add_argument("--entries", type=int, metavar="N", help="run a seeded choice of entries")
    parser.add_argument("--seed", type=int, default=0, help="of that choice")
    parser.add_argument("--verbose", action="store_true", help="also list reported differences")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    suite = importlib.import_module(f"{options.suite}_suite")
    samples = options.samples or SAMPLES[options.suite]
    folder = options.results / options.suite
    names = suite.entries(samples)
    if options.only:
        names = [name for name in names if any(fnmatchcase(name, x) for x in options.only)]
    if options.entries:
        names = choose(names, options.entries, options.seed)
    if not names:
        sys.exit("no entry has such a name")
    is_whole = not (options.only or options.entries)
    if is_whole:
        shutil.rmtree(folder, ignore_errors=True)

    trials, tally, failures = Trials(options.suite, suite.to_array), Counter(), 0
    for name in names:
        # Every recording searches the live objects, and imports and caches leave a million.
        gc.collect()
        gc.freeze()
        found = [result for batch in suite.batches(name, samples) for result in trials.run(batch)]
        results.save(folder, results.Entry(name, suite.VERSION, samples, found))
        for result in found:
            tally[result.outcome.value] += 1
            failed = is_failure(options.suite, name, result)
            failures += failed
            agrees = result.outcome in (Outcome.MATCHES, Outcome.RAISES)
            if failed or (options.verbose and not agrees):
                case = f"{name}, {result.dtype}, {result.label}"
                print(f"{result.outcome.value}: {case}: {result.detail}", flush=True)
    if is_whole and (missed := sorted(suite.REQUIRED_OPS - trials.op_names)):
        print(f"no case runs {', '.join(missed)}")
        failures += len(missed)
    gc.unfreeze()
    counts = ", ".join(f"{count} {outcome}" for outcome, count in tally.most_common())
    print(f"{options.suite}: {len(names)} entries; {counts}; {failures} failures")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
