"""The calls whose gradients `torch.compile` would change."""

from collections import Counter
from collections.abc import Collection

from torch import fx

from stagecut.compiler import IR, Flow, info, is_under, operation_name, specs, tensor_inputs
from stagecut.passes.idle_results import idle_results, trains


def obstacle(ir: IR, node: fx.Node) -> str | None:
    """Why the call must stay uncompiled, if it must."""
    call = info(node).call
    if call is None:
        return None
    if call.opaque and info(node).effects.has_generator:
        return "it draws outside torch"  # The first draw of a `random.Random` would be repeated.
    if _keeps_what_changes(node):
        return "it computes with a tensor that is then written to"
    if ir.has_reentrant_checkpoint and info(node).context.grad and _runs_without_gradients(call.body):
        # Compiled, it would train the weights inside, and the plain model does not.
        return "it may have a reentrant checkpoint whose inputs need no gradient"
    if len(specs(node)) < 2:
        return None
    if any(info(each).effects.hooks for item in node.users for each in item.users):
        # A compiled backward is one node, so the hook would miss what one result adds to another.
        return "a result has a hook"
    if _returns_a_custom_view(call.body):
        return "two results share their memory"
    if idle_results(node, ir.with_loss, even_in_doubt=True) != idle_results(node, ir.with_loss):
        return "values decide whether a result gets a gradient"
    return None


def _runs_without_gradients(body: fx.Graph) -> bool:
    inner = (info(each) for each in body.nodes if each.op.startswith("call"))
    return any(
        not each.context.grad or (each.call and _runs_without_gradients(each.call.body)) for each in inner
    )


def _keeps_what_changes(node: fx.Node) -> bool:
    """A compiled backward may compute again from any input, and would find its new values."""
    if not any(info(each).effects.writes or info(each).effects.state for each in node.graph.nodes):
        return False
    flow = Flow(node.graph)
    changing = {each for each in tensor_inputs(node) if flow.changes_after(each, node)}
    return _meets_a_gradient(node, changing, flow.changed_state)


def _meets_a_gradient(node: fx.Node, changing: set[fx.Node], state: Collection[str]) -> bool:
    """Whether a differentiable operation in the node takes one of those values, or what follows from them."""
    call = info(node).call
    if call is None or not (changing or any(name in state for name in info(node).effects.reads)):
        name = str(operation_name(node.target))
        # Running statistics are not read in training.
        return bool(changing) and trains(node) and not name.endswith(("batch_norm", "instance_norm"))
    pairs = zip(tensor_inputs(node), call.body.find_nodes(op="placeholder"), strict=True)
    inner = {placeholder for each, placeholder in pairs if each in changing}
    # Alike calls share a body, which has the paths of the first.
    state = [
        call.body_path + name.removeprefix(call.path) if is_under(name, call.path) else name for name in state
    ]
    for each in call.body.nodes:
        given = inner.intersection(tensor_inputs(each))
        if each.op != "output" and _meets_a_gradient(each, given, state):
            return True
        if given or any(name in state for name in (*info(each).effects.reads, each.target)):
            inner.add(each)
    return False


def _returns_a_custom_view(body: fx.Graph) -> bool:
    """One result would be made again as a view of another, without the custom function between them."""
    flow = Flow(body)
    returned = Counter(map(flow.memory_of, body.output_node().all_input_nodes))
    custom = (each for each in body.nodes if (call := info(each).call) and call.opaque)
    return any(returned[flow.memory_of(each)] > 1 for each in custom)
