"""Runs a list of nodes on real tensors."""

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import fx, nn

from stagecut.compiler.errors import printable
from stagecut.compiler.execution.mirrored import mirroring
from stagecut.compiler.execution.module_calls import call_leaf, without_weights, wrapped
from stagecut.compiler.execution.recomputation import recomputed
from stagecut.compiler.graph.dataflow import Flow, is_weight, needed_nodes, used_items
from stagecut.compiler.graph.nodes import Call, Context, info, specs
from stagecut.compiler.graph.primitives import RuntimeDevice, rebuild, set_buffer, tensor_inputs
from stagecut.compiler.graph.scopes import body_of
from stagecut.compiler.model.objective import LOSS
from stagecut.compiler.structure import GIVEN, Given

_Fetch = Callable[[list[Any]], Any]


class Weights(Protocol):
    """Makes a unit's parameters present for the length of a call."""

    gathers: bool

    def call(self, unit: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...


def unit_name(piece: int, node: fx.Node) -> str | None:
    """The name under which the runtime gathers the weights that the node reads."""
    call = info(node).call
    if node.op == "call_module" or is_weight(node):
        return f"{piece}:{node.target}" if is_weight(node) or (call and call.parameters) else None
    return f"{piece}:{call.parameters[0]}+" if call and call.parameters else None


class Interpreter:
    """Takes the values of `inputs` and returns those of `outputs`.

    `model` and `device` are looked up here, so the same graph serves every rank. A value is freed
    after its last use. An input of a node that is in neither list stands for its shape alone.
    The nodes in `invariant` are the same for every microbatch, and `prepare` computes them.
    The outputs in `copies` are cloned.
    """

    def __init__(
        self,
        nodes: Sequence[fx.Node],
        inputs: Sequence[fx.Node],
        outputs: Sequence[fx.Node | None],
        model: nn.Module,
        device: torch.device,
        context: Context,
        weights: tuple[Weights, int] | None = None,
        invariant: Collection[fx.Node] = (),
        copies: Collection[fx.Node] = (),
    ) -> None:
        self._model, self._device, self._context, self._weights = model, device, context, weights
        self._present = {*inputs, *nodes}
        self._exported = set(outputs)
        self._slots = {node: slot for slot, node in enumerate([*inputs, *nodes])}
        self._outputs = [None if node is None else self._slots[node] for node in outputs]
        self._copies = [self._slots[node] for node in copies]
        last_use = {
            source: node
            for node in nodes
            if node not in invariant
            for source in (node, *node.all_input_nodes, *tensor_inputs(node))
        }
        frees: dict[fx.Node, list[int]] = {node: [] for node in nodes}
        for source, user in last_use.items():
            if source in self._slots and source not in self._exported and source not in invariant:
                frees[user].append(self._slots[source])
        self._first_steps: list[Any] = []
        self._steps: list[Any] = []
        early = {node: self._slots[node] for node in invariant}
        for node in nodes:
            function, arguments = self._step(node)
            steps, known = (self._first_steps, early) if node in invariant else (self._steps, self._slots)
            steps.append((function, _fetch(arguments, known, device), self._slots[node], frees[node], node))

    def given(self, values: Mapping[Any, Any]) -> "Interpreter":
        """The same, for a microbatch that has these values for each `Given`."""
        bound = copy.copy(self)
        bound._run = functools.partial(_with_given, values, self._run)  # type: ignore[method-assign]
        return bound

    def prepare(self) -> list[Any]:
        return self._run(self._first_steps, [None] * len(self._slots))

    def __call__(self, *tensors: Any, prepared: list[Any] | None = None) -> list[Any]:
        values = self._run(self._steps, [*tensors, *(prepared or self.prepare())[len(tensors) :]])
        for slot in self._copies:
            values[slot] = values[slot].clone()
        return [None if slot is None else values[slot] for slot in self._outputs]

    def _run(self, steps: list[Any], values: list[Any]) -> list[Any]:
        for function, arguments, slot, frees, node in steps:
            try:
                args, kwargs = arguments(values)
                values[slot] = function(*args, **kwargs)
            except Exception as error:
                origin = info(node).origin
                error.add_note(
                    printable(f"While running {node.name} of {origin.path or 'the model'} ({origin.source}).")
                )
                raise
            for free in frees:
                values[free] = None
        return values

    def _step(self, node: fx.Node) -> tuple[Callable[..., Any], Any]:
        details = info(node)
        arguments: Any = (node.args, node.kwargs)
        call, recompute = details.call, details.context.recompute and not self._context.recompute
        function: Any
        if call and runs_as_graph(node, self._present, self._exported):
            body = body_of(call)
            # Single operations cannot be recomputed apart from the call around them.
            recompute |= not self._context.recompute and any(map(_is_recomputed_operation, body.nodes))
            function = wrapped(self._graph_function(node, call, body, recompute), node)
            arguments = (tensor_inputs(node), {})
        elif call:
            function = call_leaf(self._model, node, used_items(node, self._present))
            if call.line and call.line.target == LOSS and self._weights and self._weights[0].gathers:
                function = functools.partial(without_weights, self._model, function)
        elif node.op == "get_attr":
            function = functools.partial(operator.attrgetter(str(node.target)), self._model)
            if not details.weight:
                function = functools.partial(_state, str(node.target), function)
        elif node.target is set_buffer:
            function = functools.partial(set_buffer, model=self._model)
        elif node.op == "call_method":
            function = functools.partial(_call_method, str(node.target))
        else:
            function = mirroring(node.target) if details.mirrored else node.target
        if call and recompute and details.context.grad:
            function = recomputed(function, details, self._model)
        if details.effects.saves_state:
            function = functools.partial(_saving_copies, function)
        if (details.context.grad, details.context.autocast) != (self._context.grad, self._context.autocast):
            function = functools.partial(_in_context, details.context, self._device.type, function)
        if self._weights and (unit := unit_name(self._weights[1], node)):
            weights = self._weights[0]
            if is_weight(node) and weights.gathers:
                function = functools.partial(_copied, function)
            function = functools.partial(_with_weights, weights, unit, function)
        return function, arguments

    def _graph_function(
        self, node: fx.Node, call: Call, body: fx.Graph, recompute: bool
    ) -> Callable[..., Any]:
        results: Any = body.output_node().args[0]
        items = used_items(node, self._present)
        outputs = [result if item in items else None for item, result in enumerate(results)]
        needed = needed_nodes(body, filter(None, outputs), Flow(body).rematerialised)
        nodes = [each for each in body.nodes if each in needed and each.op != "placeholder"]
        outer = info(node).context
        context = Context(outer.grad, outer.autocast, recompute or self._context.recompute)
        run = Interpreter(
            nodes, body.find_nodes(op="placeholder"), outputs, self._model, self._device, context
        )
        return (lambda *tensors: tuple(run(*tensors))) if call.flat else (lambda *tensors: run(*tensors)[0])


def runs_as_graph(node: fx.Node, present: set[fx.Node], exported: Collection[fx.Node | None] = ()) -> bool:
    """Whether a call runs its recorded body, and not the callee. `present` has the nodes that run with it."""
    call = info(node).call
    if call is None or call.opaque:
        return False
    items = used_items(node, present) if call.side_outputs else ()
    unreachable = any(
        item >= call.returned and call.side_outputs[item - call.returned] is None for item in items
    )
    return call.as_graph or unreachable or (call.optional and (node in exported or not _only_passed_on(node)))


def _fetch(argument: Any, slots: Mapping[fx.Node, int], device: torch.device) -> _Fetch:
    """Builds an argument from the values. Lists and dicts are new each time, as callees may edit them."""
    if isinstance(argument, fx.Node):
        if argument in slots:
            return operator.itemgetter(slots[argument])
        spec = specs(argument)[0]
        return lambda values: torch.empty((), dtype=spec.dtype, device=spec.device_for(device)).expand(
            spec.shape
        )
    if isinstance(argument, dict):
        if not argument:
            return lambda values: {}
        named = [(key, _fetch(item, slots, device)) for key, item in argument.items()]
        return lambda values: {key: fetch(values) for key, fetch in named}
    if isinstance(argument, slice):
        bounds = _fetch((argument.start, argument.stop, argument.step), slots, device)
        return lambda values: slice(*bounds(values))
    if isinstance(argument, tuple | list):
        kind = tuple if isinstance(argument, tuple) else list
        varying = [(at, _fetch(item, slots, device)) for at, item in enumerate(argument) if _varies(item)]

        def fill(values: list[Any]) -> Any:
            items = list(argument)
            for at, fetch in varying:
                items[at] = fetch(values)
            return kind(items)

        return fill
    if isinstance(argument, Given):
        return lambda values: argument.value
    constant = device if isinstance(argument, RuntimeDevice) else argument
    return lambda values: constant


def _varies(argument: Any) -> bool:
    if isinstance(argument, slice):
        return any(map(_varies, (argument.start, argument.stop, argument.step)))
    return isinstance(argument, fx.Node | dict | tuple | list | RuntimeDevice | Given)


def _only_passed_on(mask: fx.Node) -> bool:
    """Whether a mask reaches only modules that run their own forward, and so may be None."""
    for user in mask.users:
        call = info(user).call
        if user.target is rebuild or (call is None and not user.users and user.op != "output"):
            accepted = _only_passed_on(user)
        elif call and (call.as_graph or None in call.side_outputs) and not call.opaque:
            pairs = zip(tensor_inputs(user), call.body.find_nodes(op="placeholder"), strict=True)
            accepted = all(_only_passed_on(inner) for outer, inner in pairs if outer is mask)
        else:
            accepted = user.op == "call_module"
        if not accepted:
            return False
    return True


def _call_method(name: str, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(receiver, name)(*args, **kwargs)


def _is_recomputed_operation(node: fx.Node) -> bool:
    details = info(node)
    return details.context.recompute and details.call is None and details.cost.total > 0


def _in_context(
    context: Context, device_type: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(context.grad))
        if torch.amp.is_autocast_available(device_type):
            stack.enter_context(
                torch.autocast(device_type, context.autocast, enabled=context.autocast is not None)
            )
        return function(*args, **kwargs)


def _with_given(values: Mapping[Any, Any], function: Callable[..., Any], /, *args: Any) -> Any:
    token = GIVEN.set(values)
    try:
        return function(*args)
    finally:
        GIVEN.reset(token)


def _state(name: str, read: Callable[[], torch.Tensor]) -> Any:
    """The Python of a later microbatch may have put another tensor there already."""
    given = GIVEN.get()
    return given[name] if name in given else read()


def _saving_copies(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def pack(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone() if tensor._version and not tensor.requires_grad else tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        return function(*args, **kwargs)


def _copied(read: Callable[[], torch.Tensor]) -> torch.Tensor:
    return read().clone()


def _with_weights(
    weights: Weights, unit: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return weights.call(unit, function, args, kwargs)
