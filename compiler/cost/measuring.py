"""Times each distinct group on the device, in a stand-in for the model that has made-up weights."""

import contextlib
import itertools
import operator
import statistics
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import fx

from stagecut.compiler.cost.workload import MEASURED, Seconds
from stagecut.compiler.errors import StagecutError
from stagecut.compiler.execution.environment import Environment
from stagecut.compiler.execution.interpreter import Interpreter
from stagecut.compiler.graph.groups import Group
from stagecut.compiler.graph.nodes import TensorSpec, info, specs
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.model.overrides import install_overrides
from stagecut.compiler.partition.pieces import Piece, cut_into_pieces, spec_of
from stagecut.compiler.private.modules import buffers_of, parameters_of
from stagecut.compiler.rng import forked_rng

#: After a round to warm up, a group runs at least this often, and on until this time is spent.
_ROUNDS, _SECONDS, _MOST_ROUNDS = 3, 0.05, 25
#: More than a processor's caches hold.
_CACHE_BYTES = 96 << 20
#: On a GPU a round has up to this many microbatches, while their activations stay under that size. One
#: alone would wait for a host that has just woken up, which in a step is ahead of the GPU.
_MOST_MICROBATCHES, _MOST_BYTES = 8, 1 << 30


def measure_groups(ir: IR) -> None:
    """Times the groups. From then on an `Estimator` and the plan use those times."""
    ir.decisions[MEASURED] = _measure(ir, ir.groups())


def _measure(ir: IR, groups: list[Group]) -> list[Seconds]:
    if len(ir.target._measuring.seconds) == len(groups):
        return list(ir.target._measuring.seconds)
    if ir.setting.device.type != ir.target.device:
        raise StagecutError(
            f"balance='measured' times blocks on {ir.target.device}, which this machine does not have. "
            "Use balance='compute'."
        )
    runs: list[list[Group]] = []
    for group in groups:
        if not (runs and group.no_cut):
            runs.append([])
        runs[-1].append(group)
    timed: dict[Hashable, Seconds] = {}
    seconds = []
    with forked_rng(ir.setting.device):
        bench = _Bench(ir)
        for run, piece in zip(runs, _as_pieces(ir, runs), strict=True):
            key = tuple(_signature(node) for group in run for node in group.nodes)
            try:
                timed[key] = timed.get(key) or bench.time(piece)
            except Exception as error:
                raise StagecutError(
                    f"balance='measured' could not run {run[0].path} on made-up values "
                    f"({type(error).__name__}: {error}). Use balance='compute'."
                ) from error
            costs = [group.cost.total + 1 for group in run]
            seconds += [Seconds(*(each * cost / sum(costs) for each in timed[key])) for cost in costs]
    return seconds


def _as_pieces(ir: IR, runs: list[list[Group]]) -> list[Piece]:
    placed = {node: info(node).piece for node in ir.graph.nodes}
    piece_stages, ir.piece_stages = ir.piece_stages, (0,) * len(runs)
    try:
        for piece, run in enumerate(runs):
            for node in (node for group in run for node in group.nodes):
                info(node).piece = piece
        return cut_into_pieces(ir, ir.with_loss)
    finally:
        ir.piece_stages = piece_stages
        for node, before in placed.items():
            info(node).piece = before


def _signature(node: fx.Node) -> Hashable:
    details = info(node)
    what = str(node.target) if node.op in ("call_function", "call_method") else details.origin.module_class
    return node.op, what, details.value, details.cost, details.context, len(details.overrides)


class _Bench:
    def __init__(self, ir: IR) -> None:
        setting, take_over = ir.setting, ir.target._measuring.weight_gradients
        self._ir, self._device = ir, setting.device
        self._fake_model = fake_model = ir.fake_model()
        self._model = fake_model.modules[""]
        #: Every place where the fake model holds each of its weightless tensors.
        self._slots: dict[int, list[tuple[dict[str, Any], str]]] = defaultdict(list)
        for module in fake_model.modules.values():
            for holder in _holders(module):
                for name, value in holder.items():
                    if id(value) in fake_model.names:
                        self._slots[id(value)].append((holder, name))
        # In a step, other groups push a group's weights out of the caches between its actions.
        is_large = sum(spec.nbytes for spec in setting.skeleton.parameters.values()) > _CACHE_BYTES
        self._cache_flush = torch.ones(is_large * _CACHE_BYTES // 4, dtype=torch.float32, device=self._device)
        transposed = setting.objective.conventions.transposed_linears()
        self._weight_gradients = take_over(transposed) if take_over else None
        self._environment = Environment(
            self._model, self._device, ir.overrides, weight_gradients=self._weight_gradients
        )
        install_overrides(self._environment)
        #: Without the runtime, the products that it puts off are left out, and priced like the forward's.
        self._left_out = set() if take_over else ir.overrides.split_weights(setting.skeleton)

    def time(self, piece: Piece) -> Seconds:
        sources, results = piece.inputs, piece.outputs
        with contextlib.ExitStack() as stack:
            weights = stack.enter_context(self._filled(piece))
            if self._weight_gradients:
                stack.enter_context(self._weight_gradients.enabled())
            context = self._ir.lowered.context
            run = Interpreter(piece.nodes, sources, results, self._environment, context)
            values = (spec.nbytes for node in (*sources, *results) for spec in specs(node))
            saved = sum(info(node).cost.saved_bytes for node in piece.nodes) + 2 * sum(values)
            fitting = min(_MOST_MICROBATCHES, max(1, int(_MOST_BYTES // (saved + 1))))
            count = fitting if self._device.type == "cuda" else 1
            rounds: list[Seconds] = []
            while len(rounds) <= _ROUNDS or (
                len(rounds) < _MOST_ROUNDS and sum(map(sum, rounds[1:])) < _SECONDS
            ):
                inputs = [[self._made_up(spec_of(node)) for node in sources] for _ in range(count)]
                rounds.append(self._round(run, inputs, weights))
        seconds = Seconds(*(statistics.median(each) / count for each in zip(*rounds[1:], strict=True)))
        costs = [info(node) for node in piece.nodes]
        left_out = sum(
            each.cost.weight_grad for each in costs if each.call and self._left_out & {*each.call.parameters}
        )
        share = left_out / (sum(each.cost.forward for each in costs) or 1)
        return seconds._replace(weight_grad=seconds.weight_grad + share * seconds.forward)

    def _round(
        self, run: Interpreter, inputs: list[list[torch.Tensor]], weights: list[torch.Tensor]
    ) -> Seconds:
        leaves = [each for each in itertools.chain(*inputs, weights) if each.requires_grad]
        copies = [[each.clone() for each in microbatch] for microbatch in inputs]
        start = self._cold_start()
        results = (each for microbatch in copies for each in run(*microbatch))
        roots = [each for each in results if isinstance(each, torch.Tensor) and each.requires_grad]
        forward = self._now() - start
        gradients = [torch.rand_like(root) for root in roots]
        start = self._cold_start()
        with (
            self._weight_gradients.deferred()
            if self._weight_gradients
            else contextlib.nullcontext() as pending
        ):
            if roots and leaves:
                torch.autograd.backward(roots, gradients, inputs=leaves)
        backward = self._now() - start
        if not pending:
            return Seconds(forward, backward, 0.0)
        start = self._cold_start()
        pending.run()
        return Seconds(forward, backward, self._now() - start)

    def _cold_start(self) -> float:
        self._cache_flush.sum()
        return self._now()

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    @contextlib.contextmanager
    def _filled(self, piece: Piece) -> Iterator[list[torch.Tensor]]:
        """Gives values to the piece's weights and buffers, and takes them away again."""
        values = [
            operator.attrgetter(str(node.target))(self._model)
            for node in piece.nodes
            if node.op == "get_attr"
        ]
        for node in piece.nodes:
            if node.op == "call_module":
                modules = self._fake_model.modules[str(node.target)].modules()
                values += [
                    value for each in modules for holder in _holders(each) for value in holder.values()
                ]
        fakes = {id(value): value for value in values if id(value) in self._slots}
        reals = {key: self._stand_in(fake) for key, fake in fakes.items()}
        try:
            self._install(reals)
            yield list(reals.values())
        finally:
            self._install(fakes)

    def _install(self, tensors: dict[int, torch.Tensor]) -> None:
        for key, tensor in tensors.items():
            for holder, name in self._slots[key]:
                holder[name] = tensor

    def _stand_in(self, fake: torch.Tensor) -> torch.Tensor:
        name, skeleton = self._fake_model.names[id(fake)], self._ir.setting.skeleton
        if name not in skeleton.parameters:
            live: torch.Tensor = operator.attrgetter(name)(skeleton.model)
            if not live.is_meta:
                return live.detach().to(fake.device, copy=True)
        values = self._made_up(TensorSpec(tuple(fake.shape), fake.dtype))
        if name not in skeleton.parameters:
            return values.abs_() if values.is_floating_point() else values
        return torch.nn.Parameter(values, fake.requires_grad and name not in self._left_out)

    def _made_up(self, spec: TensorSpec) -> torch.Tensor:
        """Whole numbers are 1, which serves as a token, a label and a mask."""
        device = spec.device_for(self._device)
        values = spec.from_memory_order(torch.ones(spec.stored_shape, dtype=spec.dtype, device=device))
        if spec.dtype.is_floating_point:
            values.uniform_(-0.1, 0.1)
        return values.detach().requires_grad_(spec.requires_grad)


def _holders(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    return parameters_of(module), buffers_of(module), vars(module)
