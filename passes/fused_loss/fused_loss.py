import inspect
import math
import operator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import fx, nn
from torch.nn import functional

from stagecut.compiler import (
    IR,
    Cost,
    Flow,
    Pass,
    has_hooks,
    info,
    operation_name,
    require_count,
    specs,
    tensor_inputs,
)
from stagecut.passes.fused_loss.chunked_loss import ChunkedLoss, Transform

_CASTS = ("to", "float", "double", "bfloat16", "type")
_RESHAPES = ("view", "reshape", "flatten", "contiguous", "squeeze", "unsqueeze")


class _NotExact(Exception):
    """Why the loss is left as it is."""


@dataclass(frozen=True)
class FusedLoss(Pass):
    """Computes the head and its cross-entropy in chunks of at most `rows` tokens, without whole logits.

    By default a chunk's logits are no larger than the head's weight. The plan says whether it applied.
    """

    rows: int | None = None
    needs: ClassVar = ("leaves",)
    gives: ClassVar = ("fused loss",)
    precedes: ClassVar = ("fused loss", "stages")

    def __post_init__(self) -> None:
        if self.rows is not None:
            require_count("rows", self.rows)

    def run(self, ir: IR) -> None:
        if not ir.with_loss:
            ir.note("FusedLoss did not apply: this microbatch has no loss.")
            return
        for call in [node for node in ir.graph.nodes if holds_cross_entropy(ir, node)]:
            if reason := ir.why_closed(call):
                ir.note(f"FusedLoss did not apply: the loss cannot be opened, as {reason}.")
                return
            target = call.target
            losses = [node for node in _opened(ir, call) if node.target is functional.cross_entropy]
            if not sum(self._try(ir, loss) for loss in losses):
                ir.fold([target])
        for loss in ir.find(functional.cross_entropy):
            self._try(ir, loss)
        if not any(note.startswith("FusedLoss") for note in ir.notes):
            ir.note("FusedLoss did not apply: no cross_entropy is computed outside the blocks and leaves.")

    def _try(self, ir: IR, loss: fx.Node) -> bool:
        try:
            self._fuse(ir, loss)
        except _NotExact as reason:
            ir.note(f"FusedLoss did not apply: {reason}.")
            return False
        return True

    def _fuse(self, ir: IR, loss: fx.Node) -> None:
        options = _options(loss)
        chain = [options["input"]]
        while chain[0].op != "call_module":
            if (
                ir.info(chain[0]).call
                or len(chain[0].all_input_nodes) != 1
                or ir.info(chain[0]).effects.writes
            ):
                raise _NotExact(f"the logits go through {_name(chain[0])}")
            chain.insert(0, chain[0].all_input_nodes[0])
        head, hidden = chain[0], chain[0].all_input_nodes[0]
        _check_head(ir, head)
        _check_surroundings(ir, chain, loss)
        on_rows, on_logits = _steps(chain)
        width, rows = specs(hidden)[0].shape[-1], math.prod(specs(options["target"])[0].shape)
        chunks = max(1, math.ceil(rows / (self.rows or width)))
        function = ChunkedLoss(
            on_logits, options["ignore_index"], options["reduction"], specs(loss)[0].dtype, chunks
        )
        cost = sum((ir.info(node).cost for node in (*chain, loss)), Cost())
        logits, largest = specs(head)[0].nbytes, max(specs(node)[0].nbytes for node in chain)
        pin, path = ir.info(head).pin, str(head.target)
        with ir.graph.inserting_before(loss):
            picked, labels = hidden, options["target"]
            for target, args in on_rows:
                picked = ir.graph.create_node("call_function", target, (picked, *args))
            if len(specs(labels)[0].shape) != 1:
                picked = ir.graph.call_method("flatten", (picked, 0, -2))
                labels = ir.graph.call_method("flatten", (labels,))
        fused = ir.replace_node(loss, path, function, picked, labels)
        for node in reversed(chain):
            for user in list(node.users):
                user.args = fx.map_arg(user.args, lambda each: None if each in chain else each)  # type: ignore[assignment]
            ir.graph.erase_node(node)
        if pin is not None:
            ir.pin(fused, pin)
        if chunks == 1:
            ir.set_cost(fused, **vars(cost) | {"working_bytes": 2 * largest})
            ir.note(f"FusedLoss: {path} and the loss need only one chunk for {rows} tokens.")
            return
        kept = specs(hidden)[0].nbytes + (4 * ir.size_of(_parameters(ir, fused)) if cost.weight_grad else 0)
        ir.set_cost(fused, forward=cost.total, input_grad=0, weight_grad=0, saved_bytes=kept)
        # A chunk's logits, their copy in fp32, and its softmax.
        ir.set_cost(fused, working_bytes=(logits + 2 * largest) / chunks)
        ir.note(
            f"FusedLoss: {path} and the loss run in {chunks} chunks of {math.ceil(rows / chunks)} tokens."
        )


def _parameters(ir: IR, node: fx.Node) -> tuple[str, ...]:
    call = ir.info(node).call
    return call.parameters if call else ()


def holds_cross_entropy(ir: IR, node: fx.Node) -> bool:
    body = None if _parameters(ir, node) or ir.info(node).leaf else ir.inside(node)
    return body is not None and any(
        each.target is functional.cross_entropy or (info(each).call and holds_cross_entropy(ir, each))
        for each in body.nodes
    )


def _opened(ir: IR, call: fx.Node) -> list[fx.Node]:
    """The nodes inside the call, and inside the losses that it calls."""
    nodes = ir.open(call)
    inner = [each for each in nodes if holds_cross_entropy(ir, each) and not ir.why_closed(each)]
    return [each for each in nodes if each not in inner] + [
        node for each in inner for node in _opened(ir, each)
    ]


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def options_of(loss: fx.Node) -> dict[str, Any]:
    """All the arguments of a cross-entropy, by name."""
    bound = inspect.signature(functional.cross_entropy).bind(*loss.args, **loss.kwargs)
    bound.apply_defaults()
    return bound.arguments


def _options(loss: fx.Node) -> dict[str, Any]:
    options = options_of(loss)
    for name, default in (("weight", None), ("size_average", None), ("reduce", None), ("label_smoothing", 0)):
        if options[name] != default:
            raise _NotExact(f"the cross-entropy has {name}=")
    if options["reduction"] not in ("mean", "sum"):
        raise _NotExact(f"the cross-entropy has reduction={options['reduction']!r}")
    if specs(options["target"])[0].dtype != torch.long:
        raise _NotExact("the targets are not class indices")
    return options


def _check_head(ir: IR, head: fx.Node) -> None:
    module = ir.modules[str(head.target)]
    own = dict(module.named_parameters(recurse=False))
    plain = type(module).forward is nn.Linear.forward and "weight" in own and own.get("bias") is module.bias
    if not plain or not ir.runs_class_forward(head):
        raise _NotExact(f"the logits come from {head.target} ({type(module).__name__}), not a plain Linear")
    if has_hooks(module):
        raise _NotExact(f"{head.target} has hooks")
    if not _is_one_linear(ir, head):
        raise _NotExact(f"a patch of torch or a hook on all modules changes what {head.target} computes")
    if ir.info(head).effects.state:
        raise _NotExact("the code keeps the logits")
    if specs(head)[0].dtype == torch.float16:
        raise _NotExact("float16 gradients would underflow before the loss is scaled")


def _is_one_linear(ir: IR, head: fx.Node) -> bool:
    """Apart from casts, as under bf16."""
    call = ir.info(head).call
    steps = [node for node in (call.body.nodes if call else ()) if node.op.startswith("call")]
    names = [operation_name(node.target) for node in steps]
    return [name for name in names if name not in _CASTS] == ["linear"]


def _check_surroundings(ir: IR, chain: list[fx.Node], loss: fx.Node) -> None:
    members = {*chain, loss}
    for node in chain:
        if ir.info(node).context != ir.info(loss).context:
            raise _NotExact("the head and the loss run with different gradient or autocast settings")
        if specs(node)[0].dynamic:
            raise _NotExact("the number of tokens depends on tensor values")
        for user in node.users.keys() - members:
            call, effects = ir.info(user).call, ir.info(user).effects
            reads = user.users or specs(user) or call or effects.writes or effects.state or effects.kept
            if reads and user.op != "output":
                raise _NotExact(f"{_name(user)} also reads the logits")
    # The head will run where the loss is, so its input must be the same there.
    node, flow = chain[0].next, Flow(ir.graph)
    hidden = flow.memory_of(chain[0].all_input_nodes[0])
    while node is not loss:
        written = [tensor_inputs(node)[at] for at in ir.info(node).effects.writes]
        changes_input = any(flow.memory_of(each) == hidden for each in written)
        changes_activation = written and any(each.requires_grad for each in specs(node))
        if changes_input or changes_activation or _parameters(ir, node) or ir.info(node).weight:
            raise _NotExact(f"{_name(node)} runs between the head and the loss")
        node = node.next


def _steps(chain: list[fx.Node]) -> tuple[list[tuple[Any, tuple[Any, ...]]], tuple[Transform, ...]]:
    """What happens to the logits: what can be done to the head's input instead, and what to each chunk."""
    on_rows: list[tuple[Any, tuple[Any, ...]]] = []
    on_logits: list[Transform] = []
    classes = specs(chain[0])[0].shape[-1]
    classes_second = len(specs(chain[-1])[0].shape) > 2 and _moves_classes_second(chain[-1])
    for node in chain[1 : len(chain) - classes_second]:
        name, spec, source = operation_name(node.target), specs(node)[0], node.all_input_nodes[0]
        rest = node.args[1:]
        plain = node.args[:1] == (source,) and not node.kwargs and not str(node.target).startswith("__r")
        if name in _CASTS and spec.dtype.is_floating_point and "cpu" not in map(str, rest):
            on_logits.append(operator.methodcaller("to", spec.dtype))
        elif name in _RESHAPES and spec.shape[-1:] == (classes,) and spec.dtype == specs(source)[0].dtype:
            on_rows.append((torch.reshape, ((*spec.shape[:-1], -1),)))
        elif name == "getitem" and _keeps_classes(rest[0], len(specs(source)[0].shape)):
            on_rows.append((operator.getitem, rest[:1]))
        elif plain and name in ("mul", "div", "tanh") and all(isinstance(each, int | float) for each in rest):
            on_logits.append(operator.methodcaller(name, *rest))
        else:
            raise _NotExact(f"the logits go through {_name(node)}")
    if len(specs(chain[-1])[0].shape) != 2 and not classes_second:
        raise _NotExact("the classes are not the head's outputs")
    return on_rows, tuple(on_logits)


def _moves_classes_second(node: fx.Node) -> bool:
    if len(specs(node)[0].shape) != 3 or not all(isinstance(each, int) for each in node.args[1:]):
        return False
    dims = [each % 3 for each in node.args[1:]]  # type: ignore[operator]
    return (operation_name(node.target), dims) in [
        ("transpose", [1, 2]),
        ("transpose", [2, 1]),
        ("permute", [0, 2, 1]),
    ]


def _keeps_classes(index: Any, ndim: int) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    if not items or not all(type(each) in (int, slice, type(...)) for each in items):
        return False
    if items[-1] is ... and len(items) > ndim:  # It stands for no dimension.
        items = items[:-1]
    return items[-1] in (slice(None), ...) or (... not in items and len(items) < ndim)
