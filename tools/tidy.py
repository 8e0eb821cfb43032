#!/usr/bin/env python3
"""Runs clang-tidy on every compiled unit, skipping those that passed with the same inputs."""

import argparse
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The kernels are checked as the emulator compiles them.
SOURCES = (".cpp", ".cu", ".cxx")


def output_of(command: list[str], folder: Path = ROOT) -> str:
    return subprocess.run(command, cwd=folder, check=True, text=True, capture_output=True).stdout


def fingerprint(entry: dict[str, str], build: Path, settings: str) -> str:
    """A hash of the file, the project's headers that it includes, its flags and the checks."""
    words = shlex.split(entry["command"])
    flags = words[: words.index("-o")]
    folder = Path(entry["directory"])
    rule = output_of([*flags, "-MM", entry["file"]], folder)
    portable_flags = " ".join(flags).replace(str(build), "").replace(str(ROOT), "")
    digest = hashlib.sha256((settings + portable_flags).encode())
    for name in shlex.split(rule.replace("\\\n", " "))[1:]:
        # A folder's unit includes its files by their absolute paths.
        digest.update((folder / name).read_bytes().replace(bytes(ROOT), b""))
    return digest.hexdigest()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder with compile_commands.json")
    parser.add_argument("cache", type=Path, help="the folder that remembers what passed")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    build = options.build.resolve()
    options.cache.mkdir(parents=True, exist_ok=True)
    version = output_of(["clang-tidy", "--version"]).strip().splitlines()[0]
    settings = version + (ROOT / ".clang-tidy").read_text()

    def passes(entry: dict[str, str]) -> bool:
        mark = options.cache / fingerprint(entry, build, settings)
        if not mark.exists():
            command = ["clang-tidy", "--quiet", "-p", str(build), entry["file"]]
            if entry["file"].endswith(".cxx"):
                command.append("--checks=-bugprone-suspicious-include")
            result = subprocess.run(command, text=True, capture_output=True)
            if result.returncode != 0:
                print(result.stdout or result.stderr, flush=True)
                return False
            mark.touch()
        return True

    entries = json.loads((build / "compile_commands.json").read_text())
    sources = {entry["file"]: entry for entry in entries if entry["file"].endswith(SOURCES)}
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(passes, sources.values()))
    print(f"clang-tidy: {sum(results)} of {len(results)} units pass")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
