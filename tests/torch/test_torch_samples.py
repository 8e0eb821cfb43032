"""Which sample of the data set a finding names."""

import pytest

from both_ways import both_ways, run
from helpers import first_finding

TRAINING = """
from torch.utils.data import DataLoader, TensorDataset, default_collate, random_split
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
xs, ys = torch.rand(48, 3) + 0.5, torch.rand(48, 1)
xs[BAD, 1] = -1
data = TensorDataset(xs, ys)

def by_target(samples):
    return default_collate(sorted(samples, key=lambda sample: sample[1].item()))

def ahead(loader):
    yield from list(loader)

@nanhunt.watch
def train_step(number, x, y):
    (model(x.log()) - y).square().mean().backward()
    if number % 3 == 2:
        optimizer.step()
        optimizer.zero_grad()

for number, (x, y) in enumerate(LOADER):
    train_step(number, X, y)
"""


def train(tmp_path, way, loader, bad=29, x="x"):
    script = TRAINING.replace("LOADER", loader).replace("BAD", str(bad)).replace("X,", f"{x},")
    return first_finding(run(tmp_path, way, script))


@both_ways
@pytest.mark.parametrize(
    "loader",
    [
        "DataLoader(data, 4, shuffle=True)",
        "DataLoader(data, 4, shuffle=True, num_workers=2, multiprocessing_context='fork')",
        "ahead(DataLoader(data, 4, shuffle=True))",
        "DataLoader(data, 4, shuffle=True, collate_fn=lambda samples: default_collate(samples))",
        "DataLoader(random_split(data, [48, 0])[0], 4, shuffle=True)",
    ],
)
def test_sample_ids(tmp_path, way, loader):
    finding = train(tmp_path, way, loader)
    assert (finding["sample_ids"], finding["samples_guessed"]) == ([29], False)


@both_ways
def test_first_batch(tmp_path, way):
    finding = train(tmp_path, way, "DataLoader(data, 4)", bad=2)
    assert (finding["step"], finding["samples"], finding["sample_ids"]) == (0, [2], [2])


@both_ways
@pytest.mark.parametrize("x", ["x.double().float()", "x / 255"])
def test_batch_that_is_copied_or_scaled(tmp_path, way, x):
    assert train(tmp_path, way, "DataLoader(data, 4, shuffle=True)", x=x)["sample_ids"] == [29]


@pytest.mark.parametrize(
    "loader",
    [
        "DataLoader(data, 4, collate_fn=by_target)",
        "DataLoader(data, 4, collate_fn=lambda samples: by_target(samples))",
        "DataLoader(data, 4, collate_fn=lambda x: x.reverse() or default_collate(x))",
        "DataLoader(data, 4, collate_fn=lambda samples: default_collate(samples[::-1]))",
        "DataLoader(data, 4, collate_fn=lambda x: [y.roll(1, 0) for y in default_collate(x)], "
        "num_workers=2, multiprocessing_context='fork')",
        "DataLoader(data, 4, num_workers=2, multiprocessing_context='fork', in_order=False)",
        "DataLoader(data, 4, collate_fn=lambda samples: default_collate(samples[1:]))",
        "zip(xs.split(4), ys.split(4))",
    ],
)
def test_no_ids_where_they_might_be_wrong(tmp_path, loader):
    finding = train(tmp_path, "watch", loader)
    assert (len(finding["samples"]), finding["sample_ids"]) == (1, None)


GRAPHS = """
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
graphs = [(torch.rand(2 + number % 5, 1) + 0.5, torch.rand(1)) for number in range(24)]
graphs[13][0][1:] = -1

class Batch:
    def __init__(self, graphs):
        sizes = torch.tensor([len(nodes) for nodes, _ in graphs])
        self.nodes = torch.cat([nodes for nodes, _ in graphs])
        self.y = torch.cat([y for _, y in graphs])
        self.table = {}

@nanhunt.watch
def train_step(batch):
    optimizer.zero_grad()
    (model(batch.nodes.log()).mean() * batch.y).sum().backward()
    optimizer.step()

for batch in torch.utils.data.DataLoader(graphs, 4, collate_fn=Batch):
    train_step(batch)
"""


@both_ways
@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("sizes", ([1], [13])),
        ("torch.cat([sizes[:1] * 0, sizes.cumsum(0)])", ([1], [13])),
        ("torch.arange(4).repeat_interleave(sizes)", ([1], [13])),
        ("None", (None, None)),
    ],
)
def test_a_sample_is_a_graph_and_not_its_nodes(tmp_path, way, table, expected):
    finding = first_finding(run(tmp_path, way, GRAPHS.format(table)))
    assert (finding["samples"], finding["sample_ids"]) == expected


def test_guess_is_marked(tmp_path):
    script = "w = torch.ones(3, requires_grad=True)\nx = torch.tensor([[1.0] * 3, [0.0] * 3])\n"
    script += "with nanhunt.record('trace.h5'):\n    (x.log() * w).sum().backward()\n"
    run(tmp_path, "watch", script)
    finding = first_finding(tmp_path / "trace.h5")
    assert (finding["samples"], finding["samples_guessed"]) == ([1], True)
