"""NaN that is made where the recorder cannot look is not blamed on the data, which is finite.

Each script runs in a fork of one process that has imported PyTorch, which saves seconds.
"""

import textwrap

import pytest

from both_ways import run_text
from helpers import first_finding

# Row 1 of the third batch is negative.
SCRIPT = """
import ctypes, math, threading, numpy as np, torch, nanhunt
from concurrent.futures import ThreadPoolExecutor
from torch import nn
torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
np.seterr(all="ignore")
def at(address, tensor):
    floats = (ctypes.c_float * tensor.numel()).from_address(address)
    return np.ctypeslib.as_array(floats).reshape(tensor.shape)
{code}
def step(x):
    loss = forward(x).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
step = {wrap}
for number in range(3):
    x = torch.rand(4, 4) + 1
    x[1] *= -1 if number == 2 else 1
    {call}
"""
WAYS = {
    "watch": {"wrap": "nanhunt.watch(step)", "call": "step(x)"},
    "record": {"wrap": "step", "call": "step(x)"},
    "block": {"wrap": "step", "call": "with nanhunt.record('nanhunt-traces/step.h5'): step(x)"},
}


def function(*lines):
    return "\n".join(
        [
            "class Root(torch.autograd.Function):",
            "    backward = staticmethod(lambda context, gradient: gradient)",
            "    @staticmethod",
            "    def forward(context, x):",
            *(f"        {line}" for line in lines),
            "forward = lambda x: model(Root.apply(x))",
        ]
    )


def filled(expression):
    return f"""
        def forward(x):
            y = model(x)
            y = {expression}  # <-
            return y
    """


BLIND_SPOTS = {
    "custom op": """
        @torch.library.custom_op("mine::root", mutates_args=())
        def root(x: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(np.sqrt(x.numpy()))
        def forward(x):
            return model(root(x))  # <-
    """,
    "Function, by NumPy": function("return torch.from_numpy(np.sqrt(x.numpy()))  # <-"),
    "Function, by lists": function("return x.new_tensor(np.sqrt(x.tolist()))  # <-"),
    "Function, into empty": function(
        "y = torch.empty_like(x)  # <-",
        "np.sqrt(at(x.data_ptr(), x), at(y.data_ptr(), y))  # <-",
        "return y",
    ),
    # As from C++, where no call of `data_ptr` shows.
    "extension, into zeros": function(
        "y = torch.zeros_like(x)  # <-",
        "np.sqrt(at(x.untyped_storage().data_ptr(), x), at(y.untyped_storage().data_ptr(), y))",
        "return y",
    ).replace("model(Root.apply(x))", "model(Root.apply(x))  # <-"),
    "in place, by address": """
        def forward(x):
            y = x * 1
            np.sqrt(x.numpy(), at(y.data_ptr(), y))  # <-
            return model(y)
    """,
    "in the batch itself, by NumPy": """
        def forward(x):
            array = x.numpy()  # <-
            array **= 0.5
            return model(x)
    """,
    "a layer of NumPy": """
        class Table(nn.Module):
            def forward(self, x):
                return x * torch.from_numpy(np.sqrt([1, 1, float(x.min())]))[-1].float()  # <-
        forward = nn.Sequential(Table(), model)
    """,
    "full": filled("torch.where(x[:, :1] > 0, y, torch.full((4, 1), math.nan))"),
    "tensor": filled("torch.where(x[:, :1] > 0, y, torch.tensor(float('nan')))"),
    "from_numpy": filled("y.where(x[:, :1] > 0, torch.from_numpy(np.full((4, 1), np.nan, 'f')))"),
    "masked_fill": filled("y.masked_fill(x[:, :1] < 0, math.nan)"),
    "assignment": """
        def forward(x):
            y = model(x)
            y[x[:, 0] < 0] = torch.nan  # <-
            return y
    """,
    "pool": """
        def replica(x):
            return model(x.sqrt())  # <-
        def forward(x):
            with ThreadPoolExecutor(2) as pool:
                return torch.cat(list(pool.map(replica, x.chunk(2))))
    """,
    # What `nn.DataParallel` does, which takes this way only with several GPUs.
    "replicas in threads": """
        class Replica(nn.Module):
            def forward(self, x):
                return model(x.sqrt())  # <-
        class Parallel(nn.Module):
            def forward(self, x):
                results = {}
                run = lambda at, part: results.update({at: Replica()(part)})
                threads = [threading.Thread(target=run, args=x) for x in enumerate(x.chunk(2))]
                [thread.start() for thread in threads], [thread.join() for thread in threads]
                return torch.cat([results[0], results[1]])
        forward = Parallel()
    """,
}


@pytest.fixture(params=WAYS)
def run(request, tmp_path):
    def run(code, script=SCRIPT):
        text = script.format(code=textwrap.dedent(code), **WAYS[request.param])
        return first_finding(run_text(tmp_path, request.param, text))

    return run


def assert_is_marked(finding):
    assert finding["location"]["code"].endswith("# <-"), finding["location"]


QUICK = ("Function, by NumPy", "tensor", "in place, by address")


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.full) for x in BLIND_SPOTS]
)
def test_blind_spot_is_not_the_data(name, run):
    finding = run(BLIND_SPOTS[name])
    assert finding["cause"] not in ("nonfinite-input", "nonfinite-state", "kernel-mismatch")
    assert_is_marked(finding)


@pytest.mark.parametrize(
    "code",
    [
        "forward = lambda x: model(torch.from_numpy(np.tanh(x.numpy())))",
        """
        class Converting(nn.Module):
            def forward(self, array):
                return model(torch.as_tensor(array))
        forward = Converting()
        """,
        "forward = lambda array: model(torch.from_numpy(array))",
    ],
    ids=["through NumPy", "converted by the model", "converted by the step"],
)
@pytest.mark.full
def test_bad_data_is_still_the_data(code, run):
    # What leaves PyTorch between the steps is not what the next one computes from.
    made = "x.tolist(); x = x.sqrt()" + (".numpy()" if "array" in code else "")
    script = SCRIPT.replace("    {call}", f"    {made}\n    {{call}}")
    assert run(code, script)["cause"] == "nonfinite-input"


@pytest.mark.full
def test_first_op_that_autograd_sees(run):
    script = SCRIPT.replace("model = nn.Linear(4, 1)", "w = torch.zeros(4, requires_grad=True)")
    script = script.replace("model.parameters()", "[w]").replace("range(3)", "range(1)")
    finding = run("def forward(x):\n    root = w.sqrt()  # <-\n    return root * x", script)
    assert (finding["cause"], finding["phase"]) == ("singular-gradient", "backward")
    assert_is_marked(finding)
