"""Works on the process groups of `torch.distributed`, and on DDP's reducer."""

import contextlib
import datetime
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nanhunt.torch import internals

Group = Any

_REDUCTIONS = {0: "sum", 1: "avg", 8: "premul_sum"}
_UNUSED_TAG = 0x6E616E


class WaitTimeoutError(RuntimeError):
    """nanhunt has stopped waiting for a collective, which is still running."""


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def rank_fields() -> dict[str, int]:
    """The rank and world size for a trace's summary. Empty for a single process."""
    return {"rank": dist.get_rank(), "world_size": dist.get_world_size()} if has_peers() else {}


def group_in(argument: Any) -> Group:
    """The process group in an operator's argument, which has it boxed or by name."""
    if isinstance(argument, str):
        return internals.group_named(argument)
    is_boxed = isinstance(argument, torch.ScriptObject)
    return dist.ProcessGroup.unbox(argument) if is_boxed else argument


def as_argument(group: Group, like: Any) -> Any:
    if isinstance(like, str):
        return group.group_name
    return group.boxed() if isinstance(like, torch.ScriptObject) else group


def members_of(group: Group) -> list[int] | None:
    """None for a group that PyTorch does not list."""
    ranks = internals.world.pg_group_ranks.get(group)
    return None if ranks is None else sorted(ranks, key=ranks.__getitem__)


def reduction_in(argument: Any) -> str:
    if isinstance(argument, str):
        return argument.lower()
    if not hasattr(argument, "op"):
        # Older releases hide the reduction from a dispatch mode.
        return "other"
    number = argument.op() if isinstance(argument, torch.ScriptObject) else int(argument.op)
    return _REDUCTIONS.get(number, "other")


def work_in(boxed: Any) -> Any:
    """None for a synchronous collective of NCCL, which is queued on the caller's stream."""
    return None if boxed is None else dist.Work.unbox(boxed)


def wait_for(work: Any, group: Group, device: torch.device, seconds: float) -> None:
    """After `seconds` it raises `WaitTimeoutError`, and the collective goes on."""
    config = internals.world.pg_backend_config.get(group, "")
    backends = dict(part.rpartition(":")[::2] for part in config.split(","))
    backend = backends.get(device.type, "gloo" if device.type == "cpu" else "")
    if backend == "gloo" and not work.is_completed():
        try:
            work.wait(datetime.timedelta(seconds=seconds))
        except RuntimeError as error:
            if "Operation timed out" not in str(error):
                raise
            raise WaitTimeoutError(str(error)) from error
        return
    # NCCL and similar backends abort when a wait times out, so they are polled. Other backends may
    # not support polling.
    start = time.monotonic()
    while "ccl" in backend and not work.is_completed():
        waited = time.monotonic() - start
        if waited > seconds:
            raise WaitTimeoutError(
                f"Operation timed out: a collective has not ended in {seconds} s"
            )
        time.sleep(min(waited / 16, 0.1))
    work.wait()


def finished_work(results: list[torch.Tensor]) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(results)
    return internals.work_from_future(future).boxed()


def gloo_groups() -> list[Group]:
    """This rank's gloo groups, in an order that all ranks share."""
    groups = [
        group
        for group, config in internals.world.pg_backend_config.items()
        if group.size() > 1 and all(part.endswith("gloo") for part in config.split(","))
    ]
    return sorted(groups, key=lambda group: group.group_name)


def duplicate_group(group: Group, store: Any, name: str, seconds: float) -> Group:
    """A gloo group with the same members and connections of its own. All members must call this."""
    own_store = dist.PrefixStore(name, store)
    place = own_store, group.rank(), group.size()
    backend = dist.ProcessGroupGloo(*place, timeout=datetime.timedelta(seconds=seconds))
    duplicate = dist.ProcessGroup(*place)
    kind = dist.ProcessGroup.BackendType.GLOO
    internals.set_default_backend(duplicate, kind)
    for device in internals.devices_of_group(group):
        internals.register_backend(duplicate, device, kind, backend)
    internals.set_group_name(duplicate, name)
    internals.register_group(name, duplicate)
    return duplicate


def unregister_group(duplicate: Group) -> None:
    internals.unregister_group(duplicate.group_name)


def hang_up(group: Group) -> None:
    """Fails the collectives that other ranks wait in: gloo disconnects after a timeout."""
    for peer in range(group.size()):
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):
                waiting = group.recv([torch.zeros(1)], peer, _UNUSED_TAG)
                waiting.wait(datetime.timedelta(milliseconds=1))


@functools.cache
def before_groups_are_destroyed(callback: Callable[[], None]) -> None:
    """Programs import `destroy_process_group` by name, so this wraps a function that it calls."""
    assert internals.UPDATE_DEFAULT_GROUP is not None
    original = getattr(*internals.UPDATE_DEFAULT_GROUP)

    def update_default_group(group: Group) -> None:
        if group is None:
            callback()
        original(group)

    setattr(*internals.UPDATE_DEFAULT_GROUP, update_default_group)


def replicated(modules: Iterable[Any]) -> list[Any]:
    return [module for module in modules if isinstance(module, DistributedDataParallel)]


def reset_reducer(module: Any, only_if_stuck: bool) -> None:
    """Clears an unfinished backward pass. DDP then rebuilds its buckets, which is a collective."""
    if only_if_stuck:
        with contextlib.suppress(RuntimeError):
            internals.check_reducer(module.reducer)
            return
    internals.reset_reducer(module.reducer)


@contextlib.contextmanager
def without_sync(module: Any) -> Iterator[None]:
    reducer, module.reducer = module.reducer, internals.IdleReducer(module.reducer)
    try:
        yield
    finally:
        module.reducer = reducer
