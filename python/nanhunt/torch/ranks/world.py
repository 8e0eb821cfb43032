"""Implements `nanhunt.catch.world.World` for `torch.distributed`."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch.distributed as dist

from nanhunt.step.recorder import Writable
from nanhunt.torch import internals
from nanhunt.torch.capture.recorder import TorchRecorder
from nanhunt.torch.checks.objects import TrainingObjects
from nanhunt.torch.collectives import groups
from nanhunt.torch.compiled.dynamo import without_compiling
from nanhunt.torch.ranks.redirect import CollectiveRedirect, NeedsOtherRanks
from nanhunt.torch.ranks.summary_trace import SummaryTrace, is_source_of_fault

_LOST_PEER = re.compile(r"gloo/transport|pair closure|by peer|NCCL|Operation timed out")
# A snapshot cannot reach these libraries' state, or their steps differ from rank to rank.
_UNSUPPORTED = {
    "deepspeed": "DeepSpeed",
    "megatron": "Megatron",
    "torch.distributed.pipelining": "pipeline parallelism",
    "torch.distributed.fsdp.fully_sharded_data_parallel": "FullyShardedDataParallel (FSDP1)",
    "torch.distributed.optim.zero_redundancy_optimizer": "ZeroRedundancyOptimizer",
}


def unsupported_among(items: Iterable[Any]) -> str | None:
    for kind in set(map(type, items)):
        for prefix, name in _UNSUPPORTED.items():
            if any(str(base.__module__).startswith(prefix) for base in kind.__mro__):
                return name
    return None


def find_world(objects: TrainingObjects) -> "TorchWorld | None":
    is_followed = groups.has_peers() and internals.names.has(internals.RANKS)
    return TorchWorld(objects) if is_followed else None


class TorchWorld:
    def __init__(self, objects: TrainingObjects) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        # A restarted job would find its old keys in torchrun's store.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.store = dist.PrefixStore(f"nanhunt/{attempt}", internals.default_store())
        self._objects = objects
        self._duplicates: dict[str, groups.Group] = {}

    def devices(self) -> str:
        return ", ".join(sorted(map(str, self._objects.devices))) or "cpu"

    def is_replicated(self) -> bool:
        wrappers = groups.replicated(self._objects.modules)
        covered = sum(len(list(module.parameters())) for module in wrappers if self._spans(module))
        return 0 < covered >= len(self._objects.parameters) and not self.is_sharded()

    def is_sharded(self) -> bool:
        return any(internals.local_part(x) is not x for x in self._objects.parameters)

    def _spans(self, wrapper: Any) -> bool:
        return wrapper.process_group.size() == self.size

    def has_lost_peer(self, error: BaseException | None) -> bool:
        while error is not None:
            if isinstance(error, NeedsOtherRanks | dist.DistError):
                return True
            if isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)):
                return True
            error = error.__cause__
        return False

    def before_shutdown(self, callback: Callable[[], None]) -> None:
        groups.before_groups_are_destroyed(callback)

    def hang_up(self) -> None:
        for group in groups.gloo_groups():
            groups.hang_up(group)

    def connect(self, name: str, seconds: float) -> None:
        self.disconnect()
        for group in groups.gloo_groups():
            members = groups.members_of(group) or [0]
            duplicate_name = f"{name}/{group.group_name}/{members[0]}"
            self._duplicates[group.group_name] = groups.duplicate_group(
                group, self.store, duplicate_name, seconds
            )

    def abandon_step(self) -> None:
        for duplicate in self._duplicates.values():
            groups.hang_up(duplicate)

    def disconnect(self) -> None:
        while self._duplicates:
            groups.unregister_group(self._duplicates.popitem()[1])

    def recover(self, everywhere: bool) -> None:
        internals.reset_sharding()
        for module in groups.replicated(self._objects.modules):
            groups.reset_reducer(module, only_if_stuck=not everywhere)

    @contextlib.contextmanager
    def together(self, seconds: float) -> Iterator[None]:
        with without_compiling(), CollectiveRedirect(self._duplicates, seconds):
            yield

    @contextlib.contextmanager
    def alone(self, skips_all_reduce: bool = False) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for module in groups.replicated(self._objects.modules):
                undo.enter_context(groups.without_sync(module))
            undo.enter_context(without_compiling())
            undo.enter_context(CollectiveRedirect(None, 0, skips_all_reduce))
            yield

    def is_origin(self, trace: Writable) -> bool:
        return isinstance(trace, TorchRecorder) and is_source_of_fault(trace.step, trace.outcome())

    def outline(self, trace: Writable | None) -> Writable:
        return SummaryTrace(trace.step if isinstance(trace, TorchRecorder) else None)
