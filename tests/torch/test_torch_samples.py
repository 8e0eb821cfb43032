"""Which sample of the data set a finding names."""

import itertools

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from both_ways import both_ways, run
from helpers import first_finding
from nanhunt.torch.core import collation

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
@pytest.mark.parametrize("x", ["x.double().float()", "x / 255", "x / torch.tensor([1, 9, 99])"])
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


@both_ways
@pytest.mark.parametrize("x", ["x.roll(1, 0)", "x.flip(0) / 255"])
def test_no_ids_for_rows_that_were_moved_after_loading(tmp_path, way, x):
    finding = train(tmp_path, way, "DataLoader(data, 4)", x=x)
    assert (len(finding["samples"]), finding["sample_ids"]) == (1, None)


TEXTS = """
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
texts = [("w" * (1 + number % 5) + str(number), {label}) for number in range(24)]
texts[13] = ("", texts[13][1])

def collate(samples):
    samples = {order}
    sizes = [[float(len(text))] for text, _ in samples]
    return torch.tensor(sizes), torch.tensor([label for _, label in samples])

@nanhunt.watch
def train_step(x, y):
    optimizer.zero_grad()
    (model(x.log())[:, 0] - y).square().mean().backward()
    optimizer.step()

for batch in torch.utils.data.DataLoader(texts, 4, collate_fn=collate):
    train_step(*batch)
"""
EMPTY_LAST = "[x for x in samples if x[0]] + [x for x in samples if not x[0]]"


@both_ways
@pytest.mark.parametrize(
    ("label", "order", "expected"),
    [
        ("number / 2", "samples", ([1], [13])),
        ("number / 2", EMPTY_LAST, ([3], None)),
        ("float(number % 4 > 0)", EMPTY_LAST, ([3], None)),
    ],
)
def test_tokenized_samples_have_ids_only_if_labels_show_the_order(
    tmp_path, way, label, order, expected
):
    finding = first_finding(run(tmp_path, way, TEXTS.format(label=label, order=order)))
    assert (finding["samples"], finding["sample_ids"]) == expected


def padded(samples, **options):
    return pad_sequence([torch.as_tensor(x) for x in samples], **options)


COLLATES = {
    "time first": padded,
    "batch first": lambda samples: padded(samples, batch_first=True),
    "padded on the left": lambda samples: padded([x[::-1] for x in samples]).flip(0).T,
    "truncated": lambda samples: padded(samples, batch_first=True)[:, :11],
    "packed": lambda samples: {"ids": torch.tensor([[x for sample in samples for x in sample]])},
}


@pytest.mark.parametrize("name", COLLATES)
def test_only_the_true_order_passes_the_check(name):
    # They share a long prefix, as prompts do.
    samples = [[7] * 9 + [number + 1] * (1 + number % 3) for number in range(4)]

    for order in itertools.permutations(range(4)):

        def collate(given, order=order):
            return COLLATES[name]([given[at] for at in order])

        collation.collate_and_check(collate, range(4), list(samples))
        assert collation.is_in_order(collate, range(4)) == (order == (0, 1, 2, 3))


@pytest.mark.parametrize("name", COLLATES)
def test_padding_is_no_evidence_of_order(name):
    def collate(samples):
        return COLLATES[name]([zeros for _, zeros in samples[::-1]])

    collation.collate_and_check(collate, range(3), [("w" * n, [0] * n) for n in (1, 2, 3)])
    assert not collation.is_in_order(collate, range(3))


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
