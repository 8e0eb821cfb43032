"""Records cases, replays them with the `nanhunt` command, and judges the results."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from compare import KINDS, Difference, compare, tolerance_of
from nanhunt.step.recorder import RecorderOptions, make_recorder
from nanhunt.trace.dtypes import DType, decode
from suite import Batch, Case, Outcome, Result
from waivers import Waiver

# A pin would hand the replay the framework's own value.
_WITHOUT_PINS = RecorderOptions(pin_bytes=0)
_COUNTS_NOTE = "other numbers of NaN and Inf"


@dataclass
class _Recording:
    # The results of each case, up to the one that raised.
    expected: list[dict[str, Any]] = field(default_factory=list)
    error: Exception | None = None


class Checker:
    def __init__(self, framework: str, to_array: Callable[[Any], np.ndarray]) -> None:
        self.op_names: set[str] = set()
        self.used_waivers: set[Waiver] = set()
        self._framework = framework
        self._to_array = to_array

    def run(self, batch: Batch, waivers: Sequence[Waiver]) -> list[Result]:
        """`replay` reports on a whole trace, so a case that may be at fault runs again alone."""
        results = self._run_together(batch, waivers if len(batch.cases) == 1 else ())
        is_flawless = all(result.outcome is Outcome.MATCHES for result in results)
        if is_flawless or len(batch.cases) == 1:
            return results
        pairs = zip(batch.cases, results, strict=True)
        suspects = [case for case, result in pairs if result.kind] or batch.cases
        others = [case for case in batch.cases if case not in suspects]
        parts = [[case] for case in suspects] + [others] * bool(others)
        again = [x for part in parts for x in self.run(replace(batch, cases=part), waivers)]
        failed_only_together = results[0].outcome is Outcome.ERROR and not any(
            result.outcome is Outcome.ERROR for result in again
        )
        return results if failed_only_together else again

    def _run_together(self, batch: Batch, waivers: Sequence[Waiver]) -> list[Result]:
        result = partial(Result, batch.dtype, batch.special)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            try:
                recording = self._record(batch.cases, folder / "trace.h5")
                if recording.error is not None and not batch.special:
                    raise recording.error
                report = _replay(folder)
                differences = [
                    self._compare(case, expected, batch.dtype, folder, number)
                    for number, (case, expected) in enumerate(
                        zip(batch.cases, recording.expected, strict=False)
                    )
                ]
                inputs = _float_inputs(folder / "trace.h5") if waivers else np.empty(0)
            except Exception as problem:
                return [result(x.label, Outcome.ERROR, detail=repr(problem)) for x in batch.cases]
        opaque = sorted(op["name"] for op in report["opaque_ops"])
        differences += [{}] * (len(batch.cases) - len(differences))
        results = []
        for case, found in zip(batch.cases, differences, strict=True):
            outcome, said = _judge(report, recording.error, bool(found))
            covering = {
                name: next((x for x in waivers if x.covers(batch.dtype, name, each, inputs)), None)
                for name, each in found.items()
            }
            used = {waiver for waiver in covering.values() if waiver is not None}
            reasons = []
            if outcome is Outcome.SILENT and all(covering.values()):
                outcome, reasons = Outcome.WAIVED, sorted({waiver.reason.text for waiver in used})
                self.used_waivers |= used
            kind, detail = _most_serious({x: found[x] for x in found if not covering[x]} or found)
            detail = f"{detail} {said}".strip()
            results.append(result(case.label, outcome, opaque, kind, detail, reasons))
        return results

    def _record(self, cases: list[Case], path: Path) -> _Recording:
        recording = _Recording()
        arguments = [case.arguments() for case in cases]
        recorder = make_recorder(self._framework, _WITHOUT_PINS)
        recorder.start()
        try:
            for number, case in enumerate(cases):
                recording.expected.append(case.compute(arguments[number]))
                recorder.output(f"case{number}", recording.expected[-1])
        except Exception as error:
            recording.error = error
        recorder.stop(recording.error)
        recorder.write(path)
        self.op_names |= _op_names(path)
        return recording

    def _compare(
        self, case: Case, expected: dict[str, Any], dtype: str, folder: Path, number: int
    ) -> dict[str, Difference]:
        """The results that differ, by name."""
        precise = cache(partial(self._precise_results, case))
        found = {}
        for name, tensor in expected.items():
            got = np.load(folder / f"case{number}.{name}.npy")
            tolerance = tolerance_of(dtype, _type_name(tensor))
            want = self._to_array(tensor)
            difference = compare(got, want, tolerance, lambda name=name: precise().get(name))
            if difference is not None:
                found[name] = difference
        return found

    def _precise_results(self, case: Case) -> dict[str, np.ndarray]:
        if case.compute_precisely is None:
            return {}
        try:
            results = case.compute_precisely()
        except Exception:
            # Not every op takes float64, and then the difference stands.
            return {}
        return {name: self._to_array(tensor) for name, tensor in results.items()}


def _most_serious(differences: dict[str, Difference]) -> tuple[str, str]:
    """Its kind and its description."""
    if not differences:
        return "", ""
    name = min(differences, key=lambda name: KINDS.index(differences[name].kind))
    return differences[name].kind, f"{name}: {differences[name].detail}"


def _float_inputs(path: Path) -> np.ndarray:
    """The elements of all float leaves of a trace, which include the incoming gradients."""
    parts = [np.empty(0)]
    with h5py.File(path) as file:
        graph = json.loads(file["graph"][:].tobytes())
        for tensor in (graph["tensors"][x["tensor"]] for x in graph["leaves"] if "tensor" in x):
            dtype, start = DType(tensor["dtype"]), tensor["offset"]
            if dtype.is_float:
                data = file["tensors"][start : start + tensor["size"] * dtype.itemsize]
                parts.append(decode(data, dtype))
    return np.concatenate(parts)


def _type_name(tensor: Any) -> str:
    return getattr(tensor.dtype, "name", None) or str(tensor.dtype).removeprefix("torch.")


def _op_names(path: Path) -> set[str]:
    with h5py.File(path) as file:
        return {site["name"] for site in json.loads(file["graph"][:].tobytes())["sites"]}


def _replay(folder: Path) -> dict[str, Any]:
    options = ["--save", folder, "--format", "json", "--threads", "1"]
    command = ["nanhunt", "replay", folder / "trace.h5", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    if done.returncode not in (0, 1, 3):
        raise RuntimeError(f"replay ended with {done.returncode}: {done.stderr.strip()}")
    return json.loads(done.stdout)


def _judge(report: dict[str, Any], error: Exception | None, differs: bool) -> tuple[Outcome, str]:
    """The outcome, and what the replay or the framework said."""
    if not report["reproduced"]:
        first = report["disagreements"][0]
        said = f"{first['subject']} recorded {first['recorded']}, replayed {first['replayed']}"
        return Outcome.NOT_REPRODUCED, f"({said})"
    if error is not None:
        return Outcome.RAISES, f"({error!r:.200})"
    note = next((note for note in report["notes"] if _COUNTS_NOTE in note), None)
    if note is not None:
        return Outcome.NOTED, f"({note})"
    return Outcome.SILENT if differs else Outcome.MATCHES, ""
