"""Functions that close over tensors, in a form whose tensors can be taken out and replaced."""

import types
from dataclasses import dataclass
from typing import Any

from stagecut.compiler.lowering.side_values import holds_traced_objects

_MAX_DEPTH = 6


@dataclass(frozen=True)
class Closure:
    #: The function with empty cells, and what goes into them.
    template: types.FunctionType
    values: tuple[Any, ...]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _with_cells(self.template, tuple(map(types.CellType, self.values)))(*args, **kwargs)


def opened(value: Any, depth: int = 0) -> Any:
    """Right only for functions that change nothing, as each call gets new cells."""
    if depth > _MAX_DEPTH or not holds_traced_objects(value):
        return value
    if type(value) in (tuple, list):
        return type(value)(opened(item, depth + 1) for item in value)
    if not isinstance(value, types.FunctionType):
        return value
    cells = value.__closure__ or ()
    return Closure(
        _with_cells(value, tuple(types.CellType() for _ in cells)),
        tuple(None if "empty" in repr(cell) else opened(cell.cell_contents, depth + 1) for cell in cells),
    )


def _with_cells(function: types.FunctionType, cells: tuple[types.CellType, ...]) -> types.FunctionType:
    copy = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
