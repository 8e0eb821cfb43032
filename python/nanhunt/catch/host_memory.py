"""Whether the host has room to record a healthy step. Running out would end the training."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

# Recording an update takes up to so many copies of the parameters and the optimizer's state.
_COPIES = 5
_ROOT = Path("/")
# For each version of cgroups, by the controller's name: the file of the limit, and what is in use.
_CGROUPS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def lack_of_memory(state_bytes: int) -> str | None:
    """Says how much memory is lacking, or gives None if there is enough."""
    needed = _COPIES * state_bytes
    free = min(_free_bytes(), default=needed)
    if needed <= free:
        return None
    return f"it takes about {needed / 1e9:.3g} GB of memory, and {free / 1e9:.3g} GB are free"


def _free_bytes() -> Iterator[int]:
    """The free memory of the host, and under each cgroup limit of a container or batch job."""
    with contextlib.suppress(OSError, KeyError, ValueError):
        yield _numbers_in(_ROOT / "proc/meminfo")["MemAvailable:"] * 1024
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _CGROUPS:
                yield from _free_in_cgroup(controller, Path(path.lstrip("/")))


def _free_in_cgroup(controller: str, own: Path) -> Iterator[int]:
    limit, in_use = _CGROUPS[controller]
    for group in (_ROOT / "sys/fs/cgroup" / controller / x for x in (own, *own.parents)):
        with contextlib.suppress(OSError, KeyError, ValueError):
            yield int((group / limit).read_text()) - _numbers_in(group / "memory.stat")[in_use]


def _numbers_in(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
