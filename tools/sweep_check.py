"""Trains one architecture with stagecut, and compares it with the untouched model."""

import copy
import functools
import gc
import math
import os
import re
import traceback
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import stagecut as sc
from stagecut.passes import (
    BlockGrouping,
    ContextParallel,
    ExpertPartition,
    FuseKernels,
    LeafFusion,
    StageAssignment,
    TensorParallel,
)
from stagecut.runtime.job.local_ranks import LocalRanks
from stagecut.testing import RankFailure, RankPool
from stagecut.testing.compare import ATOL, RTOL
from tools.sweep_inputs import ROWS, Batch, Inputs, find_inputs, halves, loss_of, stand_in_loss
from tools.sweep_models import EXPERTS, LENGTH, build

MATCHES, REFUSED, WRONG, CRASHED, UNTRAINABLE = "matches", "refused", "wrong", "crashed", "does not train"
STATUSES = (MATCHES, REFUSED, WRONG, CRASHED, UNTRAINABLE)
DEGREE = 2
#: The layouts are `STAGES`, `EXPERTS` and these.
MODES = {
    "tensor": TensorParallel(DEGREE),
    "sequence": TensorParallel(DEGREE, sequence=True),
    "context": ContextParallel(DEGREE),
}
STAGES = "stages"
BY_SPLIT, IN_FP64 = "depends on the split", "in fp64"

#: By parameter, and the loss.
Gradients = dict[str, Any]


class Outcome(NamedTuple):
    status: str
    detail: str = ""
    #: The share of the blocks' weights on the fullest rank.
    kept: float | None = None


class _TargetCounter(TorchDispatchMode):
    """How many terms the first cross-entropy really averaged."""

    count: float | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.count is None and func.__name__.startswith(("nll_loss_forward", "nll_loss2d_forward")):
            self.count = float((args[1] != args[4]).sum())
        return func(*args, **(kwargs or {}))


def _step(model: nn.Module, parts: Iterable[tuple[Batch, float]]) -> Gradients:
    """The loss and gradients of a copy of the untouched model."""
    model, total = copy.deepcopy(model), torch.zeros(())
    torch.manual_seed(0)
    for batch, share in parts:
        loss = loss_of(model, batch) * share
        loss.backward()
        total += loss.detach().reshape(()).float()
    return {"loss": total} | {name: each.grad for name, each in model.named_parameters()}


def reference(model: nn.Module, batch: Batch) -> tuple[Gradients, bool]:
    """What a step in two microbatches must give, and whether that is also the whole batch's gradient.

    The halves' shares are measured, not assumed: they are the mix that gives the whole batch's gradient.
    Where none does, as with BatchNorm or a balance loss, they are the counts that the loss was seen to use.
    """
    parts = halves(batch)
    runs = [_step(model, [(part, 1.0)]) for part in (batch, *parts)]
    names = [name for name in runs[0] if name != "loss" and all(run[name] is not None for run in runs)]
    whole, first, second = (torch.cat([run[name].flatten() for name in names]).double() for run in runs)
    if not all(each.isfinite().all() and each.any() for each in (whole, first, second)):
        raise ArithmeticError("its gradients are zero or not finite")
    whole, first = whole - second, first - second
    share = float(Fraction(float(whole @ first / (first @ first))).limit_denominator(4 * LENGTH))
    is_mean = bool((whole - share * first).norm() < 1e-4 * first.norm())
    if not is_mean:
        counts = []
        for half in parts:
            with torch.no_grad(), _TargetCounter() as counter:
                loss_of(copy.deepcopy(model), half)
            counts.append(counter.count or ROWS // 2)
        share = counts[0] / sum(counts)
    return _step(model, zip(parts, (share, 1 - share), strict=True)), is_mean


def check(
    name: str,
    layouts: Sequence[str],
    ranks: RankPool | None = None,
    on_trained: Callable[[], None] = lambda: None,
) -> dict[str, Outcome]:
    """One reference serves all the layouts. `STAGES` runs in this process, and the others on two ranks.

    Without `ranks` the model is compiled here, and the ranks are forked with the program in hand.
    """
    outcomes = _check_in(torch.float32, name, layouts, ranks, on_trained)
    if wrong := [layout for layout, each in outcomes.items() if each.status == WRONG]:
        # Sums in another order differ by rounding, which fp64 all but removes. A fault stays.
        for layout, again in _check_in(torch.float64, name, wrong, ranks, lambda: None).items():
            if again.status == MATCHES:
                outcomes[layout] = again._replace(detail=f"{IN_FP64} {again.detail}".strip())
    return outcomes


def _check_in(
    dtype: torch.dtype,
    name: str,
    layouts: Sequence[str],
    ranks: RankPool | None,
    on_trained: Callable[[], None],
) -> dict[str, Outcome]:
    try:
        model = _built(name, dtype)
        inputs = find_inputs(model, with_images=name.startswith("image-text"))
        expected, is_mean = reference(model, inputs.batch)
    except Exception as error:
        return dict.fromkeys(layouts, Outcome(UNTRAINABLE, _describe(error)))
    on_trained()

    def outcome(layout: str) -> Outcome:
        job = name, dtype, layout, inputs, expected
        if layout == STAGES:
            return _compare(*job)
        try:
            everyones = ranks.run(DEGREE, _compare, *job) if ranks else _compare_on_forks(*job)
        except RankFailure as failure:
            return Outcome(CRASHED, _describe(failure)[-300:])
        return max(everyones, key=lambda each: (STATUSES.index(each.status), each.kept or 0))

    found = {layout: outcome(layout) for layout in layouts}
    for layout, each in found.items():
        if each.status == MATCHES and not is_mean:
            found[layout] = each._replace(detail=f"{BY_SPLIT} {each.detail}".strip())
    return found


@functools.lru_cache(maxsize=1)
def _built(name: str, dtype: torch.dtype) -> nn.Module:
    """Only copies of it are trained."""
    return build(name, dtype)


def _compare(name: str, dtype: torch.dtype, layout: str, inputs: Inputs, expected: Gradients) -> Outcome:
    gc.collect()  # The last pipeline's sockets and threads go with it.
    try:
        program = _program(copy.deepcopy(_built(name, dtype)), layout, inputs, expected)
    except Exception as error:
        return _failure(error)
    return _train(program, layout, inputs, expected)


def _compare_on_forks(
    name: str, dtype: torch.dtype, layout: str, inputs: Inputs, expected: Gradients
) -> list[Outcome]:
    try:
        program = _program(copy.deepcopy(_built(name, dtype)), layout, inputs, expected)
    except Exception as error:
        return [_failure(error)]
    compilation = program._compilation

    def as_compiled(target: sc.Target, example: Batch) -> Any:
        """A `Pipeline` compiles again in case the job or the model has changed. Neither has."""
        assert target == compilation.target
        return compilation

    def work() -> Outcome:
        gc.freeze()  # A collection would copy every page that the fork shares.
        with mock.patch.object(compilation, "for_target", as_compiled):
            return _train(program, layout, inputs, expected)

    with LocalRanks("fork") as forks:
        results, failures = forks.run_once(DEGREE, work, on_gpus=False)
    if failures:
        raise RankFailure({rank: str(failure or "the process died") for rank, failure in failures.items()})
    return list(results.values())


def _program(model: nn.Module, layout: str, inputs: Inputs, expected: Gradients) -> sc.Program:
    if layout == EXPERTS:
        return _with_experts_divided(model, inputs, expected)
    if layout == STAGES:
        return _compile(model, inputs, None, StageAssignment(stages=2))
    # A guessed example would cost one more lowering.
    given, target = inputs._replace(is_guessable=False), _target(microbatches=2)
    return _compile(model, given, target, MODES[layout], StageAssignment(1))


def _target(microbatches: int) -> sc.Target:
    return sc.Target(world_size=DEGREE, microbatches=microbatches, device="cpu")


def _failure(error: Exception) -> Outcome:
    return Outcome(REFUSED if isinstance(error, sc.StagecutError) else CRASHED, _describe(error))


def _train(program: sc.Program, layout: str, inputs: Inputs, expected: Gradients) -> Outcome:
    parts = halves(inputs.batch)
    batch: Any = inputs.batch if layout == STAGES and inputs.is_guessable else sc.Microbatches(parts)
    if layout == EXPERTS:
        batch = parts[dist.get_rank()]
    try:
        pipe = sc.Pipeline(program, microbatches=1 if layout == EXPERTS else 2, device="cpu", timeout=300)
        torch.manual_seed(0)
        actual = {"loss": pipe.train_step(batch).float()} | pipe.full_gradients()
    except Exception as error:
        return _failure(error)
    try:
        torch.testing.assert_close(actual, expected, rtol=RTOL, atol=ATOL)
        if layout in MODES:
            _compare_own_slices(program, pipe, expected)
    except (AssertionError, TypeError) as error:
        return Outcome(WRONG, _describe(error))
    if layout not in MODES:
        return Outcome(MATCHES)
    author = f"{type(MODES[layout]).__name__}: "
    notes = [each.removeprefix(author) for each in pipe.plan.to_dict()["notes"] if each.startswith(author)]
    return Outcome(MATCHES, _without_folders(" ".join(notes)), _share_kept(program, pipe))


def _compare_own_slices(program: sc.Program, pipe: sc.Pipeline, expected: Gradients) -> None:
    """`full_gradients` takes what several ranks hold from one of them, and a wrong copy would go unseen."""
    own, slices = {}, {}
    for name, parameter in pipe.named_parameters():
        if expected[name] is not None:
            own[name] = parameter.grad
            slices[name] = program.ir.layout(name).local(expected[name], {"tensor": pipe.rank}).detach()
    torch.testing.assert_close(own, slices, rtol=RTOL, atol=ATOL)


def _share_kept(program: sc.Program, pipe: sc.Pipeline) -> float | None:
    """Of the elements of the blocks' weights, those that this rank stores."""
    whole, own = pipe.parameter_info(), dict(pipe.named_parameters())
    calls = [program.ir.info(node).call for node in program.ir.find(role="block")]
    names = {name for call in calls if call for name in call.parameters}
    total = sum(math.prod(whole[name].shape) for name in names)
    return round(sum(own[name].numel() for name in names) / total, 3) if total else None


def _compile(model: nn.Module, inputs: Inputs, target: sc.Target | None, *passes: Any) -> sc.Program:
    example = None if inputs.is_guessable else halves(inputs.batch)[0]
    loss = None if "labels" in inputs.batch else stand_in_loss
    return sc.compile(
        model,
        [LeafFusion(), BlockGrouping(), FuseKernels(), *passes],
        example=example,
        loss=loss,
        target=target,
    )


def _with_experts_divided(model: nn.Module, inputs: Inputs, expected: Gradients) -> sc.Program:
    """The classes' names say which modules should be divided."""
    wanted = {
        path
        for path, module in model.named_modules()
        if re.search("(?<!Shared)Experts$", type(module).__name__)
        and any(expected.get(key) is not None for key, _ in module.named_parameters(path))
    }
    program = _compile(
        model, inputs, _target(microbatches=1), ExpertPartition(DEGREE), StageAssignment(stages=1)
    )
    if missed := wanted - {layer["path"] for layer in program.plan.to_dict()["experts"]}:
        raise LookupError(f"{min(missed)} was left whole")
    return program


def _without_folders(text: str) -> str:
    return re.sub(r"/\S*/", "", " ".join(text.split()))


def _describe(error: Exception) -> str:
    if os.environ.get("SWEEP_TRACEBACK"):
        traceback.print_exception(error)
    text = _without_folders(str(error))
    return text if isinstance(error, sc.StagecutError) else f"{type(error).__name__}: {text}"
