"""`show` on what PyTorch and transformers save."""

import re

import pytest
import safetensors.torch
import torch
import transformers

from checkpoints import show
from small_traces import assert_refused, nanhunt


def test_a_model_that_transformers_has_sharded(tmp_path):
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=64, n_positions=8)
    model = transformers.GPT2LMHeadModel(config).bfloat16()
    model.transformer.h[1].mlp.c_fc.weight.data[3, 5] = torch.nan
    model.transformer.wpe.weight.data[0, :2] = 1e5
    model.save_pretrained(tmp_path, max_shard_size="5KB")
    report = show(tmp_path)
    assert len(report["files"]) > 2
    assert report["elements"] == model.num_parameters()
    assert (report["nonfinite_tensor_count"], report["float16_overflow_tensor_count"]) == (1, 1)
    assert report["by_name"]["transformer.h.1.mlp.c_fc.weight"]["first_bad"] == [3, 5]
    assert report["by_name"]["transformer.wpe.weight"]["float16_overflows"] == 2


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize("name", ["last.pt", "last.pth", "last.ckpt", "pytorch_model.bin", "0a1b"])
def test_a_pickle_is_refused_with_a_conversion_that_works(name, zipped, tmp_path, monkeypatch):
    path = tmp_path / name
    tied = torch.tensor([[1, torch.inf], [2, 3]])
    torch.save({"a": tied, "b": tied, "c": tied.T}, path, _use_new_zipfile_serialization=zipped)
    for target in (path, tmp_path):
        done = nanhunt("show", target)
        assert_refused(done, path, "never loaded")
    monkeypatch.chdir(tmp_path)
    conversion = re.search(r"safetensors\.torch.*'model.safetensors'\)", done.stderr).group()
    if not zipped:
        assert "legacy format may need weights_only=False" in done.stderr
        conversion = conversion.replace("weights_only=True", "weights_only=False")
    eval(conversion, {"safetensors": safetensors, "torch": torch, "FILE": path})
    assert show("model.safetensors")["nonfinite_tensor_count"] == 3
