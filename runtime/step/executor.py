"""Carries out a list of actions and exchanges. Every schedule runs through this one loop."""

import contextlib
import functools
import itertools
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.execution.interpreter import Interpreter
from stagecut.compiler.execution.lockstep import each_rank
from stagecut.compiler.execution.mirrored import mirror
from stagecut.compiler.execution.partial_gradients import mark_as_received
from stagecut.compiler.graph.nodes import info
from stagecut.compiler.ir.effects import effects_muted
from stagecut.compiler.ir.reports import reporting_to
from stagecut.compiler.lowering.script import Script
from stagecut.compiler.partition.pieces import spec_of
from stagecut.compiler.private.modules import buffers_of
from stagecut.compiler.private.tensors import version_of
from stagecut.compiler.rng import forked_torch_rng
from stagecut.compiler.schedules import Action, Exchange, Kind, Transfer
from stagecut.runtime.backward.weight_gradients import PendingProducts, WeightGradients
from stagecut.runtime.job.failures import FailureWatch
from stagecut.runtime.programs.choice import AroundActions
from stagecut.runtime.sharding.store import ParameterStore
from stagecut.runtime.step.call import as_tensor
from stagecut.runtime.step.late_writes import writes_to_received_explained, writes_to_saved_explained
from stagecut.runtime.step.metrics import StepMetrics
from stagecut.runtime.step.steps import Goal, MicrobatchRun
from stagecut.runtime.step.stopwatch import Mark, Phase
from stagecut.runtime.step.transport import Transport


@dataclass
class _InFlight:
    """What a piece's backward needs from its forward: the differentiable values, by the other piece."""

    received: dict[int, list[torch.Tensor]]
    sent: dict[int, list[torch.Tensor]]
    results: list[torch.Tensor]


@dataclass
class Execution:
    model: nn.Module
    device: torch.device
    store: ParameterStore
    weight_gradients: WeightGradients
    watch: FailureWatch
    transport: Transport
    runs: Sequence[MicrobatchRun]
    goal: Goal
    scale: float
    mark: Mark
    metrics: StepMetrics

    def __post_init__(self) -> None:
        #: The last piece's results by microbatch, on the rank that has it.
        self.results: dict[int, list[torch.Tensor]] = {}
        self._in_flight: dict[tuple[int, int], _InFlight] = {}
        self._pending: dict[tuple[int, int], PendingProducts] = {}
        #: Each piece's invariant values, for the shape that it saw last.
        self._prepared: dict[int, tuple[Interpreter, list[Any]]] = {}
        #: The tensors among those that no module holds, each with its version.
        self._constants: list[tuple[torch.Tensor, int]] = []
        self._finished: Counter[int] = Counter()
        #: The pieces that have run a forward pass before an earlier one's backward pass.
        self._ahead: set[int] = set()

    def run(self, steps: Sequence[Action | Exchange], around: AroundActions) -> None:
        using_weights = (each for each in steps if isinstance(each, Action) and each.kind != Kind.WEIGHT_GRAD)
        following = itertools.islice(using_weights, 1, None)
        backwards = (each for each in steps if isinstance(each, Action) and each.kind is Kind.BACKWARD)
        last_backward = {each.piece: each.microbatch for each in backwards}
        for step in steps:
            if isinstance(step, Exchange):
                self.mark(Phase.TRANSFER, None)
                self.transport.post(step)
                continue
            self.mark(Phase.IDLE, None)
            self.transport.settle()
            if step.kind is Kind.WEIGHT_GRAD:
                self._weight_gradients(step)
                continue
            self.store.expect(next(following, None))
            if step.kind is Kind.FORWARD:
                self.store.begin_forward(last_backward.get(step.piece) == step.microbatch)
            with around(step):
                (self._forward if step.kind is Kind.FORWARD else self._backward)(step)
        self.mark(Phase.IDLE, None)
        self.transport.settle(keep=0)
        if any(version_of(each) != version for each, version in self._constants):
            raise StagecutError(
                "A block or a backward pass has written in place to an argument that depends on no batch, "
                "such as a mask of ones. All microbatches share it, so the step's gradients are dropped. "
                "Write to a `.clone()` of it."
            )

    def _forward(self, action: Action) -> None:
        run = self.runs[action.microbatch]
        piece = run.variant.pieces[action.piece]
        inputs = []
        for position, node in piece.batch.items():
            given = run.tensors[position]
            moved = _moved(given, spec_of(node).device_for(self.device), node in piece.overwrites)
            inputs.append(mirror(moved, given) if info(node).mirrored else moved)
        # Before the wait for inputs, which hides it.
        interpreter = run.variant.interpreters[piece.index]
        if piece.index not in self._prepared or self._prepared[piece.index][0] is not interpreter:
            self._prepared[piece.index] = interpreter, interpreter.prepare()
            self._constants += interpreter.constants_in(self._prepared[piece.index][1])
        flight = _InFlight({}, {}, [])
        for source, nodes in piece.receives.items():
            values = self.transport.take(Transfer(source, piece.index, action.microbatch, False), action)
            for node, value in zip(nodes, values, strict=True):
                assert value is not None
                if spec_of(node).requires_grad:
                    flight.received.setdefault(source, []).append(value.requires_grad_())
                    mark_as_received(value)
                inputs.append(value.clone() if node in piece.overwrites else value)
        self._begin(action)
        with (
            self.store.forward(piece.index),
            writes_to_received_explained() if flight.received else contextlib.nullcontext(),
            reporting_to(functools.partial(self.metrics.add, run.share)),
            contextlib.nullcontext() if run.share else self._without_effects(run),
            run.observer.around(action, run.variant),
            contextlib.nullcontext()
            if run.seed is None
            else forked_torch_rng(self.device, run.seed + piece.index),
        ):
            outputs = iter(interpreter(*inputs, prepared=self._prepared[piece.index][1]))
        for target, nodes in piece.sends.items():
            sent = [_as_compiled(next(outputs), node) for node in nodes]
            if run.variant.check.script.functions:
                for value, node in zip(sent, nodes, strict=True):
                    _require_plain(value, node, run.variant.check.script, self.transport.is_local(target))
            self.transport.put(
                Transfer(piece.index, target, action.microbatch, False), [each.detach() for each in sent]
            )
            if trained := [
                each for each, node in zip(sent, nodes, strict=True) if spec_of(node).requires_grad
            ]:
                flight.sent[target] = trained
        if results := list(outputs):
            self.results[action.microbatch] = [result.detach() for result in results]
            flight.results = results
        if self.goal is Goal.TRAIN_STEP:
            self._in_flight[action.piece, action.microbatch] = flight
            if (action.piece, action.microbatch - 1) in self._in_flight:
                self._ahead.add(action.piece)

    def _backward(self, action: Action) -> None:
        key = (action.piece, action.microbatch)
        flight = self._in_flight.pop(key)
        run = self.runs[action.microbatch]
        given = [self.scale * run.share] if run.gradients is None else run.gradients
        seeds: list[tuple[torch.Tensor, torch.Tensor | None]] = [
            (result, as_tensor(gradient, result))
            for result, gradient in zip(flight.results, given, strict=False)
            if gradient is not None
        ]
        for target, sent in flight.sent.items():
            gradients = self.transport.take(Transfer(action.piece, target, action.microbatch, True), action)
            for root, gradient in zip(sent, gradients, strict=True):
                seeds += zip(each_rank(root), each_rank(gradient), strict=True)
        seeds = [(root, gradient) for root, gradient in seeds if root.requires_grad and gradient is not None]
        # torch tells a hook on several tensors that a lone root will get no gradient. And a view that was
        # made under `no_grad` requires a gradient, but cannot be a root.
        has_hooks = bool(run.variant.check.script.in_backward)
        seeds = [(root.view_as(root) if has_hooks or root.is_leaf else root, each) for root, each in seeds]
        self._begin(action)
        split = action.kind is Kind.INPUT_GRAD
        with contextlib.ExitStack() as stack:
            last = not split and self._finish(action.piece)
            stack.enter_context(self.store.backward(action.piece, last, split))
            stack.enter_context(run.variant.in_backward())
            stack.enter_context(run.observer.around(action, run.variant))
            if action.piece in self._ahead:
                stack.enter_context(writes_to_saved_explained())
            if torch.is_autocast_enabled(self.device.type):
                stack.enter_context(torch.autocast(self.device.type, enabled=False))
            if split:
                self._pending[key] = stack.enter_context(self.weight_gradients.deferred(self.store.can_defer))
            if seeds:
                torch.autograd.backward([root for root, _ in seeds], [gradient for _, gradient in seeds])  # type: ignore[misc]
        for source, received in flight.received.items():
            transfer = Transfer(source, action.piece, action.microbatch, True)
            self.transport.put(transfer, [value.grad for value in received])

    def _weight_gradients(self, action: Action) -> None:
        pending = self._pending.pop((action.piece, action.microbatch))
        self._begin(action)
        self.store.weight_gradients(action.piece, self._finish(action.piece), pending.run)
        pending.run()

    def _begin(self, action: Action) -> None:
        self.watch.note(action)
        self.mark(Phase.FORWARD if action.kind is Kind.FORWARD else Phase.BACKWARD, action)

    def _finish(self, piece: int) -> bool:
        """Counts a microbatch's gradients as complete, and says whether it was the piece's last."""
        self._finished[piece] += 1
        return self._finished[piece] == len(self.runs)

    @contextlib.contextmanager
    def _without_effects(self, run: MicrobatchRun) -> Iterator[None]:
        """A filler must not move running statistics, or be logged."""
        held = [
            operator.attrgetter(name)(self.model) for name in run.variant.state if _exists(self.model, name)
        ]
        saved = [
            (each.data, each.data.clone())
            for each in held
            if isinstance(each, torch.Tensor) and not each.requires_grad
        ]
        with effects_muted():
            yield
        for buffer, before in saved:
            buffer.copy_(before)


def _moved(tensor: torch.Tensor, device: torch.device, copy: bool) -> torch.Tensor:
    if not (tensor.is_cpu and device.type == "cuda"):
        return tensor.to(device, copy=copy).contiguous()
    # From pageable memory the copy may block the host, and the caller may refill a pinned batch too soon.
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(tensor).to(device, non_blocking=True)


def _exists(model: nn.Module, name: str) -> bool:
    path, _, attribute = name.rpartition(".")
    return attribute in buffers_of(model.get_submodule(path))


def _as_compiled(value: torch.Tensor, node: fx.Node) -> torch.Tensor:
    """The receiver made room for the compiled shape, and sends back only the gradients it expects to."""
    spec = spec_of(node)
    for each in each_rank(value):
        # Nothing comes before a tensor of the batch, even if the model has asked for its gradient.
        trains = each.requires_grad and not (node.op == "placeholder" and each.is_leaf)
        if each.shape == spec.shape and each.dtype == spec.dtype and trains <= spec.requires_grad:
            continue
        fix = "cut elsewhere, or make the module around it a leaf"
        if info(node).varies:
            fix = "cut elsewhere, or give what crosses a cut the same shape on all ranks of an axis"
        raise StagecutError(
            f"{node.name} of {info(node).origin.path or 'the model'} ({info(node).origin.source}) was "
            f"compiled as {spec} with requires_grad={spec.requires_grad}, but is {each.dtype} "
            f"{list(each.shape)} with requires_grad={each.requires_grad}. It depends on something that "
            f"lowering cannot see: {fix}."
        )
    return value


def _require_plain(value: torch.Tensor, node: fx.Node, script: Script, is_local: bool) -> None:
    """Only its values cross a cut. On one rank it also keeps its class."""
    tags = vars(value).keys() & script.lines[0].call.all_names
    if tags or (script.authors.is_own(type(value).__module__) and not is_local):
        what = f"has the attribute {min(tags)}" if tags else f"is a {type(value).__name__}"
        raise StagecutError(
            f"A tensor from {info(node).origin.path or 'the model'} ({info(node).origin.source}) {what}, and "
            "only its values would cross the cut. Return plain tensors that say the same, or cut elsewhere."
        )
