"""Keeps the programs for the shapes and modes that have been seen."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import fx

from stagecut.compiler.dataflow import Flow
from stagecut.compiler.interpreter import Interpreter, Weights
from stagecut.compiler.ir import IR
from stagecut.compiler.lowering.recipes import Guard, guards_hold
from stagecut.compiler.lowering.targets import Targets
from stagecut.compiler.nodes import Context, TensorSpec, info
from stagecut.compiler.pieces import Piece, links_between, spec_of
from stagecut.compiler.program import Compilation
from stagecut.compiler.schedules import Link
from stagecut.compiler.selectors import ancestors
from stagecut.runtime.batches import Microbatch, digest
from stagecut.runtime.mesh import Mesh
from stagecut.runtime.settings import Settings

_MAX_SIGNATURES = 256
_MAX_BRANCHES = 16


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


class Variants:
    def __init__(self, compilation: Compilation, mesh: Mesh, weights: Weights) -> None:
        self._compilation, self._mesh, self._weights = compilation, mesh, weights
        self._cache: dict[Hashable, list[Variant]] = {}
        self._modules = list(compilation.skeleton.modules.values())
        self._settings = Settings(
            compilation.skeleton.modules[path] for path in sorted(_inlined_paths(compilation.ir))
        )

    def mode(self) -> Hashable:
        """All that lowering may have read from the model and built into the graph."""
        return (
            Context.current(self._mesh.device.type),
            tuple(
                [(each.training, *each._forward_hooks, *each._forward_pre_hooks) for each in self._modules]
            ),
            self._settings.snapshot(),
        )

    def find(self, microbatch: Microbatch, with_loss: bool, mode: Hashable) -> Variant | None:
        branches = self._branches(microbatch, with_loss, mode)
        return next((each for each in branches if guards_hold(each.guards, microbatch.tensors)), None)

    def find_or_build(self, microbatch: Microbatch, with_loss: bool, mode: Hashable) -> Variant:
        variant = self.find(microbatch, with_loss, mode)
        if variant is None:
            variant = self._build(microbatch.value, with_loss)
            branches = self._branches(microbatch, with_loss, mode)
            branches[:] = [variant, *branches[: _MAX_BRANCHES - 1]]
        return variant

    def _branches(self, microbatch: Microbatch, with_loss: bool, mode: Hashable) -> list[Variant]:
        """The programs for this signature. They differ in how the glue branched on the batch's values."""
        key = (mode, self._compilation.skeleton.frozen, with_loss, microbatch.signature)
        branches = self._cache[key] = self._cache.pop(key, [])
        if len(self._cache) > _MAX_SIGNATURES:
            del self._cache[next(iter(self._cache))]
        return branches

    def _build(self, microbatch: Any, with_loss: bool) -> Variant:
        ir, pieces = self._compilation.variant(microbatch, with_loss)
        interpreters = {
            piece.index: Interpreter(
                piece.nodes,
                [*piece.batch.values(), *(node for nodes in piece.receives.values() for node in nodes)],
                [*(node for nodes in piece.sends.values() for node in nodes), *piece.results],
                self._compilation.model,
                self._mesh.device,
                ir.lowered.context,
                (self._weights, piece.index),
                piece.invariant,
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
        modes = [module.training for module in self._modules]
        lowered = ir.lowered
        return Variant(
            pieces,
            interpreters,
            links_between(pieces),
            crossing,
            lowered.guards,
            lowered.targets,
            lowered.output_layout,
            Flow(ir.graph).changed_state,
            digest((crossing, origins, modes)),
        )


def _inlined_paths(ir: IR) -> set[str]:
    """The modules whose forward does not run at run time, because the graph does its work."""

    def called(graph: fx.Graph) -> Iterable[str]:
        for node in graph.find_nodes(op="call_module"):
            yield str(node.target)
            call = info(node).call
            if call and call.as_graph:
                yield f"{node.target}."
                yield from called(call.body)

    opened = {
        scope.target for node in ir.graph.nodes for scope in info(node).scopes if scope.op == "call_module"
    }
    return (opened | ancestors(called(ir.graph))) & ir.modules.keys()
