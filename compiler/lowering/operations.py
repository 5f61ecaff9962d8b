"""Records each torch call as a node."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.overrides import TorchFunctionMode

from stagecut.compiler.errors import LoweringError
from stagecut.compiler.lowering.observer import storage_id
from stagecut.compiler.lowering.recipes import Guard, Recipe, answer
from stagecut.compiler.lowering.targets import CLASS_LOSSES, targets_of
from stagecut.compiler.lowering.trace import Trace, source_line
from stagecut.compiler.mirrored import READS
from stagecut.compiler.nodes import NodeInfo, TensorSpec, info
from stagecut.compiler.primitives import add_hook, set_item
from stagecut.compiler.structure import flatten, tensors_in, unflatten

_MAX_GUESSES = 20_000
_SIZE_READS = {"shape", "size", "numel", "nelement", "stride", "__len__", "unbind", "split", "chunk"}
_SHAPED_BY_FIRST = (
    "index_add",
    "index_put",
    "index_copy",
    "index_fill",
    "scatter",
    "masked_scatter",
    "set_item",
)
_TAKES_SHAPE_FROM_SECOND = {"type_as", "view_as", "expand_as", "reshape_as", "to"}
#: What a stand-in with a tensor's shape, dtype and device answers as the tensor does.
_SAME_IN_A_BLANK = {
    "shape", "size", "numel", "nelement", "__len__", "dim", "ndim", "ndimension", "dtype", "element_size",
    "is_floating_point", "is_complex", "device", "get_device", "is_cuda", "is_cpu", "is_meta", "layout",
    "is_nested", "is_sparse", "__hash__",
}  # fmt: skip
_CHANGES_AUTOGRAD = {"requires_grad_", "add_hook", "detach_"}
_FLEX_ATTENTION = torch.ops.higher_order.flex_attention
_REWRITTEN: dict[str, Callable[..., Any]] = {
    "__getitem__": operator.getitem,
    "__setitem__": set_item,
    "register_hook": add_hook,
}


class OperationRecorder(TorchFunctionMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        #: Recipes cannot hold random values, but a uniform draw is known never to be negative.
        self._uniform: set[Any] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        with self.trace.paused():
            if name == "__get__":
                return self._record(getattr, func.__self__.__name__, (args[0], func.__self__.__name__), {})
            if name == "__set__":
                return self._set_attribute(func, *args)
            if name == "data_ptr" and not self.trace.running_for_real:
                raise LoweringError("it hands a tensor's address to code outside torch")
            if name in _REWRITTEN:
                return self._record(_REWRITTEN[name], _REWRITTEN[name].__name__, args, kwargs or {})
            return self._record(func, name, args, kwargs or {})

    def _set_attribute(self, setter: Any, tensor: torch.Tensor, value: Any) -> None:
        name = setter.__self__.__name__
        if name == "requires_grad":
            self._record(torch.Tensor.requires_grad_, "requires_grad_", (tensor, value), {})
            return
        self.trace.frame.give_up(f"it sets a tensor's .{name} ({source_line()})")
        if self.trace.running_for_real:
            setter(tensor, value)

    def _record(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        trace = self.trace
        inputs, layout = flatten((args, kwargs))
        if not trace.running_for_real and any(id(tensor) in trace.twin.counterparts for tensor in inputs):
            # A closure reached past the twin to the model's own weights.
            inputs = [trace.twin.counterparts.get(id(tensor), tensor) for tensor in inputs]
            args, kwargs = unflatten(layout, inputs)
        if name in _SIZE_READS and inputs:
            self._fix_shape(inputs[0])
        recipes = [trace.recipe(tensor) for tensor in inputs]
        if func in CLASS_LOSSES and (
            found := targets_of(func, args, kwargs, trace.recipe, len(trace.guards))
        ):
            trace.targets.append(found)
        if func in READS and inputs and (read := trace.tracked(inputs[0]).nodes.get(trace.frame)):
            info(read).read_on_host = True
        unread = _unread(func, name, len(inputs))
        for position in unread:
            if not trace.tracked(inputs[position]).dynamic:
                recipes[position] = recipes[position] or _blank(inputs[position], 0)
        dynamic, on_host = self._inherited_dynamic(name, inputs), _for_host_values(func, inputs)
        trace.observer.take()
        try:
            result = self._flex_attention(*args) if func is _FLEX_ATTENTION else func(*args, **kwargs)
        except Exception as error:
            trace.attributes.note_failure(inputs, error)
            if trace.running_for_real:
                raise
            result, unknown = self._run_without_values(on_host, layout, inputs, recipes, error)
            dynamic += unknown
        trace.observer.reprice(func, args, kwargs, result)
        observed = trace.observer.take()
        if name in _CHANGES_AUTOGRAD:
            observed.written.add(storage_id(inputs[0]))
        results = tensors_in(result)
        if name not in _SAME_IN_A_BLANK:
            trace.attributes.note_call(name, inputs, results, bool(observed.written))
        if not results and not observed.written:
            if name not in _SAME_IN_A_BLANK:
                trace.note_inspected(inputs)
            return result

        node_args, node_kwargs = trace.argument(layout, inputs)
        effects = trace.effects(inputs, results, observed.written)
        effects = replace(effects, random=observed.random, unread=unread)
        if isinstance(result, torch.Tensor) and not effects.writes and any(result is each for each in inputs):
            # Whether `x.to(...)` or a dropout returns x itself may differ at run time.
            result = results[0] = result.view_as(result) if result.layout == torch.strided else result
            trace.attributes.stands_for(result, inputs[0])
        for index, tensor in enumerate(results):
            if not any(tensor is each for each in inputs):
                trace.tracked(tensor).dynamic = dynamic if tensor.ndim else ()
            known = not observed.random and not effects.state and name != "add_hook"
            trace.set_recipe(
                tensor, _recipe(on_host, layout, recipes, index, effects.writes) if known else None
            )
        self._note_layer_drop(name, args, result)

        value: Any = (
            trace.spec(result) if isinstance(result, torch.Tensor) else tuple(map(trace.spec, results))
        )
        details = NodeInfo(trace.origin(), value, effects, trace.context(), observed.cost)
        if func is getattr(torch.Tensor, name, None) or func is getattr(torch._C.TensorBase, name, None):
            node = trace.emit("call_method", name, node_args, node_kwargs, details)
        else:
            node = trace.emit("call_function", func, node_args, node_kwargs, details)
        if not isinstance(value, TensorSpec) and results and list(map(id, result)) != list(map(id, results)):
            node = trace.emit("call_function", tensors_in, (node,), {}, replace(details))
        trace.bind_results(node, results)
        trace.frame.written |= observed.written
        return result

    def _flex_attention(self, query: Any, key: Any, value: Any, *options: Any) -> tuple[torch.Tensor, ...]:
        """Its result and row statistics, without values. The operator itself runs only when compiled."""
        self.trace.frame.give_up(f"it calls flex_attention ({source_line()})")
        sources = flatten((query, key, value, options), closures=True)[0]
        trains = torch.is_grad_enabled() and any(each.requires_grad for each in sources)
        result = query.new_zeros((*query.shape[:-1], value.shape[-1]), requires_grad=trains)
        sums = query.new_zeros(query.shape[:-1], dtype=torch.float32, requires_grad=trains)
        return result.clone(), sums.clone(), sums.detach().clone()

    def _inherited_dynamic(self, name: str, inputs: list[torch.Tensor]) -> tuple[Guard | None, ...]:
        shaping = inputs[:1] if name.startswith(_SHAPED_BY_FIRST) else inputs
        return tuple(
            dict.fromkeys(guard for tensor in shaping for guard in self.trace.tracked(tensor).dynamic)
        )

    def _fix_shape(self, tensor: torch.Tensor) -> None:
        """Python code is about to see this shape, so it must hold on every run."""
        tracked = self.trace.tracked(tensor)
        if not tracked.dynamic or self.trace.unguarded:
            return
        if None in tracked.dynamic:
            self.trace.frame.give_up(f"it reads a size that depends on tensor values ({source_line()})")
            self.trace.frame.guesses += 1
            return
        for guard in filter(None, tracked.dynamic):
            self.trace.add_guard(guard)
        tracked.dynamic = ()

    def _run_without_values(
        self,
        func: Any,
        layout: Any,
        inputs: list[torch.Tensor],
        recipes: list[Recipe | None],
        error: Exception,
    ) -> tuple[Any, tuple[Guard | None, ...]]:
        """Runs one call that fake tensors cannot: on real values where known, on blanks otherwise."""
        trace = self.trace
        parts = [
            recipe or _blank(tensor, tensor.dtype == torch.bool)
            for tensor, recipe in zip(inputs, recipes, strict=True)
        ]
        recipe = Recipe(func, layout, tuple(parts))
        real = trace.evaluate(recipe)
        guard = Guard(recipe, answer(real))
        results, result_layout = flatten(real)
        if not results:
            if all(recipes):
                trace.add_guard(guard)
                return real, ()
            trace.frame.give_up(f"it reads a tensor's value ({source_line()})")
            trace.frame.guesses += 1
            if trace.frame.guesses > _MAX_GUESSES:
                raise LoweringError("it loops on a tensor's value")
            return real, ()
        differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        on_host = bool(inputs) and all(trace.spec(tensor).on_host for tensor in inputs)
        specs = [replace(trace.spec(tensor), on_host=on_host) for tensor in results]
        result = unflatten(result_layout, [trace.fresh(spec, differentiable) for spec in specs])
        if not isinstance(error, DynamicOutputShapeException | DataDependentOutputException):
            return result, ()
        selectors = [
            known for tensor, known in zip(inputs, recipes, strict=True) if not tensor.is_floating_point()
        ]
        return result, (guard if all(selectors or recipes) else None,)

    def _note_layer_drop(self, name: str, args: Any, result: Any) -> None:
        """`torch.rand([]) < 0` is layer drop that is switched off, and no branch on data."""
        if name == "rand":
            self._uniform.add(self.trace.tracked(result))
        elif name in ("lt", "__lt__") and self.trace.tracked(args[0]) in self._uniform:
            never = isinstance(args[-1], int | float) and args[-1] <= 0
            self.trace.set_recipe(result, _blank(result, False) if never else None)


def _is_custom(func: Any) -> bool:
    return isinstance(func, OpOverload | OpOverloadPacket) and not str(func).startswith("aten.")


def _for_host_values(func: Any, inputs: list[torch.Tensor]) -> Any:
    """What a recipe calls in place of `func`, since its values are all on the host."""
    if func is torch.Tensor.cuda:
        return lambda tensor, *args, **kwargs: tensor
    if not _is_custom(func) or all(each.is_cpu for each in inputs):
        return func
    devices = [each.device for each in inputs]

    def on_devices(*args: Any, **kwargs: Any) -> Any:
        """A custom operator may have no kernel for a CPU."""
        tensors, layout = flatten((args, kwargs))
        moved = [each.to(device) for each, device in zip(tensors, devices, strict=True)]
        args, kwargs = unflatten(layout, moved)
        return func(*args, **kwargs)

    return on_devices


def _unread(func: Any, name: str, count: int) -> tuple[int, ...]:
    if _is_custom(func):
        return ()  # A custom operator's name says nothing.
    if count and (name.endswith(("_like", "from_mask_left_aligned")) or name.startswith("new_")):
        return (0,)
    return (1,) if name in _TAKES_SHAPE_FROM_SECOND and count == 2 else ()


def _blank(like: torch.Tensor, fill: int) -> Recipe:
    shape, dtype = tuple(like.shape), like.dtype
    return Recipe.of(lambda: torch.full((), fill, dtype=dtype).expand(shape))


def _recipe(
    func: Any, layout: Any, parts: list[Recipe | None], index: int, writes: tuple[int, ...]
) -> Recipe | None:
    known = tuple(filter(None, parts))
    if len(known) < len(parts):
        return None
    return Recipe(func, layout, known, index, writes, any(part.uses_batch for part in known))
