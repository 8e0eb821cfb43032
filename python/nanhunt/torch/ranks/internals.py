"""The private parts of `torch.distributed` that nanhunt uses."""

import contextlib
import datetime
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

Group = Any

_REDUCTIONS = {0: "sum", 1: "avg", 8: "premul_sum"}
_UNUSED_TAG = 0x6E616E


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def place_in_world() -> dict[str, int]:
    """As a trace's summary gives it. It is empty for a process that has no peers."""
    return {"rank": dist.get_rank(), "world_size": dist.get_world_size()} if has_peers() else {}


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def group_in(argument: Any) -> Group:
    """An operator is given its group boxed, or by name."""
    if isinstance(argument, str):
        return dist.distributed_c10d._resolve_process_group(argument)
    is_boxed = isinstance(argument, torch.ScriptObject)
    return dist.ProcessGroup.unbox(argument) if is_boxed else argument


def as_argument(group: Group, like: Any) -> Any:
    if isinstance(like, str):
        return group.group_name
    return group.boxed() if isinstance(like, torch.ScriptObject) else group


def members_of(group: Group) -> list[int] | None:
    """None for a group that PyTorch does not list."""
    ranks = dist.distributed_c10d._world.pg_group_ranks.get(group)
    return None if ranks is None else sorted(ranks, key=ranks.__getitem__)


def reduction_in(argument: Any) -> str:
    if isinstance(argument, str):
        return argument.lower()
    if not hasattr(argument, "op"):
        # Older releases hide it from a dispatch mode.
        return "other"
    number = argument.op() if isinstance(argument, torch.ScriptObject) else int(argument.op)
    return _REDUCTIONS.get(number, "other")


def wait_for(work: Any, seconds: float) -> None:
    dist.Work.unbox(work).wait(datetime.timedelta(seconds=seconds))


def finished_work(results: list[torch.Tensor]) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(results)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def gloo_groups() -> list[Group]:
    """This rank's, in an order that all ranks share."""
    world = dist.distributed_c10d._world
    groups = [
        group
        for group, config in world.pg_backend_config.items()
        if group.size() > 1 and all(part.endswith("gloo") for part in config.split(","))
    ]
    return sorted(groups, key=lambda group: group.group_name)


def make_twin(group: Group, store: Any, name: str, seconds: float) -> Group:
    """A gloo group with the same members and connections of its own. All members must call this."""
    own_store = dist.PrefixStore(name, store)
    place = own_store, group.rank(), group.size()
    backend = dist.ProcessGroupGloo(*place, timeout=datetime.timedelta(seconds=seconds))
    twin = dist.ProcessGroup(*place)
    kind = dist.ProcessGroup.BackendType.GLOO
    twin._set_default_backend(kind)
    for device in group._device_types:
        twin._register_backend(device, kind, backend)
    twin._set_group_name(name)
    dist.distributed_c10d._register_process_group(name, twin)
    return twin


def forget_twin(twin: Group) -> None:
    dist.distributed_c10d._unregister_process_group(twin.group_name)


def hang_up(group: Group) -> None:
    """Makes the collectives that other ranks wait in fail. Gloo hangs up when a wait times out."""
    for peer in range(group.size()):
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):
                waiting = group.recv([torch.zeros(1)], peer, _UNUSED_TAG)
                waiting.wait(datetime.timedelta(milliseconds=1))


@functools.cache
def before_groups_are_destroyed(callback: Callable[[], None]) -> None:
    """Programs import `destroy_process_group` by name, so this wraps a function that it calls."""
    module: Any = dist.distributed_c10d
    original = module._update_default_pg

    def update_default_group(group: Group) -> None:
        if group is None:
            callback()
        original(group)

    module._update_default_pg = update_default_group


def _sharding_states() -> list[Any]:
    registry = sys.modules.get("torch.distributed._composable_state")
    entries = registry._module_state_mapping.values() if registry else ()
    states = (entry() if callable(entry) else entry for entry in entries)
    return [state for state in states if hasattr(state, "_comm_ctx")]


def sharded_versions() -> dict[int, torch.Tensor]:
    """For the id of each whole parameter that FSDP2 computes with, the shard that it trains."""
    versions = {}
    for state in _sharding_states():
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for entry in (entry for group in groups if group for entry in group.fsdp_params):
            if hasattr(entry, "_unsharded_param"):
                versions[id(entry._unsharded_param)] = entry.sharded_param
    return versions


def reset_sharding() -> None:
    """Takes FSDP2 out of a step that an exception has ended. Older releases cannot."""
    for state in _sharding_states():
        if state._is_root and hasattr(state, "_reset_iter_state"):
            state._reset_iter_state()


def replicated(modules: Iterable[Any]) -> list[Any]:
    return [module for module in modules if isinstance(module, DistributedDataParallel)]


def reset_reducer(module: Any, only_if_stuck: bool) -> None:
    """A reset makes DDP sort its buckets again, which is a collective."""
    if only_if_stuck:
        with contextlib.suppress(RuntimeError):
            module.reducer._check_reducer_finalized()
            return
    module.reducer._reset_state()


class _IdleReducer:
    """Keeps DDP from summing gradients, and from sorting its buckets, which is a collective."""

    def __init__(self, reducer: Any) -> None:
        self._reducer = reducer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)

    def _rebuild_buckets(self) -> bool:
        return False

    def prepare_for_backward(self, outputs: Any) -> None:
        return


@contextlib.contextmanager
def without_sync(module: Any) -> Iterator[None]:
    reducer, module.reducer = module.reducer, _IdleReducer(module.reducer)
    try:
        yield
    finally:
        module.reducer = reducer
