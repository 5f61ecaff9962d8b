"""RMS normalisation. Spelled out, it takes twenty kernels and keeps an fp32 copy of its input."""

import dis
import functools
import inspect
import operator
import re
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from stagecut.passes.fuse_kernels.swap import Apply, Swap

_CASTS = {"to", "float", "type", "type_as"}
_OPERATIONS = frozenset({*_CASTS, "add", "mul", "pow", "square", "mean", "rsqrt"})
#: With no other names, code can tell tensors apart only by dtype, and leaves their gradients alone.
_NAMES = {*_OPERATIONS, "torch", "dtype", "float32", "float16", "bfloat16"}
_DOES_MORE = re.compile("STORE_(?!FAST)|DELETE|COMPARE|IMPORT|MAKE_FUNCTION|RAISE")
_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 3e-2}
_WIDTH = 16


class _Form(NamedTuple):
    """All that a module's result follows from, but for its weight's values."""

    kind: type[nn.Module]
    weight: str | None
    #: The methods and settings that its code names, and what they are.
    names: tuple[str, ...]
    values: tuple[Any, ...]


class _Norm(NamedTuple):
    eps: float
    #: The scale is one more than the weight.
    adds_one: bool

    def __call__(self, x: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None or not self.adds_one:
            return functional.rms_norm(x, x.shape[-1:], weight, self.eps)
        # bf16 would round a small weight away, and the kernel takes one dtype.
        return functional.rms_norm(x.float(), x.shape[-1:], 1 + weight.float(), self.eps).to(x.dtype)


def _fit(module: nn.Module) -> Apply | None:
    form = _form_of(module)
    norm = form and _norm_of(form)  # type: ignore[arg-type]
    return functools.partial(_fuse, form, norm) if form and norm else None


# A CPU has no such kernel.
RMS_NORM = Swap("fused RMS norm", "rsqrt", _OPERATIONS, _fit, devices=("cuda",))


def _look_up(module: nn.Module, name: str) -> Any:
    return vars(module).get(name, getattr(type(module), name, None))


def _form_of(module: nn.Module) -> _Form | None:
    weights = dict(module.named_parameters())
    if len(weights) > 1 or [*module.children(), *module.buffers()] or "forward" in vars(module):
        return None
    names, values = ["forward"], []
    for name in names:
        values.append(value := _look_up(module, name))
        if inspect.isfunction(value) and name not in vars(module):
            if not _only_computes(value.__code__):
                return None
            new = (each for each in value.__code__.co_names if each not in (*weights, *names))
            names += [each for each in new if each not in _NAMES or _is_its_own(module, each)]
        elif name not in vars(module) or type(value) not in (bool, int, float):
            return None
    return _Form(type(module), next(iter(weights), None), tuple(names), tuple(values))


def _is_its_own(module: nn.Module, name: str) -> bool:
    return _look_up(module, name) is not getattr(nn.Module, name, None)


@functools.lru_cache(maxsize=64)
def _only_computes(code: CodeType) -> bool:
    """Whether it reads nothing from outside but torch, keeps nothing, and compares no values."""
    steps = list(dis.get_instructions(code))
    outside = {each.argval for each in steps if each.opname == "LOAD_GLOBAL"} - {"torch"}
    return not (outside or code.co_freevars or any(_DOES_MORE.match(each.opname) for each in steps))


@functools.lru_cache(maxsize=64)
def _norm_of(form: _Form) -> _Norm | None:
    """The one that gives the module's results, on rows from far below any epsilon to far above it."""
    constants = [
        each for value in form.values if inspect.isfunction(value) for each in value.__code__.co_consts
    ]
    numbers = [each for each in (*form.values, *constants) if type(each) is float]
    norms = (_Norm(eps, adds_one) for eps in numbers for adds_one in (False, True))
    return next((each for each in norms if all(_agrees(form, each, dtype) for dtype in _TOLERANCES)), None)


@torch.no_grad()
def _agrees(form: _Form, norm: _Norm, dtype: torch.dtype) -> bool:
    waves = torch.arange(25 * _WIDTH, dtype=torch.float32, device="cpu").view(-1, _WIDTH).sin()
    sizes = torch.logspace(-9, 6, 24, dtype=torch.float32, device="cpu").unsqueeze(1)
    rows, weight = (waves[1:] * sizes).to(dtype), (waves[0] + 2).to(dtype) if form.weight else None
    # The module itself may have no values yet, and its hooks must not see these.
    twin = object.__new__(form.kind)
    nn.Module.__init__(twin)
    vars(twin).update(each for each in zip(form.names, form.values, strict=True) if not callable(each[1]))
    if form.weight:
        vars(twin)[form.weight] = weight
    for x in (rows, rows.view(4, 6, -1), rows.view(2, 3, 4, -1)):
        try:
            actual = twin.forward(given := x.clone())
        except Exception:  # It may expect other shapes or dtypes.
            return False
        if not (isinstance(actual, Tensor) and (actual.shape, actual.dtype) == (x.shape, dtype)):
            return False
        if not (given.equal(x) and actual.allclose(norm(x, weight), rtol=_TOLERANCES[dtype], atol=0)):
            return False
    return True


def _fuse(form: _Form, norm: _Norm, module: nn.Module, forward: Callable[..., Any], environment: Any) -> Any:
    return functools.partial(_run, form, norm, module, forward)


def _run(
    form: _Form, norm: _Norm, module: nn.Module, spelled_out: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    # A compiler fuses it by itself.
    if torch.compiler.is_compiling() or len(args) != 1 or kwargs or not _is_unchanged(module, form):
        return spelled_out(*args, **kwargs)
    x, weight = args[0], getattr(module, form.weight) if form.weight else None
    # The kernel's result is contiguous, and under autocast may have another dtype.
    is_plain = type(x) is Tensor and x.dtype in _TOLERANCES and x.layout is torch.strided and not x.is_nested
    if not (is_plain and x.ndim > 1 and x.is_contiguous()) or torch.is_autocast_enabled(x.device.type):
        return spelled_out(x)
    if form.weight and not (
        isinstance(weight, Tensor) and (weight.shape, weight.dtype) == (x.shape[-1:], x.dtype)
    ):
        return spelled_out(x)
    # The kernel keeps its input, which the model may go on to overwrite: spelled out, it kept a copy.
    return norm(x.clone() if torch.is_grad_enabled() else x, weight)


def _is_unchanged(module: nn.Module, form: _Form) -> bool:
    """The instance's own `forward` is this override."""
    now = (form.kind.forward, *(_look_up(module, name) for name in form.names[1:]))
    return type(module) is form.kind and all(map(operator.is_, now, form.values))
