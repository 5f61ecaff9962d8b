"""Takes the tensors out of nested Python values and puts others in their places.

torch's pytree stops at classes that nobody registered, and models pass tensors around in
dataclasses and plain objects too.
"""

import contextvars
import enum
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn.attention.flex_attention import BlockMask

_ATOMS = (
    int, float, str, bytes, type(None), torch.dtype, torch.device, torch.Size, type, enum.Enum, nn.Module,
    types.FunctionType, types.MethodType, types.ModuleType,
)  # fmt: skip
_MAX_DEPTH = 12
_STAND_INS = "stagecut.compiler.python_state.output"


class _Link(enum.Enum):
    ITSELF = enum.auto()


#: In place of the attributes of a dict that is its own `__dict__`.
ITSELF = _Link.ITSELF


@dataclass(frozen=True)
class Slot:
    """The place of a tensor."""

    index: int


#: The value of each `Given` for the microbatch that is running.
GIVEN: contextvars.ContextVar[Mapping[Any, Any]] = contextvars.ContextVar(
    "given", default=types.MappingProxyType({})
)


#: The key in `GIVEN` of those values that are older than the microbatch's forward call, by id.
LASTING = "lasting objects"


@dataclass(frozen=True, eq=False, slots=True)
class Given:
    """The place of a Python value that each microbatch brings anew, such as an annealed temperature."""

    example: Any

    @property
    def value(self) -> Any:
        return GIVEN.get().get(self, self.example)

    def __repr__(self) -> str:
        return f"<given {type(self.example).__name__}>"


@dataclass(frozen=True)
class Branch:
    """A container or object, with the layouts of its items and of its attributes."""

    kind: type
    keys: tuple[Any, ...] | None
    items: tuple[Any, ...]
    attributes: tuple[tuple[str, Any], ...] = ()
    default_factory: Any = None
    #: For a function, whose items are its cells: a copy with nothing in them.
    template: Any = None

    @property
    def is_builtin(self) -> bool:
        return self.kind in (tuple, list, dict, slice)


def flatten(value: Any, closures: bool = False) -> tuple[list[torch.Tensor], Any]:
    """The tensors in `value`, one entry for each place, and the layout around them.

    With `closures`, and in a `BlockMask`, those that functions close over count too. That is right only for
    functions that change nothing, as each copy gets new cells.
    """
    tensors: list[torch.Tensor] = []
    return tensors, _describe(value, tensors, (), closures)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """`flatten`'s tensors. It runs around every block, so builtin containers skip the layout."""
    tensors: list[torch.Tensor] = []
    _collect((value,), tensors, ())
    return tensors


def _collect(values: Iterable[Any], tensors: list[torch.Tensor], parents: tuple[int, ...]) -> None:
    for value in values:
        kind = type(value)
        if kind is torch.Tensor:
            tensors.append(value)
        elif kind in (tuple, list, dict) and id(value) not in parents and len(parents) <= _MAX_DEPTH:
            _collect(value.values() if kind is dict else value, tensors, (*parents, id(value)))
        elif value is not None:
            _describe(value, tensors, parents, False)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    tensors, layout = flatten(value)
    return unflatten(layout, [function(tensor) for tensor in tensors])


def _describe(value: Any, tensors: list[torch.Tensor], parents: tuple[int, ...], closures: bool) -> Any:
    # Our stand-ins for built-in functions lead to all that lowering knows.
    is_closure = closures and isinstance(value, types.FunctionType) and value.__module__ != _STAND_INS
    if isinstance(value, _ATOMS) and not is_closure:
        return value
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return Slot(len(tensors) - 1)
    # `assemble` could not give a copy of these their items.
    if isinstance(value, deque | set) or id(value) in parents or len(parents) > _MAX_DEPTH * (1 + closures):
        return value
    parents, found = (*parents, id(value)), len(tensors)
    if is_closure:
        held = tuple(_describe(each, tensors, parents, True) for each in parts_of(value)[1])
        if len(tensors) == found:
            return value
        return Branch(
            types.FunctionType, (value.__code__,), held, template=_with_cells(value, [None] * len(held))
        )
    closures |= isinstance(value, BlockMask)
    keys, children, named = parts_of(value)
    items = tuple(_describe(child, tensors, parents, closures) for child in children)
    attributes = tuple((name, _describe(item, tensors, parents, closures)) for name, item in named)
    is_container = isinstance(value, dict | list | tuple | slice)
    if len(tensors) == found and not is_container and not _wraps_a_dict(value):
        return value
    factory = value.default_factory if isinstance(value, defaultdict) else None
    return Branch(type(value), keys, items, attributes, factory)


def parts_of(value: Any) -> tuple[tuple[Any, ...] | None, tuple[Any, ...], list[tuple[str, Any]]]:
    """Its keys, items and attributes."""
    if type(value) is tuple:
        return None, value, []
    if isinstance(value, dict):
        # As `assemble` writes them, whatever a subclass overrides.
        base: Any = OrderedDict if isinstance(value, OrderedDict) else dict
        return tuple(base.keys(value)), tuple(base.values(value)), _attributes(value)
    if isinstance(value, slice):
        return None, (value.start, value.stop, value.step), []
    if isinstance(value, types.FunctionType):
        cells = (
            None if repr(cell).endswith("empty>") else cell.cell_contents for cell in value.__closure__ or ()
        )
        return (value.__code__,), tuple(cells), []
    base = list if isinstance(value, list) else tuple
    return None, tuple(base.__iter__(value)) if isinstance(value, base) else (), _attributes(value)


def _wraps_a_dict(value: Any) -> bool:
    """As a `UserDict` does. A callee may fill it, so each run needs a new one even if it holds no tensor."""
    return isinstance(getattr(value, "__dict__", {}).get("data"), dict)


def _attributes(value: Any) -> list[tuple[str, Any]]:
    table = getattr(value, "__dict__", {})
    found = [("__dict__", ITSELF)] if table is value else list(table.items())
    if isinstance(value, BlockMask):
        found.sort()  # torch.compile may have set them in another order.
    slots = slot_names(type(value)) if hasattr(type(value), "__slots__") else ()
    return found + [(name, getattr(value, name)) for name in slots if hasattr(value, name)]


def slot_names(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, each in vars(base).items()
        if isinstance(each, types.MemberDescriptorType) and getattr(kind, name) is each
    ]


def unflatten(layout: Any, tensors: Sequence[Any]) -> Any:
    if isinstance(layout, Slot):
        return tensors[layout.index]
    if not isinstance(layout, Branch):
        return layout.value if type(layout) is Given else layout
    built = assemble(layout, [unflatten(item, tensors) for item in layout.items])
    for name, item in layout.attributes:
        set_attribute(built, name, unflatten(item, tensors))
    return built


def set_attribute(built: Any, name: str, value: Any) -> None:
    """One that `parts_of` has listed."""
    object.__setattr__(built, name, built if value is ITSELF else value)


def renumbered(layout: Any, places: list[int]) -> Any:
    """A part of a layout, with its tensors counted from 0. Their former numbers are added to `places`."""
    if isinstance(layout, Slot):
        places.append(layout.index)
        return Slot(len(places) - 1)
    if not isinstance(layout, Branch):
        return layout
    items = tuple(renumbered(item, places) for item in layout.items)
    attributes = tuple((name, renumbered(item, places)) for name, item in layout.attributes)
    return replace(layout, items=items, attributes=attributes)


def assemble(branch: Branch, items: list[Any]) -> Any:
    """A new container of the branch's class. Its constructor is skipped, since it may take anything."""
    kind: Any = branch.kind
    if kind is slice:
        return slice(*items)
    if kind is types.FunctionType:
        return _with_cells(branch.template, items)
    if issubclass(kind, tuple):
        return kind(items) if hasattr(kind, "n_fields") else tuple.__new__(kind, items)
    built = kind.__new__(kind)
    if isinstance(built, list):
        list.extend(built, items)
    elif isinstance(built, dict):
        base: Any = OrderedDict if isinstance(built, OrderedDict) else dict
        for key, item in zip(branch.keys or (), items, strict=True):
            base.__setitem__(built, key, item)
        if isinstance(built, defaultdict):
            built.default_factory = branch.default_factory
    return built


def _with_cells(function: Any, values: list[Any]) -> types.FunctionType:
    cells = tuple(map(types.CellType, values))
    copy = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def layout_key(layout: Any) -> Hashable:
    """Equal for two layouts only if a function cannot tell them apart."""
    if isinstance(layout, Branch):
        attributes = tuple((name, layout_key(item)) for name, item in layout.attributes)
        return layout.kind, layout.keys, tuple(map(layout_key, layout.items)), attributes
    if isinstance(layout, (Slot, *_ATOMS)):
        return type(layout), layout
    return _Same(layout)


class _Same:
    """Compares by identity, and keeps its object alive so that the id is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value
