"""Keeps a step that runs again from writing files, opening sockets and starting processes.

The usual calls for those pretend to succeed, so that the step gets as far as its fault. An audit
hook refuses all others that Python knows of. Threads that existed before are not affected.
"""

import contextlib
import ctypes
import functools
import gc
import io
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from nanhunt.messages import postponed_messages

Replacement = Callable[..., Any]

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_CHANGES = (
    *("remove", "unlink", "rename", "replace", "rmdir", "mkdir", "link", "symlink", "truncate"),
    *("ftruncate", "chmod", "chown", "utime", "fsync", "fdatasync", "system", "kill", "killpg"),
)
_AUDITED = {
    *(f"os.{name}" for name in (*_CHANGES, "fork", "forkpty", "exec", "posix_spawn")),
    *("socket.connect", "socket.bind", "socket.sendto", "socket.sendmsg"),
    *("subprocess.Popen", "sqlite3.connect"),
}
# These loggers buffer in memory or write from an older thread, which the sandbox would miss.
_LOGGERS = (
    "logging:Handler.handle",
    "tensorboard.summary.writer.event_file_writer:EventFileWriter.add_event",
    "tensorboardX.event_file_writer:EventFileWriter.add_event",
    # `wandb.log` is bound to the public method before the sandbox begins.
    "wandb.sdk.wandb_run:Run._log",
    *(f"mlflow.tracking.client:MlflowClient.{name}" for name in ("log_metric", "log_batch")),
)
_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO, io.StringIO)
_MFD_CLOEXEC = 1
_SECONDS_FOR_THREADS = 10
_SECONDS_BETWEEN_WAKES = 0.01

# While a step runs again: the threads that were there before.
_older_threads: set[threading.Thread] | None = None
# The event loops that the step itself is running, with their timers.
_loops: dict[Any, Any] = {}


def replaying() -> bool:
    """Whether nanhunt is running a step again. Test it to leave out what must happen only once."""
    return _older_threads is not None and threading.current_thread() not in _older_threads


@contextlib.contextmanager
def sandbox() -> Iterator[None]:
    global _older_threads
    _install_audit_hook()
    streams = _open_streams()
    _flush(streams)
    with postponed_messages(), contextlib.ExitStack() as undo:
        for stream in streams:
            _mute(undo, stream)
        for path, replacement in REPLACEMENTS.items():
            module, _, attributes = path.partition(":")
            *parents, name = attributes.split(".")
            owner = functools.reduce(
                lambda x, y: getattr(x, y, None), parents, sys.modules.get(module)
            )
            if owner is not None and hasattr(owner, name):
                _replace(undo, owner, name, replacement)
        _older_threads = set(threading.enumerate()) - {threading.current_thread()}
        try:
            yield
        finally:
            for thread in (
                set(threading.enumerate()) - _older_threads - {threading.current_thread()}
            ):
                # A thread that saves a checkpoint must not outlive the sandbox.
                if not thread.daemon:
                    thread.join(_SECONDS_FOR_THREADS)
            # A writer that kept the real `write`, as csv's does, has filled a buffer. Drop that
            # now.
            _flush(streams)
            _older_threads = None


def _replace(undo: contextlib.ExitStack, owner: Any, name: str, replacement: Replacement) -> None:
    original = getattr(owner, name)

    def choose(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if replaying() else original(*args, **kwargs)

    if name in vars(owner):
        undo.callback(setattr, owner, name, original)
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, choose)


def _open_streams() -> list[Any]:
    items = gc.get_objects()
    kinds = {kind for kind in set(map(type, items)) if issubclass(kind, _FILES)}
    found = {id(item): item for item in items if type(item) in kinds}
    streams = [item for item in (sys.stdout, sys.stderr) if hasattr(item, "__dict__")]
    for item in found.values():
        with contextlib.suppress(OSError, ValueError):
            streams += [item] if item.writable() and item not in streams else []
    return streams


def _mute(undo: contextlib.ExitStack, stream: Any) -> None:
    if "write" not in vars(stream):
        write = stream.write

        def write_through(data: Any) -> Any:
            # Flush at once, or this other thread's text would be dropped with the step's.
            count = write(data)
            _flush([stream])
            return count

        stream.write = write_through
        undo.callback(delattr, stream, "write")
    _replace(undo, stream, "write", lambda original, data: len(data))
    if hasattr(stream, "truncate"):
        _replace(undo, stream, "truncate", _nothing)


def _flush(streams: list[Any]) -> None:
    for stream in streams:
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            stream.flush()


@functools.cache
def _install_audit_hook() -> None:
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if _older_threads is not None and (event in _AUDITED or event == "open") and replaying():
            is_read = event == "open" and not arguments[2] & _WRITES
            if not (is_read or (event == "open" and _is_harmless(arguments[0]))):
                _refuse(event)

    sys.addaudithook(audit)


def _is_harmless(file: Any) -> bool:
    return isinstance(file, int) or file == os.devnull


def _refuse(what: Any, *args: Any, **kwargs: Any) -> None:
    name = getattr(what, "__qualname__", what)
    raise PermissionError(f"nanhunt refuses {name} in a step that it runs again")


def _nothing(*args: Any, **kwargs: Any) -> int:
    return 0


def _file_in_memory() -> int:
    # conda's builds of Python may lack `os.memfd_create`, though the system has it.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"nanhunt", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _open(original: Replacement, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if set(mode).isdisjoint("wax+") or _is_harmless(file) or kwargs.get("opener"):
        return original(file, mode, *args, **kwargs)
    # Unlike /dev/null it can seek, as the writers of archives need.
    return original(_file_in_memory(), mode, *args, **kwargs)


def _open_descriptor(original: Replacement, path: Any, flags: int, *args: Any, **named: Any) -> Any:
    return _file_in_memory() if flags & _WRITES else original(path, flags, *args, **named)


def _open_hdf5(original: Replacement, file: Any, name: Any, mode: str = "r", **named: Any) -> None:
    in_memory = {} if mode == "r" else {"driver": "core", "backing_store": False}
    original(file, name, mode, **named | in_memory)


def _run_here(original: Any, pool: Any, work: Replacement, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a pool's task in this thread, since the pool's own may be outside the sandbox."""
    future: Future[Any] = Future()
    try:
        future.set_result(work(*args, **kwargs))
    except Exception as error:
        future.set_exception(error)
    return future


def _run_loop(original: Replacement, loop: Any) -> None:
    """An asyncio loop is woken through a socket, so without a timer it would wait for ever."""

    def wake() -> None:
        _loops[loop] = loop.call_later(_SECONDS_BETWEEN_WAKES, wake)

    wake()
    try:
        original(loop)
    finally:
        _loops.pop(loop).cancel()


def _call_in_loop(original: Replacement, loop: Any, /, *args: Any, **kwargs: Any) -> Any:
    if loop.is_running() and loop not in _loops:
        _refuse(original)
    return original(loop, *args, **kwargs)


class _NoProcess(contextlib.AbstractContextManager[Any]):
    """Stands in for `Popen`: a process that has succeeded, and printed nothing."""

    pid = returncode = 0
    poll = wait = kill = terminate = _nothing

    def __init__(self, original: Any, args: Any, *others: Any, **named: Any) -> None:
        is_text = any(map(named.get, ("text", "encoding", "errors", "universal_newlines")))
        self.args = args
        self.stdin = self.stdout = self.stderr = io.StringIO() if is_text else io.BytesIO()

    def __exit__(self, *error: object) -> None:
        return

    def communicate(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        return self.stdout.read(0), self.stderr.read(0)


# Each replacement gets the original function, and then the arguments. Modules that are not imported
# are skipped. Frameworks add their native writers.
REPLACEMENTS: dict[str, Replacement] = {
    **{f"os:{name}": _nothing for name in _CHANGES},
    **{f"shutil:{name}": _nothing for name in ("rmtree", "copyfile", "copytree", "copystat")},
    **{f"socket:socket.{name}": _nothing for name in ("connect", "connect_ex", "bind", "shutdown")},
    **{f"socket:socket.{name}": _nothing for name in ("sendall", "sendto", "recv_into")},
    "socket:socket.send": lambda original, own, data, *flags: len(data),
    "socket:socket.recv": lambda *args: b"",
    "socket:getaddrinfo": lambda original, host, port, *args, **kwargs: [
        (socket.AF_INET, socket.SOCK_STREAM, 0, "", (host, port))
    ],
    **{f"ssl:SSLSocket.{name}": _refuse for name in ("send", "write", "read")},
    **{f"multiprocessing.connection:Connection.{name}": _refuse for name in ("send", "recv")},
    "multiprocessing.process:BaseProcess.start": _refuse,
    "builtins:open": _open,
    "io:open": _open,
    # Python 3.10's pathlib took these functions when it was imported.
    "pathlib:_normal_accessor.open": _open,
    **{f"pathlib:_normal_accessor.{name}": _nothing for name in _CHANGES},
    "os:open": _open_descriptor,
    "os:write": lambda original, descriptor, data: len(data),
    "subprocess:Popen": _NoProcess,
    "concurrent.futures.thread:ThreadPoolExecutor.submit": _run_here,
    "asyncio.base_events:BaseEventLoop.run_forever": _run_loop,
    "asyncio.base_events:BaseEventLoop.call_soon_threadsafe": _call_in_loop,
    **dict.fromkeys(_LOGGERS, _nothing),
    "h5py:File.__init__": _open_hdf5,
    "safetensors.torch:serialize_file": _nothing,
    "safetensors.numpy:serialize_file": _nothing,
}
