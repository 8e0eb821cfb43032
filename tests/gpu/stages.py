"""The stages of run.py that need PyTorch. Usage: stages.py STAGE TORCH_DEVICE

A stage prints one line for each result, and exits 1 if one of them failed.
"""

import contextlib
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

import nanhunt
import op_cases
import stand_ins
import trainings
from nanhunt.torch.core import tensors
from nanhunt.torch.core.device_asserts import DeviceAssertError
from reports import expect_cause, expect_gradients, report_of

BUNDLE = Path(__file__).resolve().parent
# The poor kernel is installed for the CPU.
RECORDED_ON_THE_CPU = ("kernel-mismatch", "unknown")
TARGET = 1.5
REFUSED = 7


def record(training):
    with nanhunt.record("trace.h5") as trace:
        trace.input("batch", training.batch)
        training.step()


def check_training(name, device):
    training = trainings.TRAININGS[name](device)
    training.step()
    record(training)
    parameters = training.model.named_parameters()
    gradients = {name: parameter.grad.cpu().double().numpy() for name, parameter in parameters}
    outcome = expect_gradients(gradients, training.tolerance)
    trainings.add_unsafe_where(training)
    record(training)
    expect_cause("unsafe-where")
    return outcome


def check_cause(cause, device):
    page = (BUNDLE / "docs" / "causes" / f"{cause}.md").read_text()
    script = Path("example.py").resolve()
    script.write_text(re.search(r"## Example\n\n```python\n(.*?)```", page, re.DOTALL).group(1))
    device = "cpu" if cause in RECORDED_ON_THE_CPU else device
    variables = {"__name__": "example"}
    try:
        with contextlib.nullcontext() if device == "cpu" else torch.device(device):
            exec(compile(script.read_text(), script, "exec"), variables)
    except Exception as error:
        print(f"      the example raised {error!r:.150}")
    variables.clear()
    expect_cause(cause)
    return f"recorded on {device}"


def check_ops(name, device):
    if device == "cpu":
        # Its kernels last as long as it does.
        _library = stand_ins.cuda_kernels()
    run = op_cases.REPLAYED[name](device)
    with nanhunt.record("trace.h5") as trace:
        trace.output("y", results := run())
    assert not report_of("replay", "--save", "saved")["opaque_ops"]
    for number, result in enumerate(results):
        replayed = torch.from_numpy(np.load(f"saved/y.{number}.npy"))
        tolerance = {"rtol": 1e-3, "atol": 1e-3} if result.is_floating_point() else {}
        torch.testing.assert_close(replayed, result.cpu(), **tolerance)
    return f"{len(results)} results agree"


def run_alone(name, value, device):
    """In a process of its own, whose status says whether the kernel refused."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    try:
        op_cases.REFUSALS[name].run(value, device).cpu()
    except (IndexError, RuntimeError):
        os._exit(REFUSED)


def check_refusals(device):
    """nanhunt must stop no launch that the kernel would have taken."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["stages"])

    def is_refused(case):
        process = forks.Process(target=run_alone, args=(*case, device))
        process.start()
        process.join()
        return process.exitcode == REFUSED

    cases = [(name, value) for name, case in op_cases.REFUSALS.items() for value in case.bad]
    with ThreadPoolExecutor(min(8, os.cpu_count())) as pool:
        taken = [
            x for x, refused in zip(cases, pool.map(is_refused, cases), strict=True) if not refused
        ]
    assert not taken, f"the kernels take these: {taken}"
    return f"the kernels refuse all {len(cases)} values"


def check_launches(device):
    if device == "cpu":
        tensors.GPU = "cpu"
    for name, case in op_cases.REFUSALS.items():
        for value in (*case.good, *case.bad):
            try:
                with nanhunt.record("trace.h5"):
                    case.run(value, device).cpu()
                assert value in case.good, (name, value)
            except DeviceAssertError:
                assert value not in case.good, (name, value)
    return "nanhunt stops their launches, and no others"


def seconds_per_call(work, device, calls):
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - start) / calls


def gpt2(device):
    if device == "cpu":
        return trainings.small_language()(device), 2
    return trainings.language(device, (4, 256)), 20


def time_replay(device):
    training, calls = gpt2(device)
    seconds_per_call(training.step, device, 3)
    eager = statistics.median(seconds_per_call(training.step, device, calls) for _ in range(3))
    record(training)
    start = time.perf_counter()
    report = report_of("replay", "--device", "cuda")
    whole = time.perf_counter() - start
    assert report["reproduced"] and not report["opaque_ops"] and not report["host_ops"], report
    step = float(subprocess.check_output(["replay_timer", "trace.h5", "cuda", str(calls)]))
    Path("trace.h5").unlink()
    return (
        f"eager {eager * 1e3:.1f} ms; replay with its inputs on the device {step * 1e3:.1f} ms, "
        f"{step / eager:.2f}x, {'within' if step <= TARGET * eager else 'beyond'} the target of "
        f"{TARGET}x; the whole command {whole:.2f} s"
    )


def time_watch(device):
    (plain, calls), (watched, _) = gpt2(device), gpt2(device)
    steps = plain.step, nanhunt.watch(watched.step)
    rounds = [[seconds_per_call(step, device, calls) for step in steps] for _ in range(6)]
    without, with_watch = map(statistics.median, zip(*rounds[1:], strict=True))
    trainings.add_unsafe_where(watched)
    try:
        seconds_per_call(steps[1], device, 3 * calls)
    except nanhunt.NonFiniteError as error:
        report = report_of("bisect", str(error.trace), "--device", "cuda")
        assert report["findings"][0]["cause"] == "unsafe-where", report
    else:
        raise AssertionError("watch missed the fault")
    return (
        f"{without * 1e3:.1f} ms without, {with_watch * 1e3:.1f} ms with, "
        f"{with_watch / without:.3f}x; it caught a planted fault"
    )


def print_step_time(device):
    training, calls = gpt2(device)
    seconds_per_call(training.step, device, 3)
    print(statistics.median(seconds_per_call(training.step, device, calls) for _ in range(3)))


def time_record(device):
    code = f"import sys; sys.path.append({str(BUNDLE)!r}); import stages"
    plain = [sys.executable, "-c", f"{code}; stages.print_step_time({device!r})"]
    commands = plain, ["nanhunt", "record", "--", *plain]
    without, recorded = (float(subprocess.check_output(command)) for command in commands)
    return (
        f"{without * 1e3:.1f} ms without, {recorded * 1e3:.1f} ms with, {recorded / without:.2f}x"
    )


def checks_of(stage):
    """By name: a function, and what it takes before the device."""
    if stage == "trainings":
        return {name: (check_training, name) for name in trainings.TRAININGS}
    if stage == "causes":
        pages = sorted((BUNDLE / "docs" / "causes").glob("*.md"))
        return {page.stem: (check_cause, page.stem) for page in pages}
    if stage == "ops":
        replayed = {name: (check_ops, name) for name in op_cases.REPLAYED}
        return {**replayed, "refusals": (check_refusals,), "launches": (check_launches,)}
    timers = {"replay-time": time_replay, "watch-time": time_watch, "record-time": time_record}
    return {"GPT-2": (timers[stage],)}


def main(stage, device):
    failed = False
    start = Path.cwd()
    for number, (name, (check, *args)) in enumerate(checks_of(stage).items()):
        (start / str(number)).mkdir()
        os.chdir(start / str(number))
        torch.manual_seed(0)
        try:
            print(f"ok    {name}: {check(*args, device)}", flush=True)
        except Exception:
            failed = True
            print(f"FAIL  {name}, in folder {number}\n{traceback.format_exc()[-3000:]}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
