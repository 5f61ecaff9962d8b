"""Adds the gradients of linear and embedding weights straight into `.grad`, at once or later.

Autograd makes a weight-sized tensor for every microbatch and then adds it. Writing the product in place
saves that, and putting the product off is the split backward of zero-bubble schedules.
"""

import inspect
import math
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.execution.collectives import while_summing
from stagecut.compiler.graph.nodes import info
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.private.modules import parameters_of
from stagecut.compiler.private.tensors import gradient_hooks, post_accumulate_hooks, version_of, will_execute
from stagecut.runtime.backward.interception import Intercept, is_plain_autograd, offer
from stagecut.runtime.backward.products import MatrixProduct, Product, RowSums

_PLAIN_TYPES = (Tensor, nn.Parameter)
#: The globals of torch's own `forward`, which the user may have replaced.
_OF_LINEAR = vars(nn.modules.linear)
#: Taking a layer over costs 0.1 ms of Python, which is free only while the host is ahead of the GPU. With
#: this many multiplications in each, the layer's three products keep an H100 busy for three times that.
_HIDES_THE_HOST = 1 << 35


#: Says whether a weight's product, of those operands, may be put off.
CanDefer = Callable[[Tensor, Sequence[Tensor]], bool]


class PendingProducts:
    """The weight gradients that one backward put off. They keep their operands alive until `run`."""

    def __init__(self, can_defer: CanDefer | None) -> None:
        self._can_defer = can_defer
        self._queues: dict[Tensor, deque[tuple[Product, list[int]]]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def add(self, weight: Tensor, product: Product) -> None:
        if self._can_defer is None or self._can_defer(weight, product.operands):
            self._queues.setdefault(weight, deque()).append((product, _versions(product)))
        else:
            product.add_to(weight)

    @torch.no_grad()
    def run(self, weights: Iterable[Tensor] | None = None) -> None:
        """Computes the gradients of those weights, or all that are left."""
        for weight in list(self._queues) if weights is None else weights:
            queue = self._queues.pop(weight, None)
            while queue:
                product, versions = queue.popleft()
                if _versions(product) != versions:
                    raise StagecutError(
                        f"A tensor needed for the gradient of a {tuple(weight.shape)} weight was changed in "
                        "place during or after the backward. Use a schedule that does not split the "
                        "backward, such as '1f1b'."
                    )
                # A hook that has been set since the backward is not for this gradient.
                if weight.grad is None or _is_plain(weight.grad):
                    product.add_to(weight)
                else:
                    weight.backward(product.whole(weight))


class WeightGradients:
    """Takes over the weight gradients of linear and embedding layers while `enabled`.

    `transposed_linears` are classes that compute `x @ weight + bias`. A call that would not give exactly
    what autograd gives is left to autograd.
    """

    def __init__(self, transposed_linears: tuple[type, ...] = ()) -> None:
        self._enabled, self._puts_off = False, True
        self._pending: PendingProducts | None = None
        self._handed_out: list[PendingProducts] = []
        self._transposed_forwards = [getattr(each, "forward") for each in transposed_linears]  # noqa: B009
        self._layers: dict[Any, Callable[..., Tensor | None]] = {
            functional.linear: partial(self._linear, False),
            functional.embedding: self._lookup,
        }
        products = (torch.mm, torch.matmul, operator.matmul)
        self._operations = self._layers | dict.fromkeys(products, self._product) | {torch.addmm: self._addmm}

    def forward_of(self, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        """For a layer that runs its own forward."""
        function = None if "forward" in module.__dict__ else type(module).forward
        is_torchs = function is nn.Linear.forward and getattr(function, "__globals__", None) is _OF_LINEAR
        if is_torchs or function in self._transposed_forwards:
            return partial(self._run_linear, module, function, not is_torchs, forward)
        return partial(self._run_intercepted, forward)

    def operation(self, function: Any) -> Any:
        """For an operation on the weight of a layer that runs as its graph."""
        handler = self._operations.get(function)
        return function if handler is None else partial(offer, handler, function)

    @contextmanager
    def enabled(self, is_on: bool = True, puts_off: bool = True) -> Iterator[None]:
        """Goes around a whole step, since a checkpointed block must take the same path when it runs again.

        Unless the step `puts_off` products, it leaves the small ones of a GPU to autograd.
        """
        previous, self._enabled, self._puts_off = self._enabled, is_on, puts_off
        try:
            yield
            if not previous and any(self._handed_out):
                raise StagecutError(
                    f"The step ended with {sum(map(len, self._handed_out))} weight gradients put off and "
                    "never computed. Give every input-gradient action its weight-gradient action."
                )
        finally:
            self._enabled = previous
            if not previous:
                self._handed_out.clear()

    @contextmanager
    def deferred(self, can_defer: CanDefer | None = None) -> Iterator[PendingProducts]:
        """Goes around one backward, whose weight products then wait for the result's `run`."""
        previous, self._pending = self._pending, PendingProducts(can_defer)
        self._handed_out.append(self._pending)
        try:
            yield self._pending
        finally:
            self._pending = previous

    def _active(self) -> bool:
        return is_plain_autograd() and self._enabled

    def _run_linear(
        self,
        module: nn.Module,
        function: Any,
        transposed: bool,
        inner: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        held = parameters_of(module)
        if not self._puts_off and args and _is_small(args[0], held.get("weight")):
            return inner(*args, **kwargs)
        is_patched = type(module).forward is not function or not inspect.isbuiltin(functional.linear)
        # Reading `module.weight` would run a parametrization, which may have side effects.
        has_own = "weight" in held and "bias" in held
        if has_own and self._active() and len(args) == 1 and not (kwargs or is_patched):
            output = self._linear(transposed, args[0], module.weight, module.bias)
            if output is not None:
                return output
        return inner(*args, **kwargs)

    def _run_intercepted(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._active():
            return inner(*args, **kwargs)
        with Intercept(self._layers):
            return inner(*args, **kwargs)

    def _product(self, *args: Any, **options: Any) -> Tensor | None:
        return None if options or len(args) != 2 else self._linear(True, *args)

    def _addmm(self, *args: Any, **options: Any) -> Tensor | None:
        return None if options or len(args) != 3 else self._linear(True, args[1], args[2], args[0])

    def _linear(self, transposed: bool, input: Any, weight: Any, bias: Any = None) -> Tensor | None:
        if not (self._active() and _is_plain_weight(weight) and _is_plain(input)):
            return None
        width_in, width_out = weight.shape if transposed else weight.shape[::-1]
        if input.shape[-1:] != (width_in,) or input.dtype != weight.dtype:
            return None
        if bias is not None and not (
            _is_plain(bias) and (bias.shape, bias.dtype) == ((width_out,), input.dtype)
        ):
            return None
        device = weight.device.type
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != weight.dtype:
            return None
        input = input.contiguous()
        output: Tensor = _Linear.apply(weight, input, bias, transposed, self)
        # Filled only after `apply` has saved its tensors, as torch's own operations do: that lets
        # a checkpointed block stop before its last product when it runs again.
        with torch.no_grad():
            factors = input.view(-1, width_in), weight if transposed else weight.t()
            rows = output.detach().view(-1, width_out)
            if bias is None:
                torch.mm(*factors, out=rows)
            else:
                torch.addmm(bias, *factors, out=rows)
        return output

    def _lookup(
        self,
        input: Any,
        weight: Any,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Tensor | None:
        if max_norm is not None or scale_grad_by_freq or sparse:
            return None
        if not (self._active() and _is_plain_weight(weight) and _is_plain(input)):
            return None
        padding = -1 if padding_idx is None else range(len(weight))[padding_idx]
        return _DeferredEmbedding.apply(weight, input, padding, self)

    def _settle(self, node: Any, product: Product) -> Tensor | None:
        """Adds or queues a gradient, or else returns it for autograd to deliver."""
        weight = node.weight
        try:
            if not will_execute(node.next_functions[0][0]):
                return None
        except RuntimeError:  # torch.autograd.grad wants this gradient returned, and `.grad` left alone.
            return product.whole(weight)
        if torch.is_grad_enabled() or not _takes_direct_writes(weight):
            return product.whole(weight)
        if self._pending is not None:
            self._pending.add(weight, product)
        elif not any(while_summing(each, partial(product.add_to, weight)) for each, _ in node.next_functions):
            product.add_to(weight)
        return None


def deferred_weights(ir: IR) -> frozenset[str]:
    """The weights whose gradients a split backward puts off. A wrapped call may be compiled as a whole."""
    layers = ir.overrides.split_weights(ir.setting.skeleton)
    calls = [details.call for details in map(info, ir.graph.nodes) if details.call and not details.overrides]
    return frozenset(name for call in calls for name in call.parameters if name in layers)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, input: Tensor, bias: Tensor | None, transposed: bool, owner: WeightGradients
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(weight, input)
        # Under checkpointing the saved weight comes back as another object, with a `.grad` of its own.
        ctx.weight, ctx.transposed, ctx.owner = weight, transposed, owner
        return input.new_empty((*input.shape[:-1], weight.shape[1 if transposed else 0]))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        weight, input = ctx.saved_tensors
        grad = grad.contiguous()
        rows = grad.view(-1, grad.shape[-1])
        grad_input = grad_bias = None
        if ctx.needs_input_grad[1]:
            grad_input = rows.mm(weight.t() if ctx.transposed else weight).view(input.shape)
        if ctx.needs_input_grad[2]:
            grad_bias = rows.sum(0)
        if not torch.is_grad_enabled():
            input = input.detach()
        product = MatrixProduct(input, grad) if ctx.transposed else MatrixProduct(grad, input)
        return ctx.owner._settle(ctx, product), grad_input, grad_bias, None, None


class _DeferredEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, indices: Tensor, padding: int, owner: WeightGradients) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(indices)
        ctx.weight, ctx.padding, ctx.owner = weight, padding, owner
        # The look-up returns a view, and autograd refuses in-place edits of a custom function's views.
        return functional.embedding(indices, weight).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 4
        return ctx.owner._settle(ctx, RowSums(ctx.saved_tensors[0], grad, ctx.padding)), None, None, None


def _is_plain(value: Any) -> bool:
    return type(value) in _PLAIN_TYPES and value.layout is torch.strided and not value.is_nested


def _is_small(input: Any, weight: Tensor | None) -> bool:
    if torch.compiler.is_compiling() or weight is None or type(input) is not Tensor or input.is_nested:
        return False
    return input.is_cuda and math.prod(input.shape[:-1]) * weight.numel() < _HIDES_THE_HOST


def _is_plain_weight(weight: Any) -> bool:
    trained = _is_plain(weight) and weight.requires_grad and weight.is_leaf and not weight.is_meta
    return trained and weight.dim() == 2 and weight.numel() > 0 and weight.is_floating_point()


def _takes_direct_writes(weight: Tensor) -> bool:
    if gradient_hooks(weight) or post_accumulate_hooks(weight) or not weight.requires_grad:
        return False
    is_widened = weight.dtype.itemsize == 2 and weight.grad_dtype == torch.float32
    return (is_widened or weight.grad_dtype == weight.dtype) and (
        weight.grad is None or _is_plain(weight.grad)
    )


def _versions(product: Product) -> list[int]:
    return [version_of(operand) for operand in product.operands]
