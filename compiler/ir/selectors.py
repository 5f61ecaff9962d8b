"""Picks modules by class, class name or path glob."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from stagecut.compiler.errors import StagecutError, near_matches
from stagecut.compiler.graph.nodes import join_path
from stagecut.compiler.private.modules import children_of

Selector = type | str


def as_selectors(option: str, value: Any) -> tuple[Selector, ...]:
    items = (
        tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | nn.Module) else (value,)
    )
    for item in items:
        if not isinstance(item, str | type):
            raise StagecutError(
                f"{option}= holds a {type(item).__name__}. Pass module classes, "
                "or paths such as 'model.layers.*'."
            )
    return items


def select(modules: Mapping[str, nn.Module], selector: Selector) -> list[str]:
    """The matching paths. A list that is never called itself stands for its members."""
    if isinstance(selector, type):
        name = selector.__name__
        paths = [path for path, module in modules.items() if isinstance(module, selector)]
    elif selector in modules:
        name, paths = selector, [selector]
    else:
        name = selector
        paths = [
            path
            for path, module in modules.items()
            if fnmatchcase(path, name) or type(module).__name__ == name
        ]
    if not paths:
        classes = [type(module).__name__ for module in modules.values()]
        choices = classes if isinstance(selector, type) else [*filter(None, modules), *classes]
        raise StagecutError(f"{name!r} matches no module of the model. {near_matches(name, choices)}")
    for path in paths:
        if type(modules[path]).forward is nn.Module.forward:
            paths += [
                child for each in children_of(modules[path]) if (child := join_path(path, each)) in modules
            ]
    return list(dict.fromkeys(paths))


def ancestors(paths: Iterable[str]) -> set[str]:
    """Every path that lies strictly above one of these."""
    found = set()
    for path in paths:
        while path:
            path = path.rpartition(".")[0]
            found.add(path)
    return found
