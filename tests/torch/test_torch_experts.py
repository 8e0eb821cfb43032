"""`_grouped_mm`, with which a mixture of experts multiplies each token by its expert's weights."""

import pytest
import torch
import transformers

import nanhunt
from helpers import faithful_replay, first_finding, replay
from torch_helpers import assert_same, assert_step_matches

pytestmark = pytest.mark.skipif(
    not hasattr(torch.nn.functional, "grouped_mm"), reason="older releases have it only for CUDA"
)

# Four groups over 24 rows, columns or terms.
SHAPES = {
    "rows": ((24, 8), (4, 8, 16)),
    "columns": ((4, 8, 16), (16, 24)),
    "terms": ((8, 24), (24, 16)),
    "batch": ((4, 8, 16), (4, 16, 8)),
}


@pytest.mark.parametrize("ends", [(8, 8, 16, 24), (0, 0, 0, 24), (24, 24, 24, 24), (1, 2, 19, 24)])
@pytest.mark.parametrize("form", SHAPES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2)])
def test_each_form_and_its_gradients(form, ends, dtype, tolerance, path):
    torch.manual_seed(0)
    left, right = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in SHAPES[form])
    offsets = None if form == "batch" else torch.tensor(ends, dtype=torch.int32)
    with nanhunt.record(path) as trace:
        product = torch.nn.functional.grouped_mm(left, right, offs=offsets)
        gradients = torch.autograd.grad(product, (left, right), torch.randn_like(product))
        expected = dict(zip(("product", "left", "right"), (product, *gradients), strict=True))
        trace.output("", expected)
    outputs = faithful_replay(path).outputs
    for name, tensor in expected.items():
        assert_same(outputs[name], tensor, tolerance, name)


def test_infinite_weights_reach_only_the_rows_of_their_group(path):
    left, right = torch.rand(24, 8) + 1, torch.rand(4, 8, 16)
    right[1:3, 0, 0] = torch.inf
    with nanhunt.record(path) as trace:
        ends = torch.tensor([5, 5, 7, 24], dtype=torch.int32)
        trace.output("product", product := torch.nn.functional.grouped_mm(left, right, offs=ends))
    assert product.isinf().count_nonzero() == 2
    assert_same(faithful_replay(path).outputs["product"], product)


@pytest.fixture
def mixtral():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))


def test_mixtral_replays_with_no_opaque_product(mixtral, path):
    tokens = torch.randint(32, (4, 6))
    with nanhunt.record(path):
        loss = mixtral(tokens, labels=tokens).loss
        loss.backward()
    report, outputs = replay(path)
    assert {entry["name"] for entry in report["opaque_ops"]} <= {"aten.empty"}
    assert_step_matches(outputs, mixtral, loss)


def test_proof_crosses_the_experts(mixtral, path):
    tokens, scales = torch.randint(32, (4, 6)), torch.tensor([1.0, 1, -1, 1]).view(4, 1, 1)
    with nanhunt.record(path) as trace:
        trace.input("batch", [tokens, scales])
        embedded = mixtral.get_input_embeddings()(tokens) * scales.sqrt()
        mixtral(inputs_embeds=embedded, labels=tokens).loss.backward()
    finding = first_finding(path)
    assert (finding["cause"], finding["samples"]) == ("domain-error", [2])
    assert finding["confirmed"]
