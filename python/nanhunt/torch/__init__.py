"""nanhunt for PyTorch. `docs/internals.md` describes how it works."""

from nanhunt.torch.capture.recorder import TorchRecorder
from nanhunt.torch.launch.steps import TorchHook
from nanhunt.torch.watch.adapter import TorchAdapter

make_recorder = TorchRecorder
make_adapter = TorchAdapter
install = TorchHook

__all__ = ["install", "make_adapter", "make_recorder"]
