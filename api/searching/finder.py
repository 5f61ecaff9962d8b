"""`search`: screens all layouts, compiles the most promising ones, and ranks those by their own plans."""

import contextlib
import inspect
import math
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

from torch import nn

from stagecut.compiler import StagecutError, near_matches, short_bytes
from stagecut.compiler.errors import BudgetError, PassError
from stagecut.compiler.hardware.cluster import Cluster
from stagecut.compiler.model.objective import plain_batch
from stagecut.compiler.program import Program
from stagecut.compiler.rewrite.pass_manager import PassLike
from stagecut.compiler.target import Target
from stagecut.compiling import compile
from stagecut.passes.stage_assignment.budget import parse_bytes
from stagecut.searching.choices import Batches, Choice, Fixed, first_passes
from stagecut.searching.screening import WANTED, Question, Screening

#: How many layouts may turn out not to fit before the search gives up.
_MOST_MISSES = 6
#: The most times that the nodes are doubled, in looking for a cluster that would do.
_MOST_DOUBLINGS = 10


class Found(NamedTuple):
    choice: Choice
    program: Program

    @property
    def seconds(self) -> float:
        return self.program.plan._prediction.seconds


class Findings(NamedTuple):
    #: The fastest first.
    layouts: list[Found]
    budget: int
    #: Why passes ruled layouts out.
    refusals: list[str]


def search(
    model: nn.Module,
    *,
    cluster: Cluster,
    example: Any,
    global_batch: int,
    passes: Sequence[PassLike] | None = None,
    precision: str | None = "auto",
    optimizer: str = "adamw",
    memory: int | str | None = None,
    **options: Any,
) -> list[Program]:
    """Up to five layouts that fit the cluster, the fastest first, for steps of `global_batch` rows.

    `example` is a microbatch, whose rows are repeated as needed. `passes` are those that every layout has.
    `precision` is bf16 on GPUs by default. `memory` is the most for one rank, by default what the cluster's
    GPU leaves for tensors. These keywords fix a choice: `stages`, `replicas`, `tensor`, `sequence`,
    `context`, `experts`, `zero`, `rows`, `microbatches`, `schedule`, `chunks`, `fused_loss`,
    `offload_optimizer` and `offload_activations`. Any other, such as `loss`, goes to `compile`.
    """
    options |= {"passes": passes, "precision": precision, "optimizer": optimizer, "memory": memory}
    return [each.program for each in find(model, cluster, example, global_batch, **options).layouts]


def find(
    model: nn.Module,
    cluster: Cluster,
    example: Any,
    global_batch: int,
    *,
    passes: Sequence[PassLike] | None,
    precision: str | None,
    optimizer: str,
    memory: int | str | None,
    **options: Any,
) -> Findings:
    if not isinstance(cluster, Cluster):
        raise StagecutError(f"cluster={cluster!r} is not valid. Give a stagecut.Cluster(...).")
    choices = [each.name for each in fields(Fixed)]
    forwarded = inspect.signature(compile).parameters.keys() - {"model", "passes", "example", "target"}
    for name in options.keys() - {*choices, *forwarded}:
        raise StagecutError(f"search has no option {name!r}. {near_matches(name, [*choices, *forwarded], 2)}")
    fixed = Fixed(**{name: options.pop(name) for name in choices if name in options})
    if precision == "auto":
        precision = "bf16" if cluster.device == "cuda" else None
    job: dict[str, Any] = {"precision": precision, "optimizer": optimizer}
    Target(**job)
    budget = cluster.machine.usable_memory if memory is None else parse_bytes("memory", memory)
    batches = Batches(plain_batch(example, "example"), global_batch)
    question = Question(model, cluster, batches, fixed, tuple(first_passes(passes)), budget, job, options)
    screening = Screening(question)
    if not (found := _finalists(question, screening, WANTED)):
        raise StagecutError(f"{_why_none(question, screening)} {_nearest_change(question)}")
    found.sort(key=lambda each: each.seconds)
    found[0] = _polished(question, found)
    return Findings(found, budget, list(dict.fromkeys(screening.refusals)))


def _finalists(question: Question, screening: Screening, wanted: int) -> list[Found]:
    """The best of each mesh, since those differ most. If there are too few, also their second best."""
    pending, misses = sorted(screening.seconds, key=screening.seconds.__getitem__), 0
    found: list[Found] = []
    meshes: list[tuple[int, ...]] = []
    while pending and len(found) < wanted and misses < _MOST_MISSES:
        choice = min(pending, key=lambda each: meshes.count(each.mesh))
        pending.remove(choice)
        try:
            found.append(Found(choice, question.compiled(choice, question.budget)))
            meshes.append(choice.mesh)
        except PassError as error:
            misses += 1
            # Its like would miss as narrowly.
            pending = [
                each
                for each in pending
                if each._replace(zero=0) != choice._replace(zero=0) or each.zero > choice.zero
            ]
            if not isinstance(error, BudgetError):
                screening.refusals.append(str(error))
    return found


def _polished(question: Question, found: list[Found]) -> Found:
    """Tries what the screening cannot tell: how products' rates change with rows, and the plainer passes."""
    best, fixed, seen = found[0], question.fixed, {each.choice for each in found}
    counts = question.batches.row_counts(best.choice.replicas, fixed)
    changes: list[dict[str, Any]] = [
        {"rows": rows, "microbatches": best.choice.rows * best.choice.microbatches // rows}
        for rows in counts[counts.index(best.choice.rows) + 1 :][:1]
    ]
    changes += [{name: False} for name in ("fused_loss", "sequence") if getattr(fixed, name) is None]
    for change in changes:
        if (choice := best.choice._replace(**change)) not in seen:
            seen.add(choice)
            with contextlib.suppress(PassError):
                other = Found(choice, question.compiled(choice, question.budget))
                best = other if other.seconds <= best.seconds else best
    return best


def _why_none(question: Question, screening: Screening) -> str:
    cluster, given = question.cluster, ", ".join(f"{k}={v!r}" for k, v in question.fixed.given().items())
    machines = f"{cluster.nodes} x {cluster.gpus_per_node} {cluster.name}"
    start = f"No layout{f' with {given}' * bool(given)} fits {machines}"
    if screening.least_peak < math.inf:
        needed, budget = map(short_bytes, (max(screening.least_peak, question.budget), question.budget))
        return f"{start}: the leanest needs at least {needed} on a rank, which has {budget}."
    if screening.refusals:
        return f"{start}. {screening.refusals[0]}"
    return (
        f"{start}: stages x replicas x context x tensor must be {cluster.world_size}, with a block for each "
        f"stage, and replicas x microbatches x rows must be {question.batches.global_batch}."
    )


def _nearest_change(question: Question) -> str:
    for change, other in _changes(question):
        for found in _finalists(other, Screening(other), 1):
            return f"The nearest change that fits is {change}, which gives {found.choice}."
    return "Neither freeing an option nor more nodes would do. Use shorter rows, or a GPU with more memory."


def _changes(question: Question) -> Iterator[tuple[str, Question]]:
    """The cheapest first."""
    cluster, given = question.cluster, question.fixed.given()
    for name in given:
        yield f"to leave {name} open", replace(question, fixed=replace(question.fixed, **{name: None}))
    if len(given) > 1:
        yield "to leave all those options open", replace(question, fixed=Fixed())
    if question.budget < (usable := cluster.machine.usable_memory):
        yield f"to use the GPU's {short_bytes(usable)}", replace(question, budget=usable)
    for nodes in (cluster.nodes << doublings for doublings in range(1, _MOST_DOUBLINGS + 1)):
        larger = replace(question, cluster=Cluster._of(cluster.machine, nodes), fixed=Fixed())
        yield f"{nodes} nodes{', with the options open' * bool(given)}", larger
