"""Integer tensors on the GPU whose values the host can work out, so that reading one waits for nothing.

A mirrored tensor is the real device tensor, and every operation on it runs on the device as it would have.
Beside it goes a note of how to compute the same value on the host, which is followed only for a read.
`torch.compile` leaves operations on it out of its graphs.
"""

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from stagecut.compiler.graph.host_reads import GIVE_NUMBERS, READS
from stagecut.compiler.private.dispatch import (
    OpOverload,
    OpOverloadPacket,
    is_torch_function_enabled,
    keep_from_compiler,
    no_subclass_torch_function,
    no_torch_dispatch,
    schema_of,
    uncompiled,
)
from stagecut.compiler.private.tensors import version_of


def _named(names: str) -> frozenset[Any]:
    spellings = [each for name in names.split() for each in (name, f"__{name}__", f"__r{name}__")]
    found = (getattr(owner, name, None) for owner in (torch, torch.Tensor) for name in spellings)
    return frozenset(filter(callable, found))


#: They give the same integers on any device. `argmax` and `sort` may break ties otherwise.
_EXACT = {torch.nn.functional.pad} | _named(
    "abs add all amax amin and any cat clamp clone contiguous count_nonzero cumsum diff eq expand flatten "
    "flip floor_divide floordiv ge getitem gt invert le logical_and logical_not logical_or lt masked_fill "
    "max min mod mul ne neg or remainder repeat reshape roll squeeze stack sub sum transpose "
    "unsqueeze where xor"
)
_CASTS = frozenset({torch.Tensor.to, torch.Tensor.bool, torch.Tensor.int, torch.Tensor.long})
FACTORIES = frozenset({torch.arange, torch.zeros, torch.ones, torch.full, torch.tensor})
#: Through these, memory can be written without a new version.
_EXPOSING = {"data", "data_ptr", "untyped_storage", "storage", "__dlpack__", "__cuda_array_interface__"}
_CONSTANTS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)
_HOST = torch.device("cpu")
_MAX_DEPTH = 64


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


class _HostValue:
    """`function` of host values and constants, computed when it is first needed."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any, depth: int = 0) -> None:
        self._call, self.depth = (function, args, kwargs), depth
        self._result: Any = None
        self._uploaded: Any = None

    def get(self) -> Any:
        if self._result is None:
            function, args, kwargs = self._call
            args, kwargs = _replaced((args, kwargs), _HostValue, _HostValue.get)
            # A recomputation finds it done, and selective checkpointing expects the same kernels twice.
            with no_torch_dispatch():
                self._result = function(*args, **kwargs)
        return self._result

    def upload(self, device: torch.device) -> torch.Tensor:
        if self._uploaded is None:
            with no_torch_dispatch():
                self._uploaded = self.get().pin_memory().to(device, non_blocking=True)
        # The caller may write to it.
        return self._uploaded.clone()  # type: ignore[no-any-return]


@dataclass(eq=False)
class _Family:
    """What follows from one tensor of the batch. Each layer asks the same, and only the first computes."""

    device: torch.device
    values: dict[Hashable, _HostValue] = field(default_factory=dict)
    exposed: bool = False

    def __post_init__(self) -> None:
        # A compiled graph would read the device, and refuses a subclass as its input.
        keep_from_compiler(Mirrored)


class Mirrored(torch.Tensor):
    _host: _HostValue
    _family: _Family
    _known_version: int

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run(func, types, args, kwargs or {})

    @property
    @uncompiled
    def device(self) -> Any:  # type: ignore[override]
        # Inside a custom operator, torch takes only a real device.
        return _Device(self._family) if is_torch_function_enabled() else self._family.device

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


class _Device:
    """A mirrored tensor's device. It is how `torch.arange(n, device=tensor.device)` gets mirrored too."""

    def __init__(self, family: _Family) -> None:
        self._family = family

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run(func, types, args, kwargs or {})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._family.device, name)

    def __eq__(self, other: object) -> bool:
        return other == self._family.device

    def __hash__(self) -> int:
        return hash(self._family.device)

    def __str__(self) -> str:
        return str(self._family.device)

    def __repr__(self) -> str:
        return repr(self._family.device)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._family.device.__reduce_ex__(protocol)

    def __enter__(self) -> torch.device:
        return self._family.device.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._family.device.__exit__(*error)


def mirror(tensor: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """`tensor`, which is a contiguous copy of `original` on the device."""
    return _attach(tensor, _HostValue(lambda: original.cpu().contiguous(), (), {}), _Family(tensor.device))


def mirroring(factory: Any) -> Callable[..., Any]:
    """One of `FACTORIES`, with a result that is mirrored."""
    return lambda *args, device, **kwargs: factory(*args, device=_Device(_Family(device)), **kwargs)


def _attach(tensor: torch.Tensor, host: _HostValue, family: _Family) -> torch.Tensor:
    # A tensor of inference mode has no version, so a write to it would go unseen.
    if tensor.is_cpu or tensor.is_inference() or not is_integer(tensor.dtype):
        return tensor
    mirrored = tensor.as_subclass(Mirrored)
    mirrored._host, mirrored._family, mirrored._known_version = host, family, version_of(tensor)
    return mirrored


class _Unknown(Exception):
    """The host does not know one of the arguments."""


class _Arguments:
    """A call's arguments as the host has them."""

    def __init__(self, args: Any, kwargs: dict[str, Any]) -> None:
        self.families: list[_Family] = []
        self._key: list[Any] = list(kwargs)
        self._depth = 0
        self.args = self._on_host(args)
        self.kwargs = {name: self._on_host(value) for name, value in kwargs.items()}
        if "device" in kwargs:
            self.kwargs["device"] = _HOST
        if "out" in kwargs or self._depth > _MAX_DEPTH:
            raise _Unknown

    def _on_host(self, value: Any) -> Any:
        kind = type(value)
        if kind is Mirrored and _is_current(value):
            self.families.append(value._family)
            self._key.append(value._host)
            self._depth = max(self._depth, value._host.depth + 1)
            return value._host
        if kind in (tuple, list, torch.Size):
            self._key.append((kind, len(value)))
            return (list if kind is list else tuple)(map(self._on_host, value))
        if kind is slice:
            self._key.append(slice)
            return slice(*self._on_host((value.start, value.stop, value.step)))
        if kind is _Device:
            self.families.append(value._family)
            self._key.append(_HOST)
            return _HOST
        if kind not in _CONSTANTS:
            raise _Unknown
        self._key.append((kind, value))
        return value

    def given_to(self, function: Callable[..., Any]) -> _HostValue:
        values, key = self.families[0].values, (function, *self._key)
        if key not in values:
            values[key] = _HostValue(function, self.args, self.kwargs, self._depth)
        return values[key]


def _is_current(tensor: Mirrored) -> bool:
    return version_of(tensor) == tensor._known_version and not tensor._family.exposed


def _run(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    on_device = (args, kwargs)
    if _Device in types:
        on_device = _replaced(on_device, _Device, lambda each: each._family.device)
    if any(kind not in (Mirrored, _Device, torch.Tensor) for kind in types):
        # Another subclass, such as a quantized weight, must still get its turn.
        with no_subclass_torch_function():
            on_device = _replaced(on_device, Mirrored, torch.Tensor.detach)
        return func(*on_device[0], **on_device[1])
    with no_subclass_torch_function():
        if isinstance(func, OpOverload | OpOverloadPacket):
            on_device = _with_numbers(func, *on_device)
        elif func in READS or (func is torch.tensor and type(kwargs.get("device")) is _Device):
            with contextlib.suppress(_Unknown):
                return _read(func, _Arguments(args, kwargs))
        elif _name(func) in _EXPOSING:
            _replaced(args, Mirrored, lambda each: setattr(each._family, "exposed", True))
        result = func(*on_device[0], **on_device[1])
        if type(result) is torch.Tensor:
            with contextlib.suppress(_Unknown):
                return _follow(func, args, kwargs, result)
        return result


def _name(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return (
        func.__self__.__name__
        if name in ("__get__", "__set__") and hasattr(func.__self__, "__name__")
        else name
    )


def _read(func: Any, arguments: _Arguments) -> Any:
    """A call that would wait for the device: for a value, for its result's size, or for a copy."""
    host, family = arguments.given_to(func), arguments.families[0]
    if func is torch.Tensor.tolist:
        return arguments.args[0].get().tolist()
    if func in GIVE_NUMBERS:
        return host.get()
    if func is torch.Tensor.cpu:
        return host.get().clone()
    if not isinstance(host.get(), torch.Tensor):
        rows = _HostValue(torch.nonzero, arguments.args, {})
        return _attach(rows.upload(family.device), rows, family).unbind(1)
    if host.get().requires_grad:
        raise _Unknown
    return _attach(host.upload(family.device), host, family)


def _follow(func: Any, args: Any, kwargs: dict[str, Any], result: torch.Tensor) -> torch.Tensor:
    if func in _CASTS:
        func, args, kwargs = torch.Tensor.to, (args[0], result.dtype), {}
    elif func is torch.Tensor.view and result.dtype == args[0].dtype:
        # The host's strides may differ.
        func, args, kwargs = torch.Tensor.reshape, (args[0], result.shape), {}
    elif func not in _EXACT and func not in FACTORIES:
        return result
    arguments = _Arguments(args, kwargs)
    if result.device != arguments.families[0].device:
        return result
    return _attach(result, arguments.given_to(func), arguments.families[0])


def _with_numbers(operator: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A custom operator reads a tensor that is given for an integer, such as the longest length."""
    if isinstance(operator, OpOverloadPacket):
        if operator.overloads() != ["default"]:
            return args, kwargs
        operator = operator.default
    parameters = schema_of(operator).arguments
    types = {each.name: each.type for each in parameters}

    def passed(name: str, value: Any) -> Any:
        is_number = type(value) is Mirrored and str(types.get(name)) in ("int", "Optional[int]")
        return int(value._host.get()) if is_number and _is_current(value) else value

    names = [*types, *[""] * len(args)]
    return tuple(map(passed, names, args)), {name: passed(name, value) for name, value in kwargs.items()}


def _replaced(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    found = type(value)
    if found is kind:
        return replace(value)
    if found in (tuple, list):
        return found([_replaced(item, kind, replace) for item in value])
    if found is dict:
        return {name: _replaced(item, kind, replace) for name, item in value.items()}
    if found is slice:
        return slice(*_replaced((value.start, value.stop, value.step), kind, replace))
    return value
