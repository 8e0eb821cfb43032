"""Tables of lowering rules. A rule is a function that builds the body of one kind of op."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

Rule = Callable[..., Any]
_SomeRule = TypeVar("_SomeRule", bound=Rule)


class Rules(dict[str, Rule]):
    """The rules of one module, by the ops' names. `@rules("a", "b")` registers a function."""

    def __call__(self, *names: str) -> Callable[[_SomeRule], _SomeRule]:
        def register(rule: _SomeRule) -> _SomeRule:
            self.update(dict.fromkeys(names, rule))
            return rule

        return register


def collect_rules(*modules: ModuleType) -> dict[str, Rule]:
    """Joins the `rules` of the modules."""
    return {name: rule for module in modules for name, rule in module.rules.items()}
