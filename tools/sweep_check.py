"""Trains one architecture with stagecut, and compares it with the untouched model."""

import copy
import functools
import os
import re
import traceback
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import stagecut as sc
from stagecut.passes import BlockGrouping, ExpertPartition, FuseKernels, LeafFusion, StageAssignment
from stagecut.testing import RankFailure, RankPool
from tools.sweep_inputs import ROWS, Batch, Inputs, find_inputs, halves, loss_of, stand_in_loss
from tools.sweep_models import EXPERTS, LENGTH, build

MATCHES, REFUSED, WRONG, CRASHED, UNTRAINABLE = "matches", "refused", "wrong", "crashed", "does not train"
STATUSES = (MATCHES, REFUSED, WRONG, CRASHED, UNTRAINABLE)
EXPERT_DEGREE = 2
BY_SPLIT, IN_FP64 = "depends on the split", "in fp64"


class Outcome(NamedTuple):
    status: str
    detail: str = ""


class _TargetCounter(TorchDispatchMode):
    """How many terms the first cross-entropy really averaged."""

    count: float | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.count is None and func.__name__.startswith(("nll_loss_forward", "nll_loss2d_forward")):
            self.count = float((args[1] != args[4]).sum())
        return func(*args, **(kwargs or {}))


def _step(model: nn.Module, parts: Iterable[tuple[Batch, float]]) -> dict[str, Any]:
    """The loss and gradients of a copy of the untouched model."""
    model, total = copy.deepcopy(model), torch.zeros(())
    torch.manual_seed(0)
    for batch, share in parts:
        loss = loss_of(model, batch) * share
        loss.backward()
        total += loss.detach().reshape(()).float()
    return {"loss": total} | {name: each.grad for name, each in model.named_parameters()}


def reference(model: nn.Module, batch: Batch) -> tuple[dict[str, Any], bool]:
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


def check(name: str, on_trained: Callable[[], None] = lambda: None, ranks: RankPool | None = None) -> Outcome:
    """Experts are checked on `ranks`, and all else in this process."""
    outcome = _check_in(torch.float32, name, on_trained, ranks)
    if outcome.status == WRONG:
        # Sums in another order differ by rounding, which fp64 all but removes. A fault stays.
        again = _check_in(torch.float64, name, lambda: None, ranks)
        if again.status == MATCHES:
            return again._replace(detail=f"{again.detail} {IN_FP64}".strip())
    return outcome


def _check_in(
    dtype: torch.dtype, name: str, on_trained: Callable[[], None], ranks: RankPool | None
) -> Outcome:
    task = name.partition("/")[0]
    try:
        model = build(name, dtype)
        inputs = find_inputs(model, with_images=task == "image-text")
        expected, is_mean = reference(model, inputs.batch)
    except Exception as error:
        return Outcome(UNTRAINABLE, _describe(error))
    on_trained()
    if task != EXPERTS:
        outcome = _compare(lambda: _in_two_stages(model, inputs), expected)
    else:
        assert ranks is not None, "experts are partitioned over real processes"
        train = functools.partial(_with_experts_divided, name, dtype, inputs, expected)
        try:
            outcomes = ranks.run(EXPERT_DEGREE, _compare, train, expected)
        except RankFailure as failure:
            return Outcome(CRASHED, _describe(failure)[-300:])
        outcome = max(outcomes, key=lambda each: STATUSES.index(each.status))
    return Outcome(MATCHES, BY_SPLIT) if outcome.status == MATCHES and not is_mean else outcome


def _compare(train: Callable[[], dict[str, Any]], expected: dict[str, Any]) -> Outcome:
    try:
        actual = train()
    except Exception as error:
        return Outcome(REFUSED if isinstance(error, sc.StagecutError) else CRASHED, _describe(error))
    try:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
    except (AssertionError, TypeError) as error:
        return Outcome(WRONG, _describe(error))
    return Outcome(MATCHES)


def _compile(model: nn.Module, inputs: Inputs, *passes: Any) -> sc.Program:
    example = None if inputs.is_guessable else halves(inputs.batch)[0]
    loss = None if "labels" in inputs.batch else stand_in_loss
    return sc.compile(
        model, [LeafFusion(), BlockGrouping(), FuseKernels(), *passes], example=example, loss=loss
    )


def _train(pipe: sc.Pipeline, batch: Batch) -> dict[str, Any]:
    torch.manual_seed(0)
    return {"loss": pipe.train_step(batch).float()} | pipe.full_gradients()


def _in_two_stages(model: nn.Module, inputs: Inputs) -> dict[str, Any]:
    pipe = sc.Pipeline(_compile(model, inputs, StageAssignment(stages=2)), microbatches=2, device="cpu")
    return _train(pipe, inputs.batch if inputs.is_guessable else sc.Microbatches(halves(inputs.batch)))


def _with_experts_divided(
    name: str, dtype: torch.dtype, inputs: Inputs, expected: dict[str, Any]
) -> dict[str, Any]:
    """Each replica takes half of the batch. The classes' names say which modules should be divided."""
    model = build(name, dtype)
    wanted = {
        path
        for path, module in model.named_modules()
        if re.search("(?<!Shared)Experts$", type(module).__name__)
        and any(expected.get(key) is not None for key, _ in module.named_parameters(path))
    }
    program = _compile(model, inputs, ExpertPartition(EXPERT_DEGREE), StageAssignment(stages=1))
    if missed := wanted - {layer["path"] for layer in program.plan.to_dict()["experts"]}:
        raise LookupError(f"{min(missed)} was left whole")
    return _train(sc.Pipeline(program, microbatches=1, device="cpu"), halves(inputs.batch)[dist.get_rank()])


def _describe(error: Exception) -> str:
    if os.environ.get("SWEEP_TRACEBACK"):
        traceback.print_exception(error)
    text = re.sub(r"/\S*/", "", " ".join(str(error).split()))
    return text if isinstance(error, sc.StagecutError) else f"{type(error).__name__}: {text}"
