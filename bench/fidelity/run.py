#!/usr/bin/env python3
"""Runs one framework's own test inputs through the recorder and the engine.

It fails on a recording error, on a difference that `replay` does not report and waivers.py does not
cover, and on a waiver that covers nothing. docs/coverage.md has the method, and page.py writes it.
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
from checker import Checker
from suite import FAILURES, Outcome, choose
from waivers import machine_traits, waivers_on

SAMPLES = {"torch": 12, "jax": 12, "tensorflow": 8}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SAMPLES)
    parser.add_argument("--results", type=Path, default=Path("build/fidelity"), metavar="DIR")
    parser.add_argument("--samples", type=int, metavar="N", help="the most cases in each batch")
    parser.add_argument("--only", nargs="+", metavar="PATTERN", help="run these entries again")
    parser.add_argument("--entries", type=int, metavar="N", help="run a seeded choice of entries")
    parser.add_argument("--seed", type=int, default=0, help="of that choice")
    parser.add_argument(
        "--verbose", action="store_true", help="list all differences, and opaque ops"
    )
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    suite = importlib.import_module(f"{options.suite}_suite")
    samples = options.samples or SAMPLES[options.suite]
    folder = options.results / options.suite
    names = every_name = suite.entries(samples)
    if options.only:
        names = [name for name in names if any(fnmatchcase(name, x) for x in options.only)]
    if options.entries:
        names = choose(names, options.entries, options.seed)
    if not names:
        sys.exit("no entry has such a name")
    is_whole = not (options.only or options.entries)
    if is_whole:
        shutil.rmtree(folder, ignore_errors=True)

    waivers = waivers_on(options.suite, machine_traits(suite.KERNELS))
    checker, tally, failures = Checker(options.suite, suite.to_array), Counter(), 0
    for name in names:
        # Every recording searches the live objects, and imports and caches leave a million.
        gc.collect()
        gc.freeze()
        own = [waiver for waiver in waivers if waiver.is_for(name)]
        found = [x for batch in suite.batches(name, samples) for x in checker.run(batch, own)]
        results.save(folder, results.Entry(name, suite.VERSION, samples, found))
        for result in found:
            tally[result.outcome.value] += 1
            failed = result.outcome in FAILURES
            failures += failed
            agrees = result.outcome in (Outcome.MATCHES, Outcome.RAISES)
            if options.verbose and result.opaque and not result.special:
                print(f"opaque: {name}, {result.dtype}, {result.label}: {', '.join(result.opaque)}")
            if failed or (options.verbose and not agrees):
                case = f"{name}, {result.dtype}, {result.label}"
                print(f"{result.outcome.value}: {case}: {result.detail}", flush=True)
    if is_whole and (missed := sorted(suite.REQUIRED_OPS - checker.op_names)):
        print(f"no case runs {', '.join(missed)}")
        failures += len(missed)
    skipped = set(every_name) - set(names)
    for waiver in waivers:
        is_complete = samples == SAMPLES[options.suite] and not any(map(waiver.is_for, skipped))
        if is_complete and waiver not in checker.used_waivers:
            print(f"unused waiver: {waiver.entries}, {waiver.result}")
            failures += 1
    gc.unfreeze()
    counts = ", ".join(f"{count} {outcome}" for outcome, count in tally.most_common())
    print(f"{options.suite}: {len(names)} entries; {counts}; {failures} failures")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
