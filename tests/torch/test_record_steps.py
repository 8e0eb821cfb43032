"""How the hooks of `nanhunt record` cut PyTorch scripts into steps.

Each script runs in a fork of one process that has imported PyTorch, which saves seconds.
"""

import json
import multiprocessing
import textwrap
from typing import NamedTuple

import pytest

from both_ways import needs_compiled_code
from helpers import (
    bisect,
    by_name,
    faithful_replay,
    first_finding,
    read_graph,
    read_summary,
    run_json,
)
from record_runner import run_script
from watch_helpers import steps_in

SET_UP = """
import copy, math, torch, nanhunt
from torch import nn, optim
from watch_helpers import loss_of, make_batches, make_model
model = make_model(dropout=0.3)
"""
MAKING = "nanhunt: step 2 put NaN or Inf into a gradient; making its trace\n"


class Done(NamedTuple):
    status: int
    output: str


@pytest.fixture
def traces(tmp_path):
    return tmp_path / "traces"


@pytest.fixture
def record(tmp_path, traces):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["nanhunt.torch"])

    def run(script, set_up=SET_UP, **settings):
        (tmp_path / "train.py").write_text(set_up + textwrap.dedent(script))
        settings = {
            "path": str(traces),
            "run": "r",
            "started": 1,
            "log": str(traces / "run-r.jsonl"),
            **settings,
        }
        process = context.Process(target=run_script, args=(tmp_path, json.dumps(settings)))
        process.start()
        process.join(300)
        return Done(process.exitcode, (tmp_path / "output").read_text())

    return run


def finding_in(traces, *fields):
    finding = first_finding(traces)
    return tuple(
        finding["location"]["code"] if name == "code" else finding[name] for name in fields
    )


INLINE = """
optimizer = optim.AdamW(model.parameters())
average = copy.deepcopy(model)
for step, (x, weight) in enumerate(make_batches(9, bad={bad})):
    loss = loss_of(model, x, weight)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, repr(loss.item()))
    if step % 2:
        with torch.no_grad():
            print([model.eval()(torch.randn(3, 4)).sum().item() for _ in range(12)][-1])
        model.train()
"""


def test_first_bad_step_stops_the_script(record, traces):
    done = record(INLINE.format(bad=[6]))
    assert done.status == 4
    assert "\n5 " in done.output and "\n6 " not in done.output
    assert finding_in(traces, "step", "cause", "samples") == (6, "singular-gradient", [2])
    trace = traces / "step-000006.h5"
    assert [entry["step"] for entry in read_graph(trace)["history"]] == list(range(6))
    assert read_summary(trace)["first_bad_op"] >= 0
    faithful_replay(trace)


def test_healthy_script_computes_the_same_bits(record, traces):
    recorded = record(INLINE.format(bad=[]), keep_every=4)
    assert steps_in(traces) == [(0, None), (4, None), (8, None)]
    assert recorded == record(INLINE.format(bad=[]), from_step=100)
    assert faithful_replay(traces / "step-000004.h5").report["verdict"] == "clean"
    # What was built before the first step is starting state.
    assert "aten.uniform_" not in by_name(read_graph(traces / "step-000000.h5")["sites"])


@pytest.mark.parametrize(
    "forward",
    [
        "with torch.enable_grad():\n        loss = loss_of(model, x, weight)",
        "try:\n        loss = loss_of(model, x, weight)\n    except KeyError:\n        loss = None",
    ],
    ids=["with", "try"],
)
def test_a_block_around_the_forward_pass_is_part_of_the_step(forward, record, traces):
    script = INLINE.format(bad=[6]).replace("loss = loss_of(model, x, weight)", "FORWARD")
    assert record(script.replace("FORWARD", f"x = x * 2\n    {forward}")).status == 4
    assert finding_in(traces, "step", "cause", "samples") == (6, "singular-gradient", [2])
    assert "x = x * 2" in str(read_graph(traces / "step-000006.h5")["frames"])


def test_from_step(record, traces):
    assert record(INLINE.format(bad=[6]), from_step=3, keep_every=2).status == 4
    assert steps_in(traces) == [(4, None), (6, "gradient")]


@pytest.mark.parametrize("first", [8, 9])
def test_the_command_is_told_of_a_run_that_ends_before_from_step(first, record, tmp_path):
    record(INLINE.format(bad=[]), from_step=first)
    assert ("ended before" in (tmp_path / "traces" / "run-r.jsonl").read_text()) == (first == 9)


def test_failure_before_from_step_is_named(record):
    assert "run again with --from-step" in record(INLINE.format(bad=[1]), from_step=6).output


def test_rounding_is_pinned(record, traces):
    record("""
        scale = nn.Parameter(torch.ones(()))
        optimizer = optim.SGD([scale], lr=0)
        for step in range(3):
            x = nn.functional.normalize(torch.randn(64, 50) * scale)
            (x * x).sum(1).acos().sum().backward()
            optimizer.step()
    """)
    assert read_graph(traces / "step-000000.h5")["stored"]
    assert finding_in(traces, "cause") == ("domain-error",)


def test_birth_in_the_optimizer_of_a_large_model(record, traces):
    done = record("""
        model = nn.Linear(2048, 1100)
        optimizer = optim.Adam(model.parameters(), foreach=True)
        for step in range(6):
            optimizer.zero_grad()
            model(torch.full((1, 2048), 1e25 if step == 4 else 1.0)).sum().backward()
            optimizer.step()
    """)
    assert (done.status, *finding_in(traces, "step", "phase")) == (4, 4, "optimizer")


@pytest.mark.parametrize("width", [3, 600_000])
def test_birth_in_a_buffer(width, record, traces):
    record(f"""
        model = nn.Linear(4, {width})
        model.register_buffer("spread", torch.ones(4))
        optimizer = optim.SGD(model.parameters(), lr=1e-3)
        for rows in [3, 3, 3, 3, 1, 3]:
            x = torch.randn(rows, 4)
            model(x).mean().backward()
            model.spread.lerp_(x.var(0), 0.1)
            optimizer.step()
    """)
    assert finding_in(traces, "step", "cause") == (4, "empty-reduction")


def test_rows_of_a_dataset_are_the_batch(record, traces):
    record("""
        data = torch.randn(100_000, 4)
        data[6 * 3 + 1, 2] = math.nan
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        for rows in torch.arange(60).split(6):
            model(data[rows]).sum().backward()
            optimizer.step()
    """)
    assert finding_in(traces, "step", "cause", "samples") == (3, "nonfinite-input", [1])
    assert (traces / "step-000003.h5").stat().st_size < 200_000


def test_loader_workers_accumulation_and_two_optimizers(record, traces):
    record("""
        optimizers = [optim.Adam(part.parameters()) for part in (model[:2], model[2:])]
        loader = torch.utils.data.DataLoader(make_batches(12, [7]), None, num_workers=1)
        for number, batch in enumerate(loader):
            loss_of(model, *batch).backward()
            if number % 2:
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
    """)
    assert finding_in(traces, "step", "samples") == (3, [2])


def test_update_by_hand(record, traces):
    done = record("""
        weights = torch.ones(4, requires_grad=True)
        def step(x, rate):
            (gradient,) = torch.autograd.grad((x @ weights).sum(), weights)
            weights.data -= gradient / rate
        for number in range(6):
            step(torch.randn(6, 4), float(number != 3))
    """)
    assert done.status == 4
    assert finding_in(traces, "step", "code") == (3, "weights.data -= gradient / rate")


SCALED = """
optimizer = optim.SGD(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu", init_scale={scale})
for x, weight in make_batches({steps}, bad={bad}):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        hidden = model[0](x)
    scaler.scale(loss_of(model[1:], hidden.float(), weight)).backward()
    scaler.step(optimizer)
    scaler.update()
"""


def test_skipped_updates_count_as_steps(record, traces):
    assert record(SCALED.format(scale=2.0**22, steps=13, bad=[]), keep_every=6).status == 0
    assert steps_in(traces) == [(0, None), (6, None), (12, None)]
    assert bisect(traces / "step-000000.h5")["verdict"] == "clean"


def test_loss_scale_that_collapses(record, traces):
    assert record(SCALED.format(scale=1.0, steps=30, bad=range(2, 30))).status == 4
    assert finding_in(traces, "cause") == ("singular-gradient",)
    assert "collapsed" in " ".join(bisect(traces)["notes"])


def test_hand_written_scaler_skips_in_silence_unless_the_loss_is_bad(record, traces):
    script = """
        optimizer, scale = optim.SGD(model.parameters(), lr=0.01), 8
        model.eval()
        for step, (x, weight) in enumerate(make_batches(6, bad=[1, 2])):
            loss = loss_of(model, x / (step != 4), weight)
            optimizer.zero_grad()
            (loss * scale).backward()
            if all(parameter.grad.isfinite().all() for parameter in model.parameters()):
                optimizer.step()
            else:
                scale /= 2
    """
    done = record(script)
    assert (done.status, done.output.count("warning"), steps_in(traces)) == (0, 1, [(4, "loss")])
    assert finding_in(traces, "step", "cause", "handled") == (4, "divide-by-zero", True)


def test_only_an_error_that_ends_the_script_counts(record, traces):
    done = record("""
        optimizer = optim.SGD(model.parameters(), lr=0.01)
        for step, (x, _) in enumerate(make_batches(6)):
            try:
                torch.linalg.cholesky(-torch.eye(2))
            except RuntimeError:
                pass
            nn.functional.cross_entropy(model(x), torch.full((6,), step)).backward()
            optimizer.step()
    """)
    assert "IndexError" in done.output
    assert finding_in(traces, "step", "cause") == (3, "label-out-of-range")


def test_program_without_gradients(record, traces):
    script = """
        model = torch.nn.Linear(2, 1).requires_grad_(False)
        for number in range(5):
            print((model(torch.ones(2)) / (3 - number)).item())
    """
    record(script, set_up="import torch")
    assert finding_in(traces, "step", "cause", "handled") == (3, "divide-by-zero", False)


@needs_compiled_code
def test_a_compiled_model_in_a_loop_that_is_the_step(record, traces):
    compiling = "model = torch.compile(model, fullgraph=True, backend='aot_eager')"
    record(compiling + INLINE.format(bad=[2]))
    assert finding_in(traces, "step", "cause", "samples") == (2, "singular-gradient", [2])
    assert read_graph(traces / "step-000002.h5")["regions"]


@pytest.mark.parametrize(
    "blank", ["torch.empty(5, 4)[2:]", "torch.empty(4, 3).T", "torch.empty(3, 8)[:, ::2]"]
)
def test_writes_into_blank_memory_are_counted_where_they_went(record, traces, blank):
    record(f"""
        optimizer = optim.SGD(model.parameters(), lr=0.01)
        def step(x):
            rows = {blank}
            rows.copy_(x * 2)
            model(rows.log()).sum().backward()
            optimizer.step()
        for number in range(5):
            x = torch.ones(3, 4)
            x[1, 2] = -1 if number == 3 else 1
            step(x)
    """)
    report = run_json("replay", traces)
    assert report["reproduced"], report["disagreements"]
    assert finding_in(traces, "step", "cause", "samples") == (3, "log-of-nonpositive", [1])


def test_script_that_uses_nanhunt_itself(record, traces, tmp_path):
    done = record("""
        optimizer = optim.SGD(model.parameters(), lr=0.01)
        @nanhunt.watch
        def step(x, weight):
            loss_of(model, x, weight).backward()
            optimizer.step()
        with nanhunt.record("own.h5"):
            model(torch.ones(2, 4))
        for batch in make_batches(6, bad=[2]):
            step(*batch)
    """)
    assert done == (4, MAKING)
    assert steps_in(traces) == [(2, "gradient")]
    assert read_graph(tmp_path / "own.h5")["sites"]


def test_swallowed_exit_still_ends_the_script(record, traces):
    done = record("""
        optimizer = optim.SGD(model.parameters(), lr=0.01)
        for batch in make_batches(6, bad=[2]):
            try:
                loss_of(model, *batch).backward()
                optimizer.step()
            except BaseException:
                print("swallowed")
    """)
    assert done == (4, MAKING + "swallowed\n")


def test_a_failure_whose_trace_cannot_be_written_is_still_held(record, traces):
    traces.write_text("a file in the folder's place")
    done = record(INLINE.format(bad=[2]))
    assert done.status == 4
    assert done.output.count("could not write step 2") == 1 and "\n2 " not in done.output


EVALUATED = """
optimizer = optim.SGD(model.parameters(), lr=0.01)
def validate(rows):
    for x in rows:
        with torch.no_grad():
            score = model.eval()(x)
            print((score.mean() * 0 / x.abs().max()).item())
    model.train()
def train(x, weight):
    loss = loss_of(model, x, weight)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
for step, batch in enumerate(make_batches(4)):
    train(*batch)
    rows = torch.rand({calls}, 3, 4)
    {spoil}
    validate(rows)
"""


@pytest.mark.parametrize(
    ("calls", "spoil", "cause", "step"),
    [
        (2, "rows[1, 2, 0] = math.nan if step == 2 else 1", "nonfinite-input", 2),
        (2, "rows[1] *= step != 2", "divide-by-zero", 2),
        # The first time it comes after more ops than the training has paid for.
        (60, "rows[-1, 2, 0] = math.nan", "nonfinite-input", 1),
    ],
)
def test_evaluation_between_the_steps_gets_a_trace(calls, spoil, cause, step, record, traces):
    script = EVALUATED.format(calls=calls, spoil=spoil)
    done = record(script)
    assert done.status == 0, done.output
    assert finding_in(traces, "cause", "step", "handled") == (cause, step, True)
    assert done.output.count("nanhunt: ") == 1


def test_a_generator_in_the_forward_pass_is_part_of_it(record, traces):
    record("""
        optimizer = optim.SGD(model.parameters(), lr=0.01)
        def terms(x, weight):
            yield model(x).mean()
            yield weight.log().mean()
        for x, weight in make_batches(4, bad=[2]):
            sum(terms(x, weight)).backward()
            optimizer.step()
    """)
    assert finding_in(traces, "cause", "code") == (
        "log-of-nonpositive",
        "yield weight.log().mean()",
    )


@pytest.mark.parametrize(
    "places",
    [
        ("copy_state()", "pass", "pass"),
        ("pass", "copy_state()", "pass"),
        ("pass", "pass", "copy_state()"),
    ],
    ids=["before", "first", "last"],
)
def test_a_deep_copy_of_the_state_leaves_it_its_names(record, traces, places):
    script = """
        optimizer = optim.SGD(model.parameters(), lr=0.01)
        def copy_state():
            global saved
            saved = copy.deepcopy(model.state_dict())
        def train(batches):
            {}
            for x, weight in batches:
                step(x, weight)
        def step(x, weight):
            {}
            loss_of(model, x, weight).backward()
            optimizer.step()
            optimizer.zero_grad()
            {}
        train(make_batches(3))
    """
    record(script.format(*places), keep_every=1)
    for path in sorted(traces.glob("*.h5")):
        graph = read_graph(path)
        roles = {entry["name"]: entry["role"] for entry in graph["inputs"]}
        assert (roles["0.weight"], roles["1.running_var"]) == ("parameter", "buffer")
        assert [name for name in roles if roles[name] == "batch"] == ["x", "weight"]
        assert "uint8" not in {leaf["dtype"] for leaf in graph["leaves"]}
    assert len(steps_in(traces)) == 3
