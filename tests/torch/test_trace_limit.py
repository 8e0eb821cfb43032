"""Traces that stay small: no needless moments, and `max_trace_bytes`."""

import math
import re
import subprocess
import sys
import tracemalloc

import h5py
import pytest
import torch
from torch import nn

import nanhunt
from helpers import bisect, first_finding, marked_line, read_summary, run_json
from limit_checks import LIMIT, omitted_inputs, partial_finding, stored_bytes
from nanhunt.trace import hdf5_writer

WIDTH, ROWS, BAD_ROW, BAD_STEP = 256, 8, 5, 2


def positive(h, gate):
    return (h.abs() + 1) * gate


def where_sqrt(h, gate):
    drive = positive(h, gate)
    root = drive.sqrt()  # root
    return torch.where(drive > 0, root, 0.0)


def unit_vector(h, gate):
    gated = h * gate
    return gated / gated.norm(dim=1, keepdim=True)


class LogCosh(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.abs() + nn.functional.softplus(-2 * x.abs())

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return gradient * x.sinh() / x.cosh()


# By cause: what the middle of the model adds, and the gate of the bad row.
TERMS = {
    "unsafe-where": (where_sqrt, -1),
    "singular-gradient": (lambda h, gate: positive(h, gate).sqrt(), 0),
    "custom-gradient": (lambda h, gate: LogCosh.apply(positive(h, gate)) / 200, 200),
    "log-of-nonpositive": (lambda h, gate: positive(h, gate).log(), 0),
    "divide-by-zero": (unit_vector, 0),
    "masked-multiply": (lambda h, gate: positive(h, gate).log() * (gate > 0), 0),
    "fully-masked-softmax": (lambda h, gate: h.masked_fill(gate <= 0, -math.inf).softmax(1), 0),
    "low-precision-overflow": (lambda h, gate: positive(h, gate).half().float(), 1e5),
    "low-precision-underflow": (lambda h, gate: positive(h, gate).half().square().log(), 1e-5),
    "nonfinite-input": (lambda h, gate: gate, math.nan),
}


class Training:
    def __init__(self, term=where_sqrt, gate=1, layers=8, rows=ROWS, every_layer=False, **options):
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(layers))
        self.optimizer = torch.optim.AdamW(self.layers.parameters(), lr=1e-4, **options)
        self.term, self.gate, self.rows = term, gate, rows
        self.places = range(layers) if every_layer else [layers // 2]
        self.labels = torch.randint(WIDTH, (rows,))

    def step(self, x, gate, labels):
        self.optimizer.zero_grad()
        for number, layer in enumerate(self.layers):
            x = nn.functional.dropout(layer(x).tanh(), 0.1)
            x = x + self.term(x, gate) if number in self.places else x
        nn.functional.cross_entropy(x, labels).backward()
        self.optimizer.step()

    def batch(self, is_bad):
        gate = torch.ones(self.rows, 1)
        gate[BAD_ROW] = self.gate if is_bad else 1
        return torch.randn(self.rows, WIDTH), gate, self.labels.clone()

    def watch(self, path, spoil=lambda: None, **options):
        step = nanhunt.watch(self.step, path=path, diagnosis_seconds=0, **options)
        for _ in range(BAD_STEP):
            step(*self.batch(False))
        spoil()
        with pytest.raises(nanhunt.NonFiniteError):
            step(*self.batch(True))
        return path

    def record(self, path, is_bad=True, **options):
        self.step(*self.batch(False))
        batch = self.batch(is_bad)
        with nanhunt.record(path, **options):
            self.step(*batch)
        return path

    def kill_unit(self):
        """One row of one weight gets an update of 0 / 0."""
        weight = self.layers[6].weight
        weight.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor([200]), 0))
        for name in ("exp_avg", "exp_avg_sq"):
            self.optimizer.state[weight][name][200] = 0
        self.optimizer.param_groups[0]["eps"] = 0


def status_of(*arguments):
    done = subprocess.run(["nanhunt", *map(str, arguments)], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_a_held_step_has_no_moments_and_loses_no_proof(path):
    training = Training(gate=-1)
    finding = first_finding(training.watch(path))
    assert (finding["cause"], finding["samples"]) == ("unsafe-where", [BAD_ROW])
    assert finding["confirmed"] and finding["fix"]["verified"]
    if sys.version_info >= (3, 11):
        assert finding["fix"]["patch"]
    assert path.stat().st_size < 4.5 * sum(x.numel() for x in training.layers.parameters())
    assert not any("omits" in note for note in bisect(path)["notes"])
    assert run_json("replay", path)["reproduced"]


def test_a_fault_of_the_update_has_its_moments(path):
    training = Training()
    finding = first_finding(training.watch(path, training.kill_unit))
    assert (finding["cause"], finding["phase"]) == ("divide-by-zero", "optimizer")
    assert finding["confirmed"] and not omitted_inputs(path)


def test_a_moment_that_holds_nan_is_kept(path):
    training = Training(gate=-1)

    def spoil():
        training.optimizer.state[training.layers[1].weight]["exp_avg"][3, 3] = math.nan

    training.watch(path, spoil)
    assert stored_bytes(path)["optimizer"] // (4 * WIDTH * WIDTH) == 1


def test_a_block_gives_up_the_update_before_any_proof(tmp_path):
    whole = Training(gate=-1).record(tmp_path / "whole.h5")
    assert not omitted_inputs(whole)
    limit = whole.stat().st_size // 2
    trace = Training(gate=-1).record(tmp_path / "small.h5", max_trace_bytes=limit)
    report = bisect(trace)
    assert trace.stat().st_size <= limit
    assert report["findings"][0]["confirmed"] and report["findings"][0]["fix"]["verified"]
    assert any("end with the gradients" in note for note in report["notes"])
    assert run_json("replay", trace)["reproduced"]


def test_weights_that_no_op_reads_go_before_any_proof(path):
    training = Training(gate=-1, layers=2)
    training.layers[0].unused = nn.Linear(4 * WIDTH, WIDTH)
    finding = first_finding(training.watch(path, max_trace_bytes=2 * LIMIT))
    assert path.stat().st_size <= 2 * LIMIT
    assert finding["confirmed"] and finding["fix"]["verified"]


def test_a_step_that_cannot_run_again_keeps_its_batch_within_the_limit(path):
    training = Training(gate=-1)
    step = training.step
    training.step = lambda *batch: 1 / (not nanhunt.replaying()) and step(*batch)
    with pytest.warns(RuntimeWarning):
        training.watch(path, max_trace_bytes=LIMIT)
    assert path.stat().st_size <= LIMIT
    assert stored_bytes(path)["batch"] > 4 * ROWS * WIDTH
    assert bisect(path)["verdict"] == "inconclusive"


@pytest.mark.parametrize("cause", TERMS)
def test_cause_and_row_within_the_limit(path, cause):
    finding = partial_finding(Training(*TERMS[cause]).watch(path, max_trace_bytes=LIMIT))
    assert (finding["cause"], finding["samples"]) == (cause, [BAD_ROW])


def test_the_limit_that_a_partial_trace_asks_for_is_enough(tmp_path):
    small = Training(gate=-1).watch(tmp_path / "small.h5", max_trace_bytes=LIMIT)
    (megabytes,) = re.findall(r"A limit of (\d+) MB", " ".join(bisect(small)["notes"]))
    whole = Training(gate=-1).watch(tmp_path / "whole.h5", max_trace_bytes=int(megabytes) * 1e6)
    assert first_finding(whole)["confirmed"]
    assert whole.stat().st_size > (int(megabytes) - 1) * 1e6


def test_every_op_keeps_its_counts(tmp_path):
    whole = Training(gate=-1).record(tmp_path / "whole.h5")
    small = Training(gate=-1).record(tmp_path / "small.h5", max_trace_bytes=LIMIT)
    with h5py.File(whole) as expected, h5py.File(small) as got:
        for name in ("op_body", "result_nan", "result_posinf", "result_neginf", "result_max_abs"):
            assert got[name][:].tolist() == expected[name][:].tolist()
    assert partial_finding(small)["location"]["line"] == marked_line("root")


def test_the_same_fault_in_every_layer(path):
    trace = Training(gate=-1, every_layer=True).watch(path, max_trace_bytes=LIMIT)
    assert partial_finding(trace)["cause"] == "unsafe-where"


def test_activations_larger_than_the_limit(path):
    trace = Training(gate=-1, rows=1024).watch(path, max_trace_bytes=LIMIT)
    finding = partial_finding(trace)
    assert (finding["cause"], finding["element"]) == ("unsafe-where", [BAD_ROW, 0])


@pytest.mark.parametrize("kind", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_an_update_whose_tensors_are_larger_than_the_limit(path, kind):
    training = Training(**kind)
    finding = partial_finding(training.watch(path, training.kill_unit, max_trace_bytes=LIMIT))
    assert (finding["cause"], finding["phase"]) == ("divide-by-zero", "optimizer")
    assert finding["element"] == [200, 0]


def test_nan_in_a_weight_that_is_larger_than_the_limit(path):
    training, limit = Training(), 250_000
    weight = training.layers[3].weight.data
    trace = training.watch(path, lambda: weight[200, 9:11].fill_(math.nan), max_trace_bytes=limit)
    finding = partial_finding(trace, limit)
    assert (finding["cause"], finding["element"]) == ("nonfinite-state", [200, 9])
    assert "2 NaN" in finding["label"]


@pytest.mark.parametrize(("masked_row", "cause"), [(BAD_ROW, "unknown"), (0, "domain-error")])
def test_a_mask_far_beyond_the_birth(path, masked_row, cause):
    """With the whole trace, the first is `masked-multiply`."""
    layers = Training().layers
    x, gate, mask = torch.randn(ROWS, WIDTH), torch.ones(ROWS, 1), torch.ones(ROWS)
    gate[BAD_ROW], mask[masked_row] = -1, 0
    with nanhunt.record(path, max_trace_bytes=LIMIT):
        h = positive(x, gate).sqrt()
        for layer in layers:
            h = layer(h)
        (h.sum(1) * mask).sum().backward()
    finding = partial_finding(path)
    assert finding["cause"] == cause
    assert ("taken alone it is `domain-error`" in finding["limits"][0]) == (cause == "unknown")


@pytest.mark.parametrize(
    ("leave_out_padding", "doubt"),
    [
        (lambda x: x[torch.arange(1, len(x))], "or of aten.sqrt"),
        (lambda x: x[1:], "or of aten.sqrt"),
        (lambda x: torch.where(torch.arange(len(x))[:, None] > 0, x, 0), "meant to discard it"),
    ],
    ids=["index", "slice", "where"],
)
def test_a_harmless_birth_is_not_taken_for_the_one_beside_it(path, leave_out_padding, doubt):
    total, count, variance = torch.ones(1024, WIDTH), torch.ones(1024, 1), torch.ones(1024, WIDTH)
    total[0], count[0], variance[1000, 7] = 0, 0, -1
    weight = nn.Parameter(torch.ones(WIDTH))
    with nanhunt.record(path, max_trace_bytes=LIMIT):
        mean = total / count
        deviation = variance.sqrt()
        (leave_out_padding(mean / deviation) * weight).sum().backward()
    finding = partial_finding(path)
    assert finding["cause"] == "unknown"
    assert doubt in finding["limits"][0]


def test_an_infinity_is_followed_past_harmless_nan(path):
    teacher, frequency = torch.ones(1024, WIDTH), torch.ones(1024, 1)
    teacher[0], frequency[BAD_ROW] = math.nan, 0
    weight = nn.Parameter(torch.ones(WIDTH))
    with nanhunt.record(path, max_trace_bytes=LIMIT):
        target = teacher - frequency.log()
        (target[torch.arange(1, 1024)] * weight).sum().backward()
    assert partial_finding(path)["cause"] == "log-of-nonpositive"


@pytest.mark.parametrize("rows", [ROWS, 1024], ids=["with logits", "without"])
def test_a_refused_label(path, rows):
    training = Training(rows=rows)
    training.labels[BAD_ROW] = WIDTH
    with pytest.raises(IndexError), nanhunt.record(path, max_trace_bytes=LIMIT):
        training.step(*training.batch(False))
    finding = partial_finding(path)
    assert (finding["cause"], finding["samples"]) == ("label-out-of-range", [BAD_ROW])
    assert not any("no room" in note for note in read_summary(path)["notes"])


def test_a_discarding_gradient_beyond_the_kept_ops(path):
    """With the whole trace it is `unsafe-where`, so the batch alone must not get the blame."""
    layers = Training().layers
    layers[:-1].requires_grad_(False)
    x = torch.randn(ROWS, WIDTH)
    x[BAD_ROW, 0] = math.nan
    with nanhunt.record(path, max_trace_bytes=LIMIT):
        h = x
        for layer in layers:
            h = layer(h).tanh()
        h[x.isfinite().all(1)].sum().backward()
    finding = partial_finding(path)
    assert finding["cause"] == "unknown" and "was meant to discard it" in finding["limits"][0]


def test_a_divergence_has_the_norms_of_the_omitted_weights(tmp_path):
    def diverge(path, **options):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.4)

        @nanhunt.watch(path=path, diagnosis_seconds=0, **options)
        def step(x):
            optimizer.zero_grad()
            (model(x) - x).square().sum(1).mean().backward()
            optimizer.step()

        with pytest.raises(nanhunt.NonFiniteError):
            for _ in range(100):
                step(torch.randn(ROWS, WIDTH))
        return first_finding(path)

    whole, small = diverge(tmp_path / "a.h5"), diverge(tmp_path / "b.h5", max_trace_bytes=LIMIT)
    assert omitted_inputs(tmp_path / "b.h5")
    assert (small["cause"], small["notes"]) == ("divergence", whole["notes"])


def test_adapters_on_frozen_weights(path):
    """What trains is small, and stays."""
    torch.manual_seed(0)
    frozen = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(8))
    frozen.requires_grad_(False)
    adapters = nn.ModuleList(
        nn.Sequential(nn.Linear(WIDTH, 1, bias=False), nn.Linear(1, WIDTH, bias=False))
        for _ in frozen
    )
    x, gate = torch.randn(ROWS, WIDTH), torch.ones(ROWS, 1)
    gate[BAD_ROW] = -1
    with nanhunt.record(path, max_trace_bytes=LIMIT):
        h = x
        for number, (layer, adapter) in enumerate(zip(frozen, adapters, strict=True)):
            h = layer(h) + adapter(h)
            h = where_sqrt(h, gate) if number == 5 else h
        h.mean().backward()
    assert partial_finding(path)["cause"] == "unsafe-where"
    assert stored_bytes(path)["parameter"] == sum(x.nbytes for x in adapters.parameters())


def test_every_command_copes(tmp_path):
    trace = Training(gate=-1).watch(tmp_path / "trace.h5", max_trace_bytes=LIMIT)
    weight = min(name for name in omitted_inputs(trace) if name.endswith("weight"))
    for arguments, status, text in [
        (["replay"], 1, "when recorded, it reaches 10 of 16 gradients"),
        (["replay", "--precision", "float64"], 2, "--precision needs them all"),
        (["bisect", "--compare", "cpu"], 2, "--compare needs them all"),
        (["bisect", "--no-replay"], 1, "unsafe-where"),
        (["bisect", "--format", "html"], 1, "unsafe-where"),
        (["audit"], 1, "unsafe-where"),
        (["show"], 0, "omitted"),
        (["show", "--ops", "--nonfinite"], 0, "aten.sqrt"),
        (["show", "--op", "0"], 0, "the trace omits it"),
        (["show", "--tensor", weight], 2, f"omits {weight}"),
    ]:
        got = status_of(arguments[0], trace, *arguments[1:])
        assert got[0] == status and text in got[1], (arguments, got)
    for name in ("copy.json", "copy.h5"):
        assert status_of("reduce", trace, "--whole", "--strip", "-o", tmp_path / name)[0] == 0
        assert omitted_inputs(trace) and first_finding(tmp_path / name)["cause"] == "unsafe-where"
    assert status_of("reduce", trace, "-o", tmp_path / "fault.json")[0] == 0
    reduced = first_finding(tmp_path / "fault.json")
    assert (reduced["cause"], reduced["confirmed"]) == ("unsafe-where", True)


def test_a_healthy_step_is_clean_by_its_counts_alone(path):
    Training().record(path, is_bad=False, max_trace_bytes=LIMIT)
    report = bisect(path)
    assert path.stat().st_size <= LIMIT
    assert (report["verdict"], report["traces"]["replayed"]) == ("clean", 0)
    assert any("only those counts say that the step is finite" in x for x in report["notes"])
    assert run_json("replay", path)["verdict"] == "inconclusive"
    status, text = status_of("audit", path)
    assert status == 2 and "an audit needs them all" in text


def test_the_text_form_keeps_the_limit_too(tmp_path):
    trace = Training(gate=-1).record(tmp_path / "trace.json", max_trace_bytes=1_000_000)
    assert trace.stat().st_size <= 1_000_000
    assert first_finding(trace)["cause"] == "unsafe-where"


def test_a_limit_below_the_ops_alone(path):
    with pytest.warns(RuntimeWarning, match="exceeds max_trace_bytes=1000"):
        Training(gate=-1).watch(path, max_trace_bytes=1000)
    assert any("exceeds max_trace_bytes=1000" in note for note in read_summary(path)["notes"])
    assert first_finding(path)["cause"] == "unsafe-where"


def test_a_limit_below_the_operands_of_the_birth(path):
    training = Training(*TERMS["fully-masked-softmax"], rows=1024)
    with pytest.warns(RuntimeWarning, match="no room for the operands of the op at fault"):
        finding = partial_finding(training.watch(path, max_trace_bytes=LIMIT))
    assert (finding["cause"], finding["op"]["name"]) == ("unknown", "aten._softmax")
    assert "omits" in finding["limits"][0]


def test_values_that_come_out_otherwise_the_second_time_are_not_used(path, monkeypatch):
    real = nanhunt.torch.capture.export.compute_again

    def zeroed(*arguments):
        return ((value, storage.clone().fill_(0)) for value, storage in real(*arguments))

    monkeypatch.setattr("nanhunt.torch.capture.export.compute_again", zeroed)
    finding = partial_finding(Training(gate=-1).watch(path, max_trace_bytes=LIMIT))
    assert finding["cause"] == "unknown"


@pytest.mark.parametrize("value", [0, -1, 1.5, "4GB", None, True])
def test_bad_limits_are_refused(value):
    for make in (nanhunt.watch, nanhunt.record):
        with pytest.raises(ValueError, match="max_trace_bytes must be an integer"):
            make(max_trace_bytes=value)


def test_the_option_of_the_command(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import torch\n"
        "model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))\n"
        "optimizer = torch.optim.AdamW(model.parameters())\n"
        "for shift in (9, 9, 0):\n"
        "    drive = model[:4](torch.randn(8, 256)) + shift\n"
        "    optimizer.zero_grad()\n"
        "    model[4:](torch.where(drive > 0, drive.sqrt(), 0.0)).mean().backward()\n"
        "    optimizer.step()\n"
    )
    command = ["record", "-o", tmp_path / "trace.h5", "--max-trace-size"]
    assert status_of(*command, "0.4MB", "--", sys.executable, script)[0] == 4
    assert partial_finding(tmp_path / "trace.h5")["cause"] == "unsafe-where"
    assert status_of(*command, "0", "--", sys.executable, script)[0] == 2


def test_tensors_reach_the_host_one_at_a_time(path, monkeypatch):
    """Reading copies each tensor here, as it does from a GPU."""
    real = nanhunt.torch.core.tensors.read_piece
    monkeypatch.setattr("nanhunt.torch.core.tensors.read_piece", lambda *given: real(*given).copy())
    weights = [torch.ones(1 << 20) for _ in range(6)]
    write, peaks = hdf5_writer._write_tensors, []

    def measured(*arguments):
        tracemalloc.start()
        try:
            return write(*arguments)
        finally:
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    monkeypatch.setattr(hdf5_writer, "_write_tensors", measured)
    with nanhunt.record(path):
        torch.stack(weights).sum()
    assert weights[0].nbytes < peaks[0] < 1.5 * weights[0].nbytes
