"""Runs a list of nodes on real tensors, as generated Python."""

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import fx, nn

from stagecut.compiler.errors import StagecutError, printable
from stagecut.compiler.execution.absent_weights import without_weights
from stagecut.compiler.execution.codegen import Statement, call_method, failed_nodes, generate, read_attribute
from stagecut.compiler.execution.environment import Environment
from stagecut.compiler.execution.mirrored import mirroring
from stagecut.compiler.execution.module_calls import call_leaf, overridden
from stagecut.compiler.execution.recomputation import recomputed
from stagecut.compiler.graph.dataflow import Flow, is_weight, needed_nodes, used_items
from stagecut.compiler.graph.nodes import Context, info
from stagecut.compiler.graph.primitives import rebuild, set_buffer, tensor_inputs
from stagecut.compiler.graph.scopes import body_of
from stagecut.compiler.graph.switches import with_switches
from stagecut.compiler.lowering.arguments import is_array
from stagecut.compiler.model.layouts import UNSHARDED, Zero
from stagecut.compiler.model.mixed_products import with_mixed_products
from stagecut.compiler.model.objective import LOSS
from stagecut.compiler.private.dispatch import mark_as_parameter
from stagecut.compiler.private.tensors import version_of
from stagecut.compiler.python_state.timeline import Moments
from stagecut.compiler.structure import GIVEN, tensors_in


class Weights(Protocol):
    """Makes a unit's parameters present for the length of a call."""

    divides: Zero

    def call(self, unit: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...


def unit_name(piece: int, node: fx.Node) -> str | None:
    """The name under which the runtime gathers the weights that the node reads."""
    call = info(node).call
    if node.op == "call_module" or is_weight(node):
        return f"{piece}:{node.target}" if is_weight(node) or (call and call.parameters) else None
    return f"{piece}:{call.parameters[0]}+" if call and call.parameters else None


class Interpreter:
    """Takes the values of `inputs` and returns those of `outputs`.

    Modules and the device come from `environment`, so the same graph serves every rank.
    The nodes in `invariant` are the same for every microbatch, and `prepare` computes them.
    The outputs in `copies` are cloned.
    """

    def __init__(
        self,
        nodes: Sequence[fx.Node],
        inputs: Sequence[fx.Node],
        outputs: Sequence[fx.Node | None],
        environment: Environment,
        context: Context,
        weights: tuple[Weights, int] | None = None,
        invariant: Collection[fx.Node] = (),
        copies: Collection[fx.Node] = (),
    ) -> None:
        changing = frozenset(name for node in nodes for name in info(node).effects.state)
        zero = weights[0].divides if weights else UNSHARDED
        binder = _Binder(
            environment, context, {*inputs, *nodes}, set(outputs), weights, changing=changing, zero=zero
        )
        early = [node for node in nodes if node in invariant]
        late = [node for node in nodes if node not in invariant]
        self._first = binder.generate([], early, early)
        self._handed = [at for at, node in enumerate(early) if _is_made_for_users_code(node)]
        self._rest = binder.generate([*inputs, *early], late, list(outputs))
        self._copies = [place for place, node in enumerate(outputs) if node in copies]
        self._given: Mapping[Any, Any] | None = None
        self._offloader = environment.offloader

    def given(self, values: Mapping[Any, Any]) -> "Interpreter":
        """The same, for a microbatch that has these values for each `Given`."""
        bound = copy.copy(self)
        bound._given = {**(self._given or {}), **values}
        return bound

    def prepare(self) -> list[Any]:
        return self._run(self._first)

    def constants_in(self, prepared: list[Any]) -> list[tuple[torch.Tensor, int]]:
        """The prepared tensors that the user's code gets and must not write to, with their versions."""
        return [(each, version_of(each)) for each in tensors_in([prepared[at] for at in self._handed])]

    def __call__(self, *tensors: Any, prepared: list[Any] | None = None) -> list[Any]:
        self._offloader.begin_forward()
        values = self._run(self._rest, *tensors, *(self.prepare() if prepared is None else prepared))
        for place in self._copies:
            original, values[place] = values[place], values[place].clone()
            if type(original) is torch.Tensor:
                vars(values[place]).update(vars(original))  # A cut must still find the user's tags.
        return values

    def _run(self, function: Callable[..., list[Any]], *values: Any) -> list[Any]:
        token = GIVEN.set(GIVEN.get() if self._given is None else self._given)
        moments = self._given.get(Moments) if self._given else None
        try:
            if moments:
                moments.timeline.go_to(moments.end)
            return function(*values)
        except Exception as error:
            for node in reversed(list(failed_nodes(error))):
                origin = info(node).origin
                error.add_note(
                    printable(f"While running {node.name} of {origin.path or 'the model'} ({origin.source}).")
                )
            raise
        finally:
            GIVEN.reset(token)
            if moments:
                moments.leave()


class GraphCall(nn.Module):
    """A call that runs as its graph, as a module with that call's weights. It takes tensors by position."""

    def __init__(self, node: fx.Node, environment: Environment) -> None:
        super().__init__()
        self.module = environment.model.get_submodule(str(node.target))
        self.forward = _Binder(environment, info(node).context, set(node.users)).body(node, recompute=False)


@dataclass
class _Binder:
    """Finds the function for each node. `present` has the nodes that run together, in `context`."""

    environment: Environment
    context: Context
    present: set[fx.Node]
    exported: Collection[fx.Node | None] = ()
    weights: tuple[Weights, int] | None = None
    nested: bool = False
    #: The state that the piece writes to.
    changing: frozenset[str] = frozenset()
    zero: Zero = UNSHARDED
    _flow: Callable[[fx.Graph], Flow] = field(default_factory=lambda: functools.cache(Flow))

    def generate(
        self, inputs: Sequence[fx.Node], nodes: Sequence[fx.Node], result: Any
    ) -> Callable[..., Any]:
        return generate(inputs, list(map(self._statement, nodes)), result, self.environment.device)

    def body(self, node: fx.Node, recompute: bool) -> Callable[..., Any]:
        call = info(node).call
        assert call is not None
        body = body_of(call)
        results: Any = body.output_node().args[0]
        items = used_items(node, self.present)
        outputs = tuple(result if item in items else None for item, result in enumerate(results))
        needed = needed_nodes(body, filter(None, outputs), Flow(body).rematerialised)
        inputs = body.find_nodes(op="placeholder")
        nodes = [each for each in body.nodes if each in needed and each.op != "placeholder"]
        context = replace(info(node).context, recompute=recompute or self.context.recompute)
        binder = replace(
            self, context=context, present={*inputs, *nodes}, exported=set(outputs), weights=None, nested=True
        )
        return binder.generate(inputs, nodes, outputs if call.flat else outputs[0])

    def _statement(self, node: fx.Node) -> Statement:
        details, model, context = info(node), self.environment.model, self.context
        arguments: Any = (node.args, node.kwargs)
        call, recompute = details.call, details.context.recompute and not context.recompute
        as_graph = runs_as_graph(node, self.present, self.exported)
        function: Any
        if call and as_graph:
            # Single operations cannot be recomputed apart from the call around them.
            recompute |= not context.recompute and any(map(_is_recomputed_operation, call.body.nodes))
            function = overridden(self.body(node, recompute), node, self.environment)
            arguments = (tensor_inputs(node), {})
        elif call:
            items = used_items(node, self.present)
            function = call_leaf(self.environment, node, items, self.nested, self.zero)
            if call.line and call.line.target == LOSS and self.zero.weights:
                function = functools.partial(without_weights, model, function)
        else:
            function, arguments = self._operation(node)
        if details.effects.mixes and not as_graph:
            function = functools.partial(with_mixed_products, function)
        function, arguments = self.environment.ranks.bind(node, function, arguments, self.nested)
        if details.context.switches and details.context.switches != context.switches:
            function = functools.partial(with_switches, details.context.switches, function)
        if call and call.line and call.line.call.all_names and not as_graph:
            function = functools.partial(_watched, call.line.call, function)
        if call and call.line and call.script.written and not as_graph:
            function = functools.partial(_at_its_moment, call.line, function)
        if call and recompute and details.context.grad:
            function = recomputed(function, node, self._flow(node.graph), model, self.changing)
        if call and call.line and call.line.call.counts_targets and not as_graph:
            function = functools.partial(_observed, call.line, function)
        if call and details.offloaded and self.environment.device.type == "cuda":
            # Around the recomputation, so that it gets the inputs which that keeps.
            holders = {model.get_submodule(name.rpartition(".")[0]) for name in call.parameters}
            prepare = _state_copied if details.effects.saves_state else torch.Tensor.detach
            function = self.environment.offloader.offloaded(function, holders, prepare)
        elif details.effects.saves_state:
            function = functools.partial(_saving_copies, function)
        if (details.context.grad, details.context.autocast) != (context.grad, context.autocast):
            function = _in_context(details.context, self.environment.device.type, function)
        if self.weights and (unit := unit_name(self.weights[1], node)):
            weights = self.weights[0]
            if is_weight(node) and self.zero.weights:
                function = functools.partial(_copied, function)
            function = functools.partial(_with_weights, weights, unit, function)
        return node, function, arguments

    def _operation(self, node: fx.Node) -> tuple[Any, Any]:
        model, target = self.environment.model, str(node.target) if node.op != "call_function" else ""
        if node.op == "get_attr":
            path, _, name = target.rpartition(".")
            holder = operator.attrgetter(path)(model) if path else model
            return read_attribute if is_weight(node) else functools.partial(_state, target), (
                (holder, name),
                {},
            )
        if node.op == "call_method":
            return call_method, ((target, *node.args), node.kwargs)
        function = self.environment.operation(node)
        if function is set_buffer:
            function = functools.partial(set_buffer, model=model)
        return mirroring(function) if info(node).mirrored else function, (node.args, node.kwargs)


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


def _is_made_for_users_code(node: fx.Node) -> bool:
    """A buffer or a view of one is not made, and may be written to."""
    calls = filter(None, (info(user).call for user in node.users))
    is_made = node.op != "get_attr" and not info(node).effects.aliases
    return is_made and any(each.line and each.line.call.all_names for each in calls)


def _is_recomputed_operation(node: fx.Node) -> bool:
    details = info(node)
    return details.context.recompute and details.call is None and details.cost.total > 0


def _in_context(context: Context, device_type: str, function: Callable[..., Any]) -> Callable[..., Any]:
    grad, dtype, casts = context.grad, context.autocast, torch.amp.is_autocast_available(device_type)

    def run(*args: Any, **kwargs: Any) -> Any:
        casting = torch.autocast(device_type, dtype, dtype is not None) if casts else contextlib.nullcontext()
        with torch.set_grad_enabled(grad), casting:
            return function(*args, **kwargs)

    return run


def _state(path: str, holder: Any, name: str) -> Any:
    """The Python of a later microbatch may have put another tensor there already."""
    given = GIVEN.get()
    value = given[path] if path in given else getattr(holder, name)
    if value.is_meta:
        raise StagecutError(
            f"{path} is a meta tensor on this rank. Make it on pipe.device: a weight's own device is `meta` "
            "on the ranks that do not have it."
        )
    return value


def _at_its_moment(line: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if moments := GIVEN.get().get(Moments):
        moments.reach(line)
    return function(*args, **kwargs)


def _watched(facts: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not facts.around:
        return function(*args, **kwargs)
    with contextlib.ExitStack() as stack:
        for each in facts.around:
            stack.enter_context(each())
        return function(*args, **kwargs)


def _observed(line: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with GIVEN.get().get(line, contextlib.nullcontext()):
        return function(*args, **kwargs)


def _state_copied(tensor: torch.Tensor) -> torch.Tensor:
    may_change = not tensor.requires_grad and (version_of(tensor) or is_array(tensor))
    return tensor.clone() if may_change else tensor.detach()


def _saving_copies(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.autograd.graph.saved_tensors_hooks(_state_copied, lambda tensor: tensor):
        return function(*args, **kwargs)


def _copied(read: Callable[..., torch.Tensor], /, *args: Any) -> torch.Tensor:
    """A callee that is handed it may ask for its tags, and whether it is a parameter."""
    clone = (weight := read(*args)).clone()
    vars(clone).update(vars(weight))
    mark_as_parameter(clone)
    return clone


def _with_weights(
    weights: Weights, unit: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return weights.call(unit, function, args, kwargs)
