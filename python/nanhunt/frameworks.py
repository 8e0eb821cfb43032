"""The table of frameworks, and which of them a program uses.

Each has a sub-package of nanhunt that offers three functions:

    make_recorder(options: RecorderOptions) -> Recorder       for `nanhunt.record`
    make_adapter(function, options: WatchOptions) -> Adapter  for `nanhunt.watch`
    install(session: Session) -> Hook                         for `nanhunt record`
"""

import importlib
import sys
from dataclasses import dataclass
from types import ModuleType


@dataclass(frozen=True)
class Framework:
    name: str
    title: str
    module: str
    # Packages whose objects show that this framework is in use.
    family: tuple[str, ...]

    @property
    def package(self) -> str:
        return f"nanhunt.{self.module}"

    def load(self) -> ModuleType:
        return importlib.import_module(self.package)


FRAMEWORKS = (
    Framework("pytorch", "PyTorch", "torch", ("torch",)),
    Framework("tensorflow", "TensorFlow", "tensorflow", ("tensorflow", "tf_keras")),
    Framework("jax", "JAX", "jax", ("jax", "jaxlib", "flax", "optax", "equinox")),
)
_KNOWN = ", ".join(framework.name for framework in FRAMEWORKS)
_BY_PACKAGE = {package: framework for framework in FRAMEWORKS for package in framework.family}


def framework_of(module_name: str) -> Framework | None:
    """The framework that a module belongs to. Keras belongs to its backend."""
    package = module_name.partition(".")[0]
    if package == "keras":
        package = sys.modules["keras"].backend.backend()
    return _BY_PACKAGE.get(package)


def imported_frameworks() -> list[Framework]:
    imported = [framework for framework in FRAMEWORKS if sys.modules.get(framework.module)]
    if not imported:
        raise RuntimeError(f"import a framework before recording; nanhunt supports: {_KNOWN}")
    return imported


def choose_framework(name: str | None = None) -> Framework:
    """The framework called `name`, or else the only one that the program has imported."""
    if name is not None:
        for framework in FRAMEWORKS:
            if name in (framework.name, framework.module):
                return framework
        raise ValueError(f"nanhunt has no recorder for {name!r}; it has one for: {_KNOWN}")
    imported = imported_frameworks()
    if len(imported) > 1:
        names = ", ".join(framework.name for framework in imported)
        raise RuntimeError(f"several frameworks are imported ({names}); choose with framework=")
    return imported[0]
