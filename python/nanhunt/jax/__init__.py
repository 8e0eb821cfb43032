"""The JAX recorder.

A folder imports only those before it: internals, core, lowering, capture, checks, and then watch or
launch. Inside capture the order is calls, analysis, scalars, and then its own files.
"""

from collections.abc import Callable
from typing import Any

from nanhunt.catch.options import WatchOptions
from nanhunt.jax.capture.recorder import JaxRecorder
from nanhunt.jax.launch.steps import JaxHook
from nanhunt.jax.watch.adapter import JaxAdapter
from nanhunt.launch.session import Session
from nanhunt.step.recorder import RecorderOptions

__all__ = ["install", "make_adapter", "make_recorder"]


def make_recorder(options: RecorderOptions) -> JaxRecorder:
    return JaxRecorder()


def make_adapter(function: Callable[..., Any], options: WatchOptions) -> JaxAdapter:
    return JaxAdapter(options)


def install(session: Session) -> JaxHook:
    return JaxHook(session)
