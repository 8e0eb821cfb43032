"""One AdamW step of real models: it replays as PyTorch ran it, and planted faults are found."""

import random

import h5py
import pytest
import torch

import nanhunt
import torch_models
from helpers import bisect, faithful_replay, first_finding, marked_line, read_graph
from nanhunt.trace.dtypes import DType
from torch_helpers import assert_step_matches

# The headers of the datasets, whatever their size.
HDF5_STRUCTURE_BYTES = 10_000

each_model = pytest.mark.parametrize("name", torch_models.MODELS)


@each_model
def test_healthy_step_replays_and_is_clean(name, path):
    model, step = torch_models.make(name, warm_up=True)
    with nanhunt.record(path):
        loss = step()

    report, outputs = faithful_replay(path)
    assert report["verdict"] == "clean"
    assert_step_matches(outputs, model, loss)
    assert bisect(path)["verdict"] == "clean"

    graph = read_graph(path)
    sizes = [entry["size"] * DType(entry["dtype"]).itemsize for entry in graph["tensors"]]
    leaves = sum(sizes[leaf["tensor"]] for leaf in graph["leaves"] if "tensor" in leaf)
    pins = sum(sizes[entry["tensor"]] for entry in graph["stored"])
    with h5py.File(path) as file:
        graph_bytes = sum(file[part].nbytes for part in file if part != "tensors")
    assert path.stat().st_size <= 1.1 * leaves + graph_bytes + pins + HDF5_STRUCTURE_BYTES
    # The parameters and Adam's two averages. The rest is the batch and dropout's masks.
    state = 3 * sum(parameter.nbytes for parameter in model.parameters())
    assert leaves + pins <= 1.1 * state + 20_000


@each_model
def test_recording_does_not_change_the_step(name, path):
    plain_model, plain_step = torch_models.make(name)
    plain_step()
    model, step = torch_models.make(name)
    with nanhunt.record(path):
        step()
    for recorded, plain in zip(model.parameters(), plain_model.parameters(), strict=True):
        assert torch.equal(recorded, plain)


def spoil_forward(y):
    return y + torch.log(-1 - y.abs())  # forward fault


def spoil_backward(y):
    return y + torch.sqrt(y - y.detach())  # backward fault


FAULTS = {"forward": spoil_forward, "backward": spoil_backward}


def layers_of(name):
    """The modules that give a tensor which has a gradient."""
    model, step = torch_models.make(name)
    paths = {module: path for path, module in model.named_modules()}
    layers = {}

    def note(module, args, output):
        first = output[0] if isinstance(output, tuple) else output
        if paths[module] and isinstance(first, torch.Tensor) and first.requires_grad:
            first.register_hook(lambda grad: layers.update({paths[module]: None}))

    for module in paths:
        module.register_forward_hook(note)
    step()
    return sorted(layers)


def check_fault(name, layer, phase, path):
    model, step = torch_models.make(name)

    def spoil(module, args, output):
        if isinstance(output, tuple):
            return FAULTS[phase](output[0]), *output[1:]
        return FAULTS[phase](output)

    model.get_submodule(layer).register_forward_hook(spoil)
    with nanhunt.record(path):
        step()
    finding = first_finding(path)
    found = finding["phase"], finding["op"]["scope"], finding["location"]["line"]
    assert found == (phase, layer, marked_line(f"{phase} fault"))


@each_model
@pytest.mark.parametrize("phase", FAULTS)
def test_fault_in_sampled_layers_is_blamed(name, phase, path):
    for layer in random.Random(name + phase).sample(layers_of(name), 2):
        check_fault(name, layer, phase, path)


@pytest.mark.full
@each_model
@pytest.mark.parametrize("phase", FAULTS)
def test_fault_in_every_layer_is_blamed(name, phase, path):
    for layer in layers_of(name):
        check_fault(name, layer, phase, path)
