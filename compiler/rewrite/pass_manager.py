"""Runs a list of passes in order, checking the list first and the IR after each."""

import abc
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from stagecut.compiler.errors import BudgetError, PassError, StagecutError
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.ir.well_formed import verify_structure
from stagecut.compiler.rewrite.host_reads import mirror_sources
from stagecut.compiler.rewrite.verifier import verify_axes, verify_placement, verify_values

#: Called with the name of each finished pass, the IR and the seconds that the pass took.
Observer = Callable[[str, IR, float], None]
_GIVEN_BY = {
    "leaves": "LeafFusion()",
    "groups": "BlockGrouping()",
    "experts": "ExpertPartition(...)",
    "stages": "StageAssignment(...)",
}


class Pass(abc.ABC):
    """Edits the IR in place. It runs again for each shape, mode or target, so it must be deterministic."""

    #: Facts that an earlier pass must give, that this one gives, and that no earlier one may give.
    needs: ClassVar[tuple[str, ...]] = ()
    gives: ClassVar[tuple[str, ...]] = ()
    precedes: ClassVar[tuple[str, ...]] = ()
    #: It waits for the later passes that give these facts.
    follows: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def run(self, ir: IR) -> None: ...


PassLike = Pass | Callable[[IR], Any]


def pass_name(each: object) -> str:
    return str(getattr(each, "__name__", type(each).__name__))


def in_running_order(passes: Sequence[PassLike]) -> list[PassLike]:
    """As written, but a pass that `follows` a fact comes after the last one that gives it."""

    def turn(position: int, waiting: tuple[int, ...] = ()) -> tuple[int, ...]:
        if position in waiting:
            names = " and ".join(pass_name(passes[at]) for at in waiting[waiting.index(position) :])
            raise PassError(f"{names} wait for each other. Take a fact out of one's `follows`.")
        awaited = set(getattr(passes[position], "follows", ()))
        givers = [at for at, each in enumerate(passes) if awaited.intersection(getattr(each, "gives", ()))]
        last = max((turn(at, (*waiting, position)) for at in givers if at != position), default=())
        return max((*last, position), (position,))

    return [passes[position] for position in sorted(range(len(passes)), key=turn)]


def check_passes(passes: Sequence[PassLike]) -> None:
    given: dict[str, str] = {}
    for each in in_running_order(passes):
        name = pass_name(each)
        if isinstance(each, type):
            raise PassError(f"passes holds the class {name}. Pass an instance: {name}().")
        if not isinstance(each, Pass) and not callable(each):
            raise PassError(f"passes holds {each!r}. A pass is a stagecut.Pass or a function of the IR.")
        for fact in getattr(each, "needs", ()):
            if fact not in given:
                later = [pass_name(other) for other in passes if fact in getattr(other, "gives", ())]
                giver = later[0] if later else _GIVEN_BY.get(fact, "a pass that gives it")
                raise PassError(
                    f"{name} needs {fact!r}, which no pass before it gives. Put {giver} before it."
                )
        for fact in getattr(each, "precedes", ()):
            if fact in given:
                fix = "List it once." if given[fact] == name else f"Move it before {given[fact]}."
                raise PassError(f"{name} cannot run after {given[fact]}. {fix}")
        given.update(dict.fromkeys(getattr(each, "gives", ()), name))


def run_passes(ir: IR, passes: Sequence[PassLike], observer: Observer | None = None) -> None:
    """Stops after a pass that asks for other modules, since the model must then be lowered again."""
    for position, each in enumerate(in_running_order(passes)):
        name, start = pass_name(each), time.perf_counter()
        ir.inference.author, ir.substitutions.author = name, position
        try:
            result = each.run(ir) if isinstance(each, Pass) else each(ir)  # type: ignore[func-returns-value]
        except Exception as error:
            if ir.substitutions.pending:  # It went on to use a module that is not in place yet.
                return
            if isinstance(error, StagecutError):
                kind = BudgetError if isinstance(error, BudgetError) else PassError
                raise kind(f"{name}: {error}") from error
            raise PassError(f"The pass {name} raised {type(error).__name__}: {error}") from error
        if ir.substitutions.pending:
            return
        if result is not None and result is not ir and result is not ir.graph:
            raise PassError(
                f"The pass {name} returned a {type(result).__name__}. Edit `ir` in place instead, or "
                "run a pass that takes a GraphModule as stagecut.FxPass(...)."
            )
        try:
            verify_structure(ir.graph, ir.modules, ir.lowered.graph)
            ir.inference.refresh(ir.graph)
            verify_values(ir)
            verify_placement(ir)
        except StagecutError as error:
            raise PassError(f"The pass {name} left a broken IR: {error}") from error
        if observer:
            observer(name, ir, time.perf_counter() - start)
    for note in ir.overrides.settle(ir.graph, ir.lowered.graph, ir.setting.skeleton):
        ir.note(note)
    verify_axes(ir)
    mirror_sources(ir)
