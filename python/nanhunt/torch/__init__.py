"""nanhunt for PyTorch. `docs/pytorch.md` describes how it works."""

from nanhunt.torch.capture.recorder import TorchRecorder
from nanhunt.torch.core.loaders import follow_loaders
from nanhunt.torch.launch.steps import Steps
from nanhunt.torch.watch.adapter import TorchAdapter

make_recorder = TorchRecorder
make_adapter = TorchAdapter
install = Steps

__all__ = ["TorchRecorder", "follow_loaders", "install", "make_adapter", "make_recorder"]
