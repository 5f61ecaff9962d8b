"""Trains a layout and the untouched model side by side, and measures how far apart they get."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

import stagecut as sc
from stagecut.cli.options import Layout
from stagecut.cli.subject import Subject
from stagecut.testing import turn_off_dropout

ROWS, LENGTH = 2, 16
RTOL, ATOL = 1e-4, 1e-6
#: In bf16 a tensor may be off by this many roundings, plus this many times the plain model's own bf16 error.
_ROUNDINGS, _OWN_ERRORS = 8, 3
_LEARNING_RATE, _MAX_NORM = 0.1, 1.0
_IGNORED_LABEL = -100

Tensors = Mapping[str, Tensor | None]


@dataclass(frozen=True)
class Difference:
    """How far one tensor is from the untouched model's. It matches while `excess` is at most 1."""

    kind: str
    name: str
    step: int
    #: The largest absolute difference, or why there is none to give.
    largest: float | str
    #: The difference as a multiple of the tolerance.
    excess: float


@dataclass(frozen=True)
class Trial:
    subject: Subject
    layout: Layout
    steps: int
    seed: int

    def model(self) -> nn.Module:
        """The same weights on every call and rank."""
        torch.manual_seed(self.seed)
        model = self.subject.build("cpu")
        turn_off_dropout(model)
        return model

    def compile(self, model: nn.Module, world_size: int) -> sc.Program:
        options = self.subject.compile_options()
        if self.subject.example or self.subject.loss:
            # Only the made-up labels are known to count the same before and after a shift.
            options["targets"] = _targets
        target = self.layout.target(world_size=world_size, optimizer="sgd")
        example = self.microbatch(model, 0)
        return sc.compile(model, self.layout.passes(), example=example, target=target, **options)

    def microbatch(self, model: nn.Module, index: int) -> Any:
        batch = self.subject.microbatch(model, ROWS, LENGTH, self.seed + index, padded=True)
        labels = None if self.subject.example else batch.get("labels")
        if labels is not None and labels.ndim == 2 and not labels.is_floating_point():
            labels[:, 0] = _IGNORED_LABEL
        return batch

    def run(self) -> list[Difference]:
        """Called on every rank. The first also holds the untouched model, and returns the differences."""
        model = self.model()
        program = self.compile(model, self.layout.processes)
        pipe = sc.Pipeline(program, device="cpu", **self.layout.pipeline_options())
        reference = self.model() if pipe.rank == 0 else None
        optimizer = torch.optim.SGD([{"params": list(pipe.parameters())}], lr=_LEARNING_RATE)
        each = pipe.plan.to_dict()["microbatches"]
        differences = []
        for step in range(self.steps):
            total = each * pipe.data_size
            everyones = [self.microbatch(model, step * total + index) for index in range(total)]
            own = copy.deepcopy(everyones[pipe.data_rank * each :][:each])
            actual: dict[str, Tensors] = {"loss": {"": pipe.train_step(sc.Microbatches(own))}}
            # Clipping would change them in place.
            actual["gradients"] = copy.deepcopy(pipe.full_gradients())
            pipe.clip_grad_norm_(_MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
            actual["weights"] = pipe.full_state_dict()
            if reference is not None:
                differences += self._compare(reference, everyones, actual, step + 1)
        return differences

    def _compare(
        self, reference: nn.Module, microbatches: list[Any], actual: dict[str, Tensors], step: int
    ) -> list[Difference]:
        rounded = None
        if self.layout.precision == "bf16":
            halved = tree_map_only(Tensor, _to_bf16, microbatches)
            rounded = self._plain_step(copy.deepcopy(reference).bfloat16(), halved)
        expected = self._plain_step(reference, microbatches)
        found = []
        for kind, tensors in expected.items():
            # A gradient for a weight that the model does not have is a difference too.
            for name in {**tensors, **actual[kind]} if kind == "gradients" else tensors:
                yardstick = rounded[kind].get(name) if rounded else None
                measured = measure(actual[kind].get(name), tensors.get(name), yardstick)
                found.append(Difference(kind, name, step, *measured))
        # Each step starts from the same weights, so that rounding does not grow from step to step.
        with torch.no_grad():
            for name, parameter in reference.named_parameters():
                if (weight := actual["weights"].get(name)) is not None and weight.shape == parameter.shape:
                    parameter.copy_(weight)
        return found

    def _plain_step(self, model: nn.Module, microbatches: list[Any]) -> dict[str, Tensors]:
        """One step with nothing but torch: the mean loss over all targets, clipping and SGD."""
        loss_function = self.subject.compile_options()["loss"]
        total, loss = sum(map(_targets, microbatches)), torch.zeros(())
        model.zero_grad()
        for microbatch in copy.deepcopy(microbatches):
            if weight := _targets(microbatch):
                share = plain_loss(model, microbatch, loss_function, self.subject.loss_keys) * (
                    weight / total
                )
                share.backward()
                loss += share.detach().reshape(())
        weights = dict(model.named_parameters())
        gradients = {name: copy.deepcopy(each.grad) for name, each in weights.items()}
        nn.utils.clip_grad_norm_(weights.values(), _MAX_NORM)
        torch.optim.SGD(weights.values(), lr=_LEARNING_RATE).step()
        return {"loss": {"": loss}, "gradients": gradients, "weights": weights}


def plain_loss(
    model: nn.Module, microbatch: Any, loss: Callable[..., Tensor] | None, withheld: tuple[str | int, ...]
) -> Tensor:
    if isinstance(microbatch, Mapping):
        output = model(**{key: value for key, value in microbatch.items() if key not in withheld})
    else:
        microbatch = (microbatch,) if isinstance(microbatch, Tensor) else tuple(microbatch)
        size = len(microbatch)
        output = model(*(each for at, each in enumerate(microbatch) if not {at, at - size} & set(withheld)))
    if loss is not None:
        return loss(output, microbatch)
    if isinstance(output, Mapping):
        return output["loss"]
    if hasattr(output, "loss"):
        return output.loss
    return output[0] if isinstance(output, tuple | list) else output


def _targets(microbatch: Any) -> int:
    labels = microbatch.get("labels") if isinstance(microbatch, Mapping) else None
    if isinstance(labels, Tensor) and not labels.is_floating_point():
        return int((labels != _IGNORED_LABEL).sum())
    return max(
        (len(each) for each in tree_leaves(microbatch) if isinstance(each, Tensor) and each.ndim), default=1
    )


def _to_bf16(tensor: Tensor) -> Tensor:
    return tensor.bfloat16() if tensor.is_floating_point() else tensor


def measure(
    actual: Tensor | None, expected: Tensor | None, rounded: Tensor | None = None
) -> tuple[float | str, float]:
    """The largest difference, and how many tolerances it is. `rounded` is `expected` worked out in bf16."""
    if actual is None or expected is None:
        if actual is expected:
            return 0.0, 0.0
        return "missing" if actual is None else "not in the untouched model", math.inf
    if actual.shape != expected.shape:
        return f"shape {list(actual.shape)}, not {list(expected.shape)}", math.inf
    if not expected.numel():
        return 0.0, 0.0
    expected = expected.detach()
    if not expected.isfinite().all():
        return "not finite in the untouched model", math.inf
    if not actual.isfinite().all():
        return "not finite", math.inf
    error = (actual.detach() - expected).abs()
    if rounded is None:
        excess = (error / (ATOL + RTOL * expected.abs())).max()
    else:
        # In 16 bits the order of a sum decides its small elements, so only whole tensors can be compared.
        own_error = (rounded.detach() - expected).norm()
        rounding = torch.finfo(torch.bfloat16).eps * expected.norm()
        excess = error.norm() / (ATOL + _ROUNDINGS * rounding + _OWN_ERRORS * own_error)
    return float(error.max()), float(excess)
