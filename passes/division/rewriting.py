"""Applies the steps to their graph."""

from collections.abc import Mapping

import torch
from torch import fx

from stagecut.compiler import Axis, info, specs
from stagecut.passes.division.conversions import Converter, is_local
from stagecut.passes.division.propagation import Analysis, wishes
from stagecut.passes.division.states import SHARED, WHOLE, State
from stagecut.passes.division.steps import Editor, Step, is_tensor, shape, torch_name

_FRESH = (torch.zeros, torch.ones, torch.empty, torch.full)


def rewrite(
    analysis: Analysis, steps: Mapping[fx.Node, Step], given: Mapping[fx.Node, State], axis: Axis
) -> None:
    """Makes the graph that of one rank. Its inputs and weights come whole, or in the states `given`.

    A node without a step stays as it is.
    """
    held = {
        node: given.get(node, WHOLE)
        if node.op in ("placeholder", "get_attr")
        else steps.get(node, Step(WHOLE, {})).item(0)
        for node in analysis.nodes
    }
    wanted = {node: wishes(node, steps) for node in analysis.nodes}
    private = {node for node in analysis.nodes if info(node).effects.writes or node.target in _FRESH}
    made: dict[tuple[fx.Node, State, bool], fx.Node] = {}

    def convert(source: fx.Node, want: State, user: fx.Node) -> fx.Node:
        have, records = held[source], user.op == "output" or info(user).context.grad
        # Under no_grad a view of a whole weight still claims a gradient, and its collective sends nothing.
        trains, key = specs(source)[0].requires_grad and (records or have is WHOLE), (source, want, records)
        # A value that is written later must be converted anew for each reader.
        if key in made and source not in analysis.fixed:
            return made[key]
        value = source
        if not is_local(have, want, trains):
            # One exchange serves all readers.
            hubs = (hub for hub in (WHOLE, SHARED) if hub in wanted[source] and hub not in (have, want))
            if want is not WHOLE and (hub := next(hubs, None)):
                value, have = convert(source, hub, user), hub
        made[key] = Converter(Editor(user, axis), trains).convert(value, have, want)
        return made[key]

    for node in filter(steps.__contains__, analysis.nodes):
        step, editor = steps[node], Editor(node, axis)
        is_view = (
            torch_name(node) == "view" and specs(node)[0].dtype == specs(node.all_input_nodes[0])[0].dtype
        )
        # A slice or an exchange may have changed the strides. A shape that depends on data is no constant.
        if is_view and node not in analysis.fixed and not specs(node)[0].dynamic:
            editor.become("reshape", node.args[0], shape(node))
        written = (
            node.all_input_nodes[0] if info(node).effects.writes and node not in analysis.fixed else None
        )
        local = {each: convert(each, want, node) for each, want in step.wants.items() if is_tensor(each)}
        if written is not None and (held[written] != step.wants[written] or written not in private):
            local[written] = editor.call("clone", local[written])
        if node in analysis.copies:
            local[node.all_input_nodes[0]] = editor.call("clone", local[node.all_input_nodes[0]])
        inputs = {each: each for each in node.all_input_nodes} | local
        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), inputs.__getitem__)
    for node in filter(steps.__contains__, analysis.nodes):
        if edit := steps[node].edit:
            edit(Editor(node, axis))
