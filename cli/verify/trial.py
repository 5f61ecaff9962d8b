"""Trains a layout and the untouched model side by side, and measures how far apart they get."""

import copy
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import stagecut as sc
from stagecut.adapter.conventions import IGNORED_LABEL
from stagecut.cli.attention import FLASH
from stagecut.cli.options import Layout
from stagecut.cli.subject import Subject
from stagecut.compiler.private.tensors import tree_leaves, tree_map_only
from stagecut.testing import turn_off_dropout
from stagecut.testing.compare import measure, plain_loss

ROWS, LENGTH = 2, 16
_LEARNING_RATE, _MAX_NORM = 0.1, 1.0

#: By name. A missing gradient is None.
Tensors = Mapping[str, Any]


@dataclass(frozen=True)
class Difference:
    """How far one tensor is from the untouched model's. It matches while `excess` is at most 1."""

    precision: str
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
    device: str

    def model(self) -> nn.Module:
        """The same weights on every call and rank, on the CPU."""
        torch.manual_seed(self.seed)
        model = self.subject.build("cpu")
        turn_off_dropout(model)
        return model

    def in_fp32(self) -> "Trial":
        """Flash attention has no fp32 kernel, so the model's default stands in for it."""
        attention = None if self.subject.attention == FLASH else self.subject.attention
        layout = replace(self.layout, precision=None)
        return replace(self, layout=layout, subject=replace(self.subject, attention=attention))

    def compile(self, model: nn.Module, **job: Any) -> sc.Program:
        options = self.subject.compile_options()
        if self.subject.example or self.subject.loss:
            # Only the made-up labels are known to count the same before and after a shift.
            options["targets"] = _targets
        target = self.layout.target(optimizer="sgd", device=self.device, **job)
        example = self.microbatch(model, 0)
        return sc.compile(model, self.layout.passes(), example=example, target=target, **options)

    def microbatch(self, model: nn.Module, index: int) -> Any:
        batch = self.subject.microbatch(model, ROWS, LENGTH, self.seed + index, padded=True)
        labels = None if self.subject.example else batch.get("labels")
        if labels is not None and labels.ndim == 2 and not labels.is_floating_point():
            labels[:, 0] = IGNORED_LABEL
        return batch

    def placed(self, microbatch: Any) -> Any:
        return tree_map_only(Tensor, lambda each: each.to(self.device), microbatch)

    def run(self) -> list[Difference]:
        """Called on every rank. The first also holds the untouched model, and returns the differences.

        bf16's rounding would hide a small fault, so there the same placement is also run in fp32.
        """
        # cuDNN would round a convolution's fp32 inputs to TF32.
        with torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False):
            differences, plan = self._train()
            if self.layout.precision is None:
                return differences
            job = {"plan": plan} if "StageAssignment" in dict(self.layout.entries) else {}
            return self.in_fp32()._train(**job)[0] + differences

    def _train(self, **job: Any) -> tuple[list[Difference], dict[str, Any]]:
        model = self.model()
        pipe = sc.Pipeline(self.compile(model, **job), device=self.device)
        reference = self.in_fp32().model().to(self.device) if pipe.rank == 0 else None
        optimizer = torch.optim.SGD([{"params": list(pipe.parameters())}], lr=_LEARNING_RATE)
        plan = pipe.plan.to_dict()
        each, differences = plan["microbatches"], []
        for step in range(self.steps):
            total = each * pipe.data_size
            everyones = [self.microbatch(model, step * total + index) for index in range(total)]
            own = copy.deepcopy(everyones[pipe.data_rank * each :][:each])
            actual = {"loss": _on_host({"": pipe.train_step(sc.Microbatches(own))})}
            actual["gradients"] = _on_host(pipe.full_gradients())
            pipe.clip_grad_norm_(_MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
            actual["weights"] = _on_host(pipe.full_state_dict())
            if reference is not None:
                differences += self._compare(reference, everyones, actual, step + 1)
        return differences, plan

    def _compare(
        self, reference: nn.Module, microbatches: list[Any], actual: dict[str, Tensors], step: int
    ) -> list[Difference]:
        before, rounded = _on_host(dict(reference.named_parameters())), None
        expected = self._plain_step(reference, microbatches, before)
        # Each step starts from the same weights, so that rounding does not grow from step to step.
        weights = {
            name: weight
            for name, old in before.items()
            if (weight := actual["weights"].get(name)) is not None and weight.shape == old.shape
        }
        if self.layout.precision == "bf16":
            halved = tree_map_only(Tensor, _to_bf16, microbatches)
            in_bf16 = self._in_bf16(reference)
            with _TargetsLikeOutputs():
                rounded = self._plain_step(in_bf16, halved, before)
            # A step moves a weight by less than bf16 would round it, so the moves are what is compared.
            frozen = {name for name, each in reference.named_parameters() if not each.requires_grad}
            for results in (actual, expected, rounded):
                moved = {
                    name: _move(before[name], results["weights"][name], name in frozen) for name in weights
                }
                results["weights"] = {**results["weights"], **moved}
        found = []
        for kind, tensors in expected.items():
            own = rounded[kind] if rounded else {}
            usual = _relative_error(own, tensors)
            # A gradient for a weight that the model does not have is a difference too.
            for name in {**tensors, **actual[kind]} if kind == "gradients" else tensors:
                measured = measure(actual[kind].get(name), tensors.get(name), own.get(name), usual)
                found.append(Difference(self.layout.precision or "fp32", kind, name, step, *measured))
        with torch.no_grad():
            for name, weight in weights.items():
                reference.get_parameter(name).copy_(weight)
        return found

    def _in_bf16(self, reference: nn.Module) -> nn.Module:
        """transformers keeps some tensors in fp32, such as rotary frequencies, if it builds the model."""
        if self.subject.config is None:
            return copy.deepcopy(reference).bfloat16()
        model = self.subject.build("cpu", torch.bfloat16)
        model.load_state_dict(reference.state_dict())
        turn_off_dropout(model)
        return model.to(self.device)

    def _plain_step(self, model: nn.Module, microbatches: list[Any], start: Tensors) -> dict[str, Tensors]:
        """One step with nothing but torch: the mean loss over all targets, clipping, and SGD from `start`."""
        loss_function = self.subject.compile_options()["loss"]
        total, loss = sum(map(_targets, microbatches)), torch.zeros((), device=self.device)
        model.zero_grad()
        for microbatch in copy.deepcopy(microbatches):
            if weight := _targets(microbatch):
                own = plain_loss(model, self.placed(microbatch), loss_function, self.subject.loss_keys)
                share = own * (weight / total)
                share.backward()
                loss += share.detach().reshape(())
        gradients, weights = (
            _on_host({name: each.grad for name, each in model.named_parameters()}),
            _on_host(start),
        )
        for name, gradient in gradients.items():
            weights[name].grad = None if gradient is None else gradient.to(weights[name].dtype, copy=True)
        nn.utils.clip_grad_norm_(weights.values(), _MAX_NORM)
        torch.optim.SGD(weights.values(), lr=_LEARNING_RATE).step()
        return {"loss": _on_host({"": loss}), "gradients": gradients, "weights": weights}


class _TargetsLikeOutputs(TorchFunctionMode):
    """A model may compute its loss in fp32, and some of torch's losses then refuse targets in bf16."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name.endswith(("_loss", "binary_cross_entropy")) and args and isinstance(args[0], Tensor):
            output = args[0]
            args, kwargs = tree_map_only(
                Tensor,
                lambda each: each.to(output.dtype) if each.is_floating_point() else each,
                (args, kwargs),
            )
        return func(*args, **(kwargs or {}))


def _on_host(tensors: Tensors) -> Tensors:
    """Copies, which clipping and the optimizer leave alone."""
    return tree_map_only(Tensor, lambda each: each.detach().to("cpu", copy=True), dict(tensors))


def _targets(microbatch: Any) -> int:
    labels = microbatch.get("labels") if isinstance(microbatch, Mapping) else None
    if isinstance(labels, Tensor) and not labels.is_floating_point():
        return int((labels != IGNORED_LABEL).sum())
    return max(
        (len(each) for each in tree_leaves(microbatch) if isinstance(each, Tensor) and each.ndim), default=1
    )


def _to_bf16(tensor: Tensor) -> Tensor:
    return tensor.bfloat16() if tensor.is_floating_point() else tensor


def _move(before: Tensor, after: Tensor, is_frozen: bool) -> Tensor:
    """Under bf16 a frozen weight is stored rounded, which is no move."""
    return (_to_bf16(after) - _to_bf16(before)).to(before.dtype) if is_frozen else after - before


def _relative_error(rounded: Tensors, expected: Tensors) -> float:
    """The median, over the tensors, of their distance from the expected one as a share of its norm."""
    shares = [
        float((each - expected[name]).norm() / expected[name].norm())
        for name, each in rounded.items()
        if each is not None and expected.get(name) is not None and expected[name].any()
    ]
    return statistics.median(shares or [0.0])
