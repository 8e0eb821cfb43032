"""The JAX recorder. `docs/jax.md` describes how it works."""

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
