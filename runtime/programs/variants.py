"""Keeps the programs for the shapes and modes that have been seen."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from stagecut.compiler.collectives.traffic import by_caller, order_by_axis
from stagecut.compiler.execution.environment import Environment
from stagecut.compiler.execution.interpreter import Interpreter, Weights
from stagecut.compiler.graph.dataflow import Flow
from stagecut.compiler.graph.nodes import Context, TensorSpec, info, join_path
from stagecut.compiler.graph.state_names import kind_of
from stagecut.compiler.lowering.expressions import Guard
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.lowering.script import Script
from stagecut.compiler.lowering.targets import Targets
from stagecut.compiler.model.former_weights import refuse_tables_by_identity
from stagecut.compiler.model.placement import Unit
from stagecut.compiler.partition.pieces import Piece, links_between, spec_of
from stagecut.compiler.partition.placing import unit_calls
from stagecut.compiler.private.dispatch import no_subclass_torch_function
from stagecut.compiler.private.modules import buffers_of
from stagecut.compiler.program import Compilation
from stagecut.compiler.schedules import Link
from stagecut.compiler.structure import GIVEN
from stagecut.runtime.batches import Microbatch, digest
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.programs.checks import Check
from stagecut.runtime.programs.edits import Edits
from stagecut.runtime.programs.lasting_tensors import tensors_of
from stagecut.runtime.programs.own_collectives import require_groups_of_replicas
from stagecut.runtime.programs.recurrence import Recurrence
from stagecut.runtime.programs.state_uses import Homes

_MAX_SIGNATURES = 256
_MAX_BRANCHES = 32


@dataclass(eq=False)
class Variant:
    pieces: list[Piece]
    #: For this rank's pieces. Each takes the batch's tensors, then what it receives; it returns
    #: what it sends, then its results.
    interpreters: dict[int, Interpreter]
    links: tuple[Link, ...]
    #: What crosses between two pieces, by their numbers and whether it is the gradients.
    crossing: dict[tuple[int, int, bool], list[TensorSpec]]
    guards: tuple[Guard, ...]
    targets: Targets | None
    output_layout: Any
    #: Buffers and attributes that a forward pass changes.
    state: tuple[str, ...]
    #: Equal on ranks that agree on what crosses between them.
    digest: int
    check: Check
    #: The units that it calls, in order.
    route: tuple[Unit, ...]
    route_digest: int
    #: By axis, the collectives of a forward pass, and a digest of those.
    collectives: dict[str, list[str]]
    collective_digests: dict[str, int]
    #: The part of `state` that this rank changes, and whether any rank may write to a lasting tensor.
    state_here: frozenset[str]
    may_write_tensors: bool
    #: Whether it has any metric.
    reports: bool
    #: Within it, Python state is as this microbatch's forward pass left it.
    in_backward: Callable[[], AbstractContextManager[None]] = nullcontext
    #: What its microbatch's Python has given.
    values: Mapping[Any, Any] = field(default_factory=dict)

    @property
    def result_specs(self) -> list[TensorSpec]:
        return [spec_of(node) for node in self.pieces[-1].results]

    def given(self, values: Mapping[Any, Any]) -> "Variant":
        """The same, for a microbatch that has these values too."""
        interpreters = {index: each.given(values) for index, each in self.interpreters.items()}
        return replace(self, interpreters=interpreters, values={**self.values, **values})

    def count_targets(self, batch: Sequence[torch.Tensor]) -> float | None:
        token = GIVEN.set(self.values)
        try:
            return self.targets.count(batch) if self.targets else None
        finally:
            GIVEN.reset(token)


class Variants:
    def __init__(
        self, compilation: Compilation, mesh: Mesh, weights: Weights, environment: Environment
    ) -> None:
        self._compilation, self._mesh, self._weights = compilation, mesh, weights
        self._environment = environment
        self._cache: dict[Any, list[Variant]] = {}
        self._edits = Edits(
            compilation.skeleton, {name for name, each in compilation.placement.layouts.items() if each.cast}
        )
        self.lessons, self.authors = compilation.lessons, compilation.skeleton.authors
        self.homes = Homes(compilation.placement.piece_stages)
        self.recurrence = Recurrence()
        self.has_peers = self._mesh.world_size > self._mesh.replicas
        self.has_replicas = self._mesh.replicas > 1

    def mode(self) -> Hashable:
        """What decides how the blocks were lowered, and so what no rehearsal sees."""
        with no_subclass_torch_function():  # It looks at every weight, also those of other ranks.
            if self._edits.follow():
                self.forget()
            return Context.current(self._mesh.device.type), self._edits.settings()

    def key(self, microbatch: Microbatch, with_loss: bool, mode: Hashable) -> Hashable:
        return mode, self._compilation.skeleton.frozen, with_loss, microbatch.signature

    def branches(self, key: Hashable) -> list[Variant]:
        """The programs for one key, latest first. They differ in the way that the Python took."""
        branches = self._cache[key] = self._cache.pop(key, [])
        if len(self._cache) > _MAX_SIGNATURES:
            del self._cache[next(iter(self._cache))]
        del branches[_MAX_BRANCHES:]
        return branches

    def has_seen(self, microbatch: Microbatch) -> bool:
        return any(key[-1] == microbatch.signature and found for key, found in self._cache.items())

    def forget(self) -> None:
        self._cache.clear()

    def build(self, microbatch: Any, with_loss: bool) -> Variant:
        ir, pieces = self._compilation.variant(microbatch, with_loss)
        interpreters = {
            piece.index: Interpreter(
                piece.nodes,
                piece.inputs,
                piece.outputs,
                self._environment,
                ir.lowered.context,
                (self._weights, piece.index),
                piece.invariant,
                piece.copies,
            )
            for piece in pieces
            if ir.piece_stages[piece.index] in self._mesh.local_stages
        }
        sends = [(piece.index, target, nodes) for piece in pieces for target, nodes in piece.sends.items()]
        crossing = {
            (source, target, backward): [
                spec for spec in map(spec_of, nodes) if spec.requires_grad or not backward
            ]
            for source, target, nodes in sends
            for backward in (False, True)
        }
        origins = [info(node).origin.path for _, _, nodes in sends for node in nodes]
        modes = [module.training for module in self._compilation.skeleton.modules.values()]
        lowered, check = ir.lowered, Check(ir, pieces, self._weights.divides.optimizer, self._mesh.alone)
        script = lowered.script
        outermost = [line for line in script.calls() if line.parent is None]
        refuse_tables_by_identity(script.modules[""], Reach.of_all(outermost, script).keys())
        require_groups_of_replicas(script.collectives, self._mesh)
        if self.has_peers:
            self.homes.require_same(check.uses)
        nodes = (node for piece in pieces for node in piece.nodes)
        collectives = order_by_axis(nodes, by_caller(self._compilation.placement.experts))
        return Variant(
            pieces,
            interpreters,
            links_between(pieces),
            crossing,
            lowered.guards,
            lowered.targets,
            lowered.output_layout,
            state := Flow(ir.graph).changed_state,
            digest((crossing, origins, modes, check.shape_digest())),
            check,
            route := tuple(unit_calls(pieces)),
            digest(route),
            collectives,
            {axis: digest(made) for axis, made in collectives.items()},
            frozenset(
                name for at in interpreters for node in pieces[at].nodes for name in info(node).effects.state
            ),
            _may_write_tensors(ir.lowered.script, state),
            bool(ir.reported),
        )


def _may_write_tensors(script: Script, state: tuple[str, ...]) -> bool:
    """As the graph does, or as code might that lowering has not seen run."""
    leaves = [line for line in script.calls() if line.call.opaque]
    if any(line.kind == "module" and [*script.modules[line.target].buffers()] for line in leaves):
        return True
    has_unseen_code = any(line.call.all_names for line in leaves)
    has_unseen_code = has_unseen_code or Reach.of_backward(script.in_backward, script).has_code
    if not (has_unseen_code or state):
        return False
    names = {join_path(path, key) for path, key, _ in tensors_of(script.modules)}
    is_written = any(name in names or kind_of(name) == "tensor" for name in state)
    is_written = is_written or (
        "kept" in map(kind_of, state) and any(each.rpartition(".")[2] in script.written for each in names)
    )
    return is_written or bool(has_unseen_code and (names or any(map(buffers_of, script.modules.values()))))
