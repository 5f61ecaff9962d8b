"""A compiled model: its plan, and the means to compile it again for another shape or job."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from stagecut.compiler.errors import PassError, StagecutError, fix_for
from stagecut.compiler.graph.nodes import is_under
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.ir.overrides import is_rewritten
from stagecut.compiler.ir.pinned import Pinned
from stagecut.compiler.ir.rounding import has_mixed_products, lower_with_precision
from stagecut.compiler.ir.substitutions import Substitutions
from stagecut.compiler.lowering.lower import Setting, collector_paused, lower
from stagecut.compiler.lowering.script import Lessons
from stagecut.compiler.lowering.unobserved import unobserved
from stagecut.compiler.model.axes import added
from stagecut.compiler.model.blocks import count_calls
from stagecut.compiler.model.layouts import Zero
from stagecut.compiler.model.objective import Objective
from stagecut.compiler.model.skeleton import Skeleton
from stagecut.compiler.partition.pieces import Piece, cut_into_pieces, links_between
from stagecut.compiler.partition.placing import place, units_of
from stagecut.compiler.partition.unregistered import refuse_parted_gradients, refuse_parted_views
from stagecut.compiler.plan.plan import Plan, untraceable_modules
from stagecut.compiler.plan.text import one_line
from stagecut.compiler.private.modules import has_hooks
from stagecut.compiler.rewrite.pass_manager import (
    Observer,
    PassLike,
    check_passes,
    in_running_order,
    pass_name,
    run_passes,
)
from stagecut.compiler.target import Target

_SPARE_RESTARTS = 8


class _WorthOpening(Exception):
    """The model could be cut, but only around blocks that draw from one generator."""


class Compilation:
    def __init__(
        self,
        model: nn.Module,
        passes: Sequence[PassLike],
        objective: Objective,
        example: Any,
        assumed: bool,
        target: Target,
        observer: Observer | None = None,
        earlier: "Compilation | None" = None,
    ) -> None:
        check_passes(passes)
        self.model, self.passes, self.objective = model, tuple(passes), objective
        self.example, self.assumed, self.target = example, assumed, target
        self._substitutions: Substitutions = Substitutions(earlier._substitutions if earlier else None)
        self._traced: dict[Any, Any] = earlier._traced if earlier else {}
        self.lessons = Lessons()
        for _ in range(len(passes) + _SPARE_RESTARTS):
            with self.substituted(), _compiling(with_grad=True):
                self._opening_state_if_refused(functools.partial(self._compile, observer))
            if not self._substitutions.pending:
                break
        else:
            name = pass_name(in_running_order(passes)[self._substitutions.author])
            raise PassError(f"{name} adds other modules every time it runs. Give them fixed paths.")
        self._substitutions.closed = True

    def _opening_state_if_refused(self, attempt: Callable[[], Any]) -> Any:
        """Code that changes Python state is surest to be right if left whole, so only a cut opens it."""
        try:
            return attempt()
        except _WorthOpening:
            pass
        except StagecutError:
            if self.lessons.opens_state or not self.lessons.closed_state:
                raise
        self.lessons.opens_state = True
        self.lessons.whole.clear()
        self.lessons.studied.clear()
        self.lessons.rehearsed.clear()
        self.lessons.cached.clear()
        self.lessons.fillers.clear()
        return attempt()

    def _compile(self, observer: Observer | None) -> None:
        model, objective, target, start = self.model, self.objective, self.target, time.perf_counter()
        self.skeleton = Skeleton(model, objective.conventions.libraries())
        setting = Setting(
            self.skeleton,
            objective,
            _tracing_device(target),
            self._compute_dtypes(),
            priced_for=target.machine,
            moves_attributes=True,
            lessons=self.lessons,
            traced=self._traced,
        )
        lowered, setting, kept = lower_with_precision(setting, self.example)
        self.ir = IR(lowered, setting, target, assumed=self.assumed, substitutions=self._substitutions)
        if kept:
            self.ir.note(f"{len(kept)} weight(s) stay in fp32, as the model needs: {min(kept)} is one.")
        if has_mixed_products(lowered.graph):
            self.ir.note("The model multiplies bf16 with fp32, so the operands of those products are cast.")
        if observer:
            observer("lowering", self.ir, time.perf_counter() - start)
        run_passes(self.ir, self.passes, observer)
        if self._substitutions.pending:
            return
        if self.lessons.ties_leaves and not self.lessons.opens_state and max(self.ir.piece_stages):
            raise _WorthOpening
        pieces = cut_into_pieces(self.ir, self.ir.with_loss)
        self.placement = place(self.ir, pieces)
        self._note_unused_blocks()
        if lowered.metrics:
            self.ir.note(f"metrics: {', '.join(lowered.metrics)}")
        self.plan = Plan(self.ir, pieces, self.placement)
        self.costs, self.links = self.plan._costs, links_between(pieces)
        groups = {group.key: group.piece for group in self.ir.groups()}
        groups = self._skipped_blocks({path.rpartition(".")[0] for path, _ in groups}) | groups
        self._pinned = Pinned(
            self.ir.piece_stages,
            groups,
            self.ir.schedule,
            self.ir.decisions,
            self.ir.overrides,
            self.placement.layouts,
        )
        self._setting = replace(setting, whole=untraceable_modules(self.ir), moves_attributes=False)

    def _skipped_blocks(self, stacks: set[str]) -> dict[tuple[str, int], int]:
        """A block that the example skips, as layer drop does, runs in the piece that has its weights."""
        piece_of = {name: unit.piece for unit in self.placement.units for name in unit.parameters}
        called = count_calls(self.ir.lowered.graph)
        return {
            (path, 0): piece_of[name]
            for path in self.ir.repeated_blocks()
            if not called[path] and path.rpartition(".")[0] in stacks
            for name in self.skeleton.parameters_under(path)[:1]
        }

    def _note_unused_blocks(self) -> None:
        called = count_calls(self.ir.lowered.graph)
        whole = untraceable_modules(self.ir)
        unused = [path for path in self.ir.repeated_blocks() if not called[path]]
        if unused := [path for path in unused if not any(is_under(path, each) for each in whole)]:
            self.ir.note(
                f"The example does not run {len(unused)} block(s), such as {unused[0]}. They are not "
                "balanced, and a batch that runs them may be refused: pass an example= with every input."
            )

    def for_target(self, target: Target, example: Any) -> "Compilation":
        return Compilation(self.model, self.passes, self.objective, example, self.assumed, target, None, self)

    def substituted(self) -> AbstractContextManager[None]:
        """Within it, the model holds the modules that passes replaced or added."""
        return self._substitutions.applied(self.model)

    def install(self) -> None:
        """Gives the model those modules for good."""
        self._substitutions.install(self.model)

    def check_fits(self) -> None:
        """Refuses a world size that the stages and the axes do not fit."""
        self.ir.mesh_shape(self.placement.stages).require_fit(self.target.world_size)

    def variant(self, microbatch: Any, with_loss: bool) -> tuple[IR, list[Piece]]:
        """The program for this microbatch in the current modes, with every weight where it is."""
        return self._opening_state_if_refused(functools.partial(self._variant, microbatch, with_loss))  # type: ignore[no-any-return]

    def _variant(self, microbatch: Any, with_loss: bool) -> tuple[IR, list[Piece]]:
        with _compiling(torch.is_grad_enabled()):
            lowered = lower(self._setting, microbatch, with_loss)
            if with_loss and lowered.no_loss:
                raise StagecutError(lowered.no_loss)
            ir = IR(
                lowered,
                self._setting,
                self.target,
                assumed=self.assumed,
                pinned=self._pinned,
                with_loss=with_loss,
                substitutions=self._substitutions,
            )
            self._refuse_new_leaves(ir)
            run_passes(ir, self.passes)
        pieces = cut_into_pieces(ir, with_loss)
        for unit in units_of(pieces).values():
            stage = self.placement.piece_stages[unit.piece]
            if not all(stage in self.placement.holders[name] for name in unit.parameters):
                raise StagecutError(
                    f"This batch runs {unit.name.partition(':')[2] or 'the model'} in piece {unit.piece}, "
                    "which the plan did not foresee, and weights cannot move now. Compile with an example= "
                    "that has the same inputs as this batch, and passes that treat every shape alike. If a "
                    "term that reads weights starts late, compute it from the start, with a factor of zero."
                )
        self._require_same_layouts(ir, pieces)
        self._refuse_writes_to_copies(ir)
        refuse_parted_views(ir)
        if (ranks := self.target.world_size or 1) > 1:
            refuse_parted_gradients(ir, pieces, ranks > self.placement.stages)
        if ir.piece_stages != self._pinned.piece_stages:
            raise StagecutError(
                "The passes chose other stages for this batch. They must treat every shape alike."
            )
        return ir, pieces

    def _require_same_layouts(self, ir: IR, pieces: list[Piece]) -> None:
        if not set(added(ir.axes)) <= set(self.placement.axes):
            raise StagecutError(
                "The passes added other axes for this batch. They must treat every shape alike."
            )
        for name in (name for unit in units_of(pieces).values() for name in unit.parameters):
            new, old = ir.layouts[name], self.placement.layouts[name]
            trains = ir.lowered.context.grad and self.skeleton.is_trainable(name)
            if set(new.sliced) != set(old.sliced) or (trains and set(new.summed) != set(old.summed)):
                raise StagecutError(
                    f"The passes gave {name} another layout for this batch, and weights cannot move now. "
                    "They must shard it, and sum its gradient, alike for every shape and mode."
                )

    def _zero(self) -> Zero:
        return Zero.of(self.target.zero, self.ir.mesh_shape(self.placement.stages).zero_ranks)

    def _refuse_writes_to_copies(self, ir: IR) -> None:
        zero = self._zero()
        for name in sorted(self.lessons.switched & self.skeleton.parameters.keys()) if zero.weights else ():
            raise StagecutError(
                f"The model switches requires_grad of {name} in forward, but with ZeRO-3 a call has only a "
                "copy of it. Do that between steps, or use ZeRO-2."
            )
        for name, what in ir.lowered.script.held_weights.items() if zero.weights else ():
            raise StagecutError(
                f"With ZeRO-3, {name} is whole only for the length of a call, but the model {what}, or "
                "ZeRO-2."
            )
        for name, source in ir.lowered.script.addressed_weights.items() if zero.optimizer else ():
            raise StagecutError(
                f"The model reads {name} at an offset in its storage ({source}), but with ZeRO weights "
                "share one. Slice the weight instead, and call `as_strided` without an offset."
            )
        for name, source in ir.lowered.script.written_weights.items():
            has_master = zero.optimizer or self.placement.layouts[name].cast == torch.bfloat16
            if zero.weights or (has_master and self.skeleton.is_trainable(name)):
                raise StagecutError(
                    f"The model wrote to its parameter {name}, or set a hook on it ({source}), but with "
                    "ZeRO or bf16 a step has only a copy of it. Do that between steps."
                )

    def _refuse_new_leaves(self, ir: IR) -> None:
        zero = self._zero()
        for path, reason in untraceable_modules(ir).items():
            if has_hooks(self.skeleton.modules[path]) and is_rewritten(self.ir.graph, path):
                raise StagecutError(
                    f"A pass has rewritten {path}, but with its new hook it must run its own forward: "
                    f"{reason}. Remove the hook, or use a forward hook that returns nothing and reads only "
                    "its arguments."
                )
            inside = {piece for (group, _), piece in self._pinned.pieces.items() if is_under(group, path)}
            is_divided = any(group != path and is_under(group, path) for group, _ in self._pinned.pieces)
            if len(inside) > 1 or (is_divided and zero.gradients):
                raise StagecutError(
                    f"{path or 'The model'} must now run as one leaf, because {reason}, but the plan has "
                    f"divided it. {fix_for(reason)} Or use one stage and ZeRO-0 or 1."
                )

    def _compute_dtypes(self) -> dict[str, torch.dtype]:
        if self.target.precision is None:
            return {}
        kept = self.objective.conventions.kept_in_fp32(self.model)
        # A quantised weight's floats only store its bits.
        packed = {name for name, each in self.model.named_parameters() if hasattr(each, "quant_state")}
        return {
            name: torch.float32 if name in kept else torch.bfloat16
            for name, spec in self.skeleton.parameters.items()
            if spec.dtype.is_floating_point and name not in packed
        }


@contextmanager
def _compiling(with_grad: bool) -> Iterator[None]:
    with torch.inference_mode(False), torch.set_grad_enabled(with_grad), collector_paused(), unobserved():
        yield


def _tracing_device(target: Target) -> torch.device:
    if target.device == "cuda" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


class Program:
    """What `compile` returns. `plan` says how the model is cut, and `ir` is the graph after the last pass."""

    def __init__(self, compilation: Compilation) -> None:
        self._compilation = compilation
        self.plan = compilation.plan
        self.ir = compilation.ir

    def __repr__(self) -> str:
        return f"<Program for {one_line(self.plan._data)}>"
