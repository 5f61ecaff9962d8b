"""Objects that take the place of the user's for the length of one run."""

from collections.abc import Callable
from typing import Any


class Deputy:
    """Takes the place of an object that is written in C, and so has no attributes that could be shadowed."""

    def __init__(self, real: Any) -> None:
        self.real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def __enter__(self) -> Any:
        self.real.__enter__()
        return self

    def __exit__(self, *error: Any) -> Any:
        return self.real.__exit__(*error)


class Shadow(Deputy):
    """A function in the place of another, or of none."""

    def __init__(self, real: Any, function: Callable[..., Any]) -> None:
        super().__init__(real)
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def itself(value: Any) -> Any:
    return value.real if issubclass(type(value), Deputy) else value
