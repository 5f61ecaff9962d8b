"""Makes a call of the model run on its pipeline, so that the code around the call needs no change.

Every rank gets the whole output and computes the whole loss. The backward pass of the loss stops at the
output. Then the pipeline runs the microbatches again, forward and backward, with the gradients that arrived
there. If those could be foreseen, the first run has done that already, and a wrong forecast is taken back.
"""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from stagecut.adapter.weights import outermost_pretrained
from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.objective import Objective
from stagecut.compiler.model.overrides import set_forward
from stagecut.compiler.private.tensors import after_backward
from stagecut.compiler.structure import map_tensors, unflatten
from stagecut.pipeline import Pipeline
from stagecut.runtime.batches import digest
from stagecut.runtime.generation.method import of_class
from stagecut.runtime.programs.variants import Variant
from stagecut.runtime.step.call import Call, Gradient, Observer
from stagecut.trainer.added_gradients import AddedGradients
from stagecut.trainer.forecast import Forecast, came_true, may_run_early
from stagecut.trainer.kept_values import KeptValues, refuse_direct_reads
from stagecut.trainer.later_writes import Written
from stagecut.trainer.model_state import ModelState
from stagecut.trainer.results import with_backward
from stagecut.trainer.rows import Rows

#: How many elements of a result are compared between the two runs.
_SAMPLE = 1024


@dataclass(eq=False)
class _Record:
    """What it takes to run a call again."""

    rows: Rows
    with_loss: bool
    seed: int
    #: The dtype of the caller's autocast, if it had one.
    autocast: torch.dtype | None
    number: int
    state: ModelState | None = None
    #: The gradients that the first run sent back, and those that the loss has.
    expected: list[float | None] | None = None
    gradients: list[Gradient] = field(default_factory=list)
    forecast: Forecast | None = None
    #: The weights whose `.grad` the caller has changed since the call.
    edited: set[int] = field(default_factory=set)
    #: Those that had no `.grad` at the call, and the forecast's gradients for them, which wait here.
    absent: set[int] = field(default_factory=set)
    withheld: dict[int, torch.Tensor] = field(default_factory=dict)
    samples: list[torch.Tensor] = field(default_factory=list)


class ModelCalls:
    """Takes over `forward` and `generate` of a pipeline's model. All ranks make the same calls."""

    def __init__(
        self, model: nn.Module, pipe: Pipeline, objective: Objective, in_bf16: bool, step: Callable[[], Any]
    ) -> None:
        """`step()` names the current optimizer step. Random draws follow from it, so a run can resume."""
        self.pipe, self._model, self._objective, self._in_bf16 = pipe, model, objective, in_bf16
        self._step, self._draws = step, (None, itertools.count())
        self._numbers = itertools.count()
        self._wants_loss = False
        #: During a training step: its divisors, and how many calls with gradients it has made.
        self._training: tuple[Sequence[float], Iterator[int]] | None = None
        self._forecasts: dict[Hashable, Forecast] = defaultdict(Forecast)
        self._pending: set[_Record] = set()
        self._is_in_backward = False
        self._weights = dict(pipe.named_parameters())
        self._gradients, self._kept = AddedGradients(list(pipe.parameters())), KeptValues(pipe._mesh)
        #: Whether a pass changes the model after each backward pass, so that no call can be repeated then.
        self._moves_on = bool(pipe._engine.after_steps)
        set_forward(model, functools.partial(self._forward, model.forward))
        if hasattr(model, "generate"):
            vars(model)["generate"] = functools.partial(self._generate, vars(model).get("generate"))
        for path, part in model.named_modules():
            if path and isinstance(part, PreTrainedModel):
                set_forward(part, functools.partial(self._part_forward, path, part.forward))
        for _, part in outermost_pretrained(model):
            part.__class__ = _with_device(type(part), pipe.device)

    @contextlib.contextmanager
    def only_loss(self) -> Iterator[None]:
        """Within it the model returns `{"loss": ...}`, and its logits stay where they are."""
        self._wants_loss = True
        try:
            yield
        finally:
            self._wants_loss = False

    @contextlib.contextmanager
    def training_step(self, divisors: Sequence[float]) -> Iterator[None]:
        """Goes around a loss and its backward pass. `divisors` are what the loss may be divided by."""
        self._training = divisors, itertools.count()
        try:
            with self.explained():
                yield
            self.finish_backward()
        finally:
            self._training = None
            self._pending.clear()

    def explained(self) -> contextlib.AbstractContextManager[None]:
        """Goes around a loss."""
        return self._kept.explained()

    def _casting(self, autocast: torch.dtype | None) -> torch.autocast:
        return torch.autocast(self.pipe.device.type, autocast, enabled=autocast is not None)

    def _autocast(self) -> torch.dtype | None:
        """Under bf16 the pipeline's own precision takes the place of accelerate's autocast."""
        kind = self.pipe.device.type
        is_on = torch.is_autocast_enabled(kind) and not self._in_bf16
        return torch.get_autocast_dtype(kind) if is_on else None

    def _generate(self, own: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
        """`own` is what the instance had. The class's method is looked up anew, since it may be patched."""
        if self.pipe._is_busy:
            return (own or of_class(self._model))(*args, **kwargs)
        with self._casting(self._autocast()):
            return self.pipe.generate(*args, **kwargs)

    def _part_forward(self, path: str, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.pipe._is_busy:
            raise StagecutError(
                f"{path} was called by itself, but only calls of the whole model run on the pipeline. Call "
                "the model, and have its forward return what you need, as output_hidden_states=True does."
            )
        return inner(*args, **kwargs)

    def _forward(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.pipe._is_busy:
            return inner(*args, **kwargs)
        record = self._record(args, kwargs)
        self._note_edited_gradients()
        if torch.is_grad_enabled():
            record.state = ModelState(self._weights)
            if self._training:
                self._foresee(record, (record.with_loss, len(args), *kwargs))
        variants, parts = self._run(record, record.expected, record.state or Observer(), share=True)
        if record.expected is not None:
            record.withheld = self._gradients.withhold(record.absent)
        if record.state:
            self._kept.note(variants, changes := record.state.changes())
            record.state.note_end(changes)
        if record.forecast and not all(map(may_run_early, variants)):
            record.forecast.give_up()
        if self._foreseen():
            self._gradients.note()
        results = record.rows.join(variants, parts)
        if self._in_bf16:
            results = [each.float() if each.dtype == torch.bfloat16 else each for each in results]
        trained = [spec.requires_grad for spec in variants[0].result_specs]
        if torch.is_grad_enabled() and any(trained):
            record.samples, record.gradients = _samples(parts), [None] * len(results)
            if self.pipe.device.type == "cpu":
                # They are views of the caller's tensors, which it may refill.
                record.rows.microbatches = map_tensors(torch.clone, record.rows.microbatches)
            results = with_backward(results, trained, functools.partial(self._receive, record))
        return {"loss": results[0]} if record.with_loss else unflatten(variants[0].output_layout, results)

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Record:
        named = self._objective.by_name(self._model, args) if args else {}
        if kwargs and not isinstance(named, dict):
            raise StagecutError("The model got both *args and keywords. Give all its inputs in one way.")
        batch = named | kwargs if kwargs else named
        rows = Rows(self._model, self._objective, batch, self.pipe._engine.planner.microbatches)
        if self._wants_loss:
            rows.drop_unlabelled()
        if self._draws[0] != self._step():
            self._draws = self._step(), itertools.count()
        # An evaluation must not shift the draws of the step after it.
        seed = digest((self._step(), next(self._draws[1]) if self._model.training else -1))
        return _Record(rows, self._wants_loss, seed, self._autocast(), next(self._numbers))

    def _foresee(self, record: _Record, kind: Hashable) -> None:
        assert self._training
        divisors, counter = self._training
        forecast = record.forecast = self._forecasts[next(counter), kind]
        absent = self._gradients.absent()
        # What the caller does to gradients shows only once there are some.
        is_untried = len(absent) < len(self._weights) and not forecast.has_met_gradients
        forecast.has_met_gradients |= is_untried
        expected = None if self._moves_on or is_untried else forecast.expect(divisors)
        if all(self.pipe.gather(expected is not None)):
            self._release(self._pending)
            record.expected, record.absent = expected, self._gradients.absent()
        self._pending.add(record)

    def _release(self, records: Iterable[_Record]) -> None:
        """Another run must add to their gradients, or it would take that memory again."""
        for record in records:
            self._gradients.add(record.withheld)
            record.edited -= record.absent
            record.absent, record.withheld = set(), {}

    def _run(
        self, record: _Record, gradients: Sequence[Gradient] | None, observer: Observer, share: bool
    ) -> tuple[list[Variant], list[list[torch.Tensor]]]:
        split = None
        if gradients is not None:
            # The pipeline sums over replicas, where data parallelism takes the mean.
            scaled = [None if each is None else each / self.pipe.data_size for each in gradients]
            split = functools.partial(record.rows.gradients, scaled)
        with self._casting(record.autocast):
            found = self.pipe._call(
                Call(record.rows.microbatches, record.with_loss, record.seed, observer, split), share
            )
        variants = [variant for variant, _ in found]
        self._kept.follow(variants)
        return variants, [results for _, results in found]

    def _receive(self, record: _Record, gradients: Sequence[torch.Tensor | None]) -> None:
        record.gradients = [
            old if new is None else new if old is None else old + new
            for old, new in zip(record.gradients, gradients, strict=True)
        ]
        self._pending.add(record)
        if not self._is_in_backward:
            # The caller of `loss.backward()` may go on to read or to zero the gradients.
            after_backward(self.finish_backward)

    def backward(self, loss: torch.Tensor, run: Callable[[], None]) -> None:
        """Collective. `run` is the loss's own backward pass."""
        refuse_direct_reads(loss, self._model)
        self._is_in_backward = True
        try:
            run()
        finally:
            self._is_in_backward = False
        self.finish_backward()

    def finish_backward(self) -> None:
        """Collective. Sends the gradients that have reached the calls' results through the pipeline."""
        # As autograd does, it begins with the last call.
        records = sorted(self._pending, key=lambda each: -each.number)
        if self._moves_on and len(records) > 1:
            raise StagecutError(
                "The loss calls the model several times, and a pass such as ExpertLoad(bias_rate=) would "
                "change it between their backward passes. Stack the inputs into one call."
            )
        self._note_edited_gradients()
        for record in records:
            self._pending.remove(record)
            self._finish(record)

    def _foreseen(self) -> list[_Record]:
        """The calls that have a forecast, or may get one in a later step."""
        return [each for each in self._pending if each.forecast and not each.forecast.has_failed]

    def _note_edited_gradients(self) -> None:
        """Between runs. A forecast for one of these calls adds its gradients before such edits, not after."""
        if foreseen := self._foreseen():
            edited = self._gradients.edited()
            for record in foreseen:
                record.edited |= edited

    def _finish(self, record: _Record) -> None:
        assert record.state
        gradients, expected, forecast = record.gradients, record.expected, record.forecast
        record.gradients, record.expected, record.forecast = [None] * len(gradients), None, None
        written = record.state.written()
        has_moved_on = record.edited or written.unnoticed or record.state.weights.has_frozen_more
        is_early = bool(forecast and has_moved_on)
        is_wrong = expected is not None and (is_early or not came_true(expected, gradients))
        has_any = any(each is not None for each in gradients)
        verdicts = self.pipe.gather(
            (is_early, is_wrong, has_any, self._kept.size_of(gradients), written.problem)
        )
        early, wrong, wanted, sizes, problems = zip(*verdicts, strict=True)
        self._kept.require_same(sizes)
        if forecast and self._training:
            forecast.learn(gradients, self._training[0])
            if any(early):
                forecast.give_up()
        if expected is not None and not any(wrong):
            self._release([record])
            return
        if any(problems) and (any(wanted) or expected is not None):
            raise StagecutError(next(filter(None, problems)))
        absent, record.absent, record.withheld = record.absent, set(), {}
        if expected is not None:
            with self._gradients.subtracting(record.edited, absent):
                self._run_again(record, expected, written, is_forecast=True)
        if any(wanted):
            self._release(self._pending)
            self._run_again(record, gradients, written, is_forecast=False)

    def _run_again(
        self, record: _Record, gradients: Sequence[Gradient], written: Written, is_forecast: bool
    ) -> None:
        assert record.state
        with record.state.again(written, is_forecast) as observer, torch.enable_grad():
            variants, parts = self._run(record, gradients, observer, share=False)
            self._kept.note(variants, record.state.changes())
        samples = _samples(parts)
        is_spoilt = is_forecast and not all(each.isfinite().all() for each in samples)
        differs = bool(samples) and any(map(_differs, record.samples, samples))
        verdicts = self.pipe.gather((is_spoilt, differs))
        if any(spoilt for spoilt, _ in verdicts):
            raise StagecutError(
                "The model's output is not finite, and its gradients were added before the loss left it out. "
                "Remove the batch that causes it, and resume from a checkpoint."
            )
        if any(changed for _, changed in verdicts):
            raise StagecutError(
                "The model gave another output when its call was repeated for the backward pass. Leave what "
                "it reads from libraries as it is between a call with gradients and the backward pass."
            )


def _with_device(kind: Any, device: torch.device) -> type:
    """Scripts move tensors to `model.device`, which is that of a weight that this rank may not have."""

    def get(model: nn.Module) -> torch.device:
        found: torch.device = kind.device.fget(model)
        return device if found.type == "meta" else found

    # transformers looks a model up by its class's name and text.
    names = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(kind.__name__, (kind,), names | {"device": property(get)})


def _samples(parts: list[list[torch.Tensor]]) -> list[torch.Tensor]:
    flat = [each.flatten() for results in parts for each in results if each.is_floating_point()]
    # An odd stride does not keep to one column.
    return [each[:: len(each) // _SAMPLE | 1].clone() for each in flat]


def _differs(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Kernels that add in no fixed order change last bits, and so may send a few tokens to other experts."""
    if first.shape != second.shape:
        return True
    tolerance = max(1e-3, 8 * torch.finfo(first.dtype).eps)
    apart = ~torch.isclose(first, second.to(first), rtol=tolerance, atol=0, equal_nan=True)
    return bool(2 * apart.sum() > first.count_nonzero().clamp(min=1))
