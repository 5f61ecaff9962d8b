"""Fills in what the IR knows about nodes that a pass added or changed, by tracing each of them."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from stagecut.compiler.ir import IR
from stagecut.compiler.lowering.lower import Session
from stagecut.compiler.nodes import Effects, NodeInfo, Origin, TensorSpec, has_info, info, set_info
from stagecut.compiler.primitives import (
    SIDE_INPUTS,
    RuntimeDevice,
    rebuild,
    stamp,
    tensor_inputs,
    unused_inputs,
)
from stagecut.compiler.structure import tensors_in
from stagecut.compiler.verifier import BrokenNode


def refresh(ir: IR, author: str) -> None:
    inference = None
    for node in ir.graph.nodes:
        if not has_info(node):
            set_info(node, _inherited(node, author))
        if info(node).stamp != (current := stamp(node)):
            if node.op not in ("placeholder", "output") and node.target not in (rebuild, unused_inputs):
                inference = inference or _Inference(ir)
                inference.update(node)
            info(node).stamp = current


def _inherited(node: fx.Node, author: str) -> NodeInfo:
    """A new node belongs to the calls that both of its neighbours came from."""
    following = node.next
    while following.op != "root" and not has_info(following):
        following = following.next
    after = info(following if following.op != "root" else node.prev)
    before = info(node.prev) if node.prev.op != "root" else after
    scopes = tuple(scope for scope in before.scopes if scope in after.scopes)
    holder = scopes[-1].info if scopes else before
    source = next((info(each) for each in node.all_input_nodes if each.op != "placeholder"), before)
    context = replace(holder.context, recompute=False) if scopes else source.context
    origin = Origin(holder.origin.path, holder.origin.module_class, f"pass {author}")
    return NodeInfo(origin, context=context, scopes=scopes, piece=before.piece)


class _Inference:
    def __init__(self, ir: IR) -> None:
        self._session = Session(ir.setting, [])
        #: Results that are not single tensors, which only the pass's own nodes can take apart.
        self._structures: dict[fx.Node, Any] = {}

    def update(self, node: fx.Node) -> None:
        details, trace = info(node), self._session.trace
        if details.call and details.call.as_graph and details.call.path == node.target:
            return
        try:
            traced, result = self._trace(node)
        except Exception as error:
            raise BrokenNode(node, f"cannot run: {type(error).__name__}: {error}") from error
        flat = details.call is not None and details.call.flat
        tensors = tensors_in(result)
        if isinstance(result, torch.Tensor) and not flat:
            details.value = trace.spec(result)
        else:
            details.value = tuple(map(trace.spec, tensors))
            self._structures[node] = tuple(tensors) if flat else result
        if node.op == "get_attr":
            node.target = self._session.twin.names.get(id(result), node.target)
            details.weight = node.target in self._session.twin.skeleton.parameters
        elif node.target is operator.getitem and not isinstance(
            info(node.all_input_nodes[0]).value, TensorSpec
        ):
            details.effects = Effects(aliases=(0,) if info(node.all_input_nodes[0]).effects.aliases else ())
        elif traced is not None and traced.call is not None:
            details.effects, details.cost = traced.effects, traced.cost
            if len(tensors_in([self._fake(each) for each in tensor_inputs(node)])) != len(
                tensor_inputs(node)
            ):
                details.effects = Effects(random=traced.effects.random, state=traced.effects.state)
            if node.op == "call_module":
                details.origin = replace(traced.origin, source=details.origin.source)
                details.call = replace(traced.call, flat=flat)
                details.value = traced.value if flat else details.value

    def _trace(self, node: fx.Node) -> tuple[NodeInfo | None, Any]:
        session, context = self._session, info(node).context
        twin, trace = session.twin, session.trace
        if node.op == "get_attr":
            return None, operator.attrgetter(str(node.target))(twin.modules[""])
        trace.restart()
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), self._argument)
        kwargs = {name: value for name, value in kwargs.items() if name != SIDE_INPUTS}
        for tensor in tensors_in((args, kwargs)):
            trace.add_placeholder(tensor)
        casting = torch.autocast(twin.device.type, context.autocast, enabled=context.autocast is not None)
        with torch.set_grad_enabled(context.grad), casting, session.recording():
            if node.op == "call_module":
                result = twin.modules[str(node.target)](*args, **kwargs)
            else:
                function: Any = (
                    getattr(type(args[0]), str(node.target)) if node.op == "call_method" else node.target
                )
                with trace.paused():
                    finish = session.calls.begin_function(function, args, kwargs)
                result = function(*args, **kwargs)
                with trace.paused():
                    finish(result)
        calls = [info(each) for each in trace.frame.graph.nodes if info(each).call]
        return (calls[-1] if calls else None), result

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return self._fake(argument)
        return self._session.twin.device if isinstance(argument, RuntimeDevice) else argument

    def _fake(self, node: fx.Node) -> Any:
        if node in self._structures:
            return self._structures[node]
        if node.target is rebuild:
            return rebuild(*map(self._argument, node.args))
        value, fresh = info(node).value, self._session.trace.fresh
        with self._session.twin.fake_mode:
            if isinstance(value, TensorSpec):
                return fresh(value, value.requires_grad)
            return tuple(fresh(spec, spec.requires_grad) for spec in value)
