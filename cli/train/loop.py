"""One rank's training loop. Every rank takes the same decisions, from values that all of them share."""

import contextlib
import itertools
import math
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import torch.distributed as dist

from stagecut import Pipeline, StagecutError
from stagecut.cli.data.batches import Batch
from stagecut.cli.data.rows import Example
from stagecut.cli.options import Layout
from stagecut.cli.train.choices import agreed_choices
from stagecut.cli.train.companions import copy_companions
from stagecut.cli.train.folder import Run, RunFolder
from stagecut.cli.train.idle_adapters import IdleAdapters
from stagecut.cli.train.model import Trainee, load_trainee
from stagecut.cli.train.optimizer import build_optimizer, learning_rate
from stagecut.cli.train.options import TrainOptions
from stagecut.cli.train.progress import Reporter, StepRecord, scalars_of
from stagecut.cli.train.resume import load_newest, newest_plan
from stagecut.cli.train.samples import samples
from stagecut.cli.train.saving import Saver
from stagecut.cli.train.setup import describe_run, start_pipeline
from stagecut.cli.train.signals import StopRequest
from stagecut.cli.train.work import Work, load_work


@dataclass
class TrainResult:
    output: Path
    #: The last step that was done, and how many the run has.
    step: int
    steps: int
    #: By step, for the steps of this call. Evaluation at step 0 is before any training.
    losses: dict[int, float] = field(default_factory=dict)
    eval_losses: dict[int, float] = field(default_factory=dict)
    #: The signal that stopped the run early, or 0.
    signal: int = 0
    #: By step, what the model wrote after each of the sample prompts.
    samples: dict[int, dict[str, str]] = field(default_factory=dict)


def is_first_rank() -> bool:
    return (dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))) == 0


def train_on_this_rank(options: TrainOptions, layout: Layout) -> TrainResult:
    joined, first = dist.is_initialized(), is_first_rank()
    reporter, folder = Reporter(first), RunFolder(options.output)
    with contextlib.ExitStack() as stack:
        if not first:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
        device, choices = agreed_choices(options, layout, folder)
        options = replace(options, revision=choices.revision)
        layout = replace(layout, precision=choices.precision)
        trainee = load_trainee(options, choices.commit, choices.format, choices.today)
        work = load_work(options, trainee.collator, show_progress=first and sys.stderr.isatty())
        trainee.stop_at(work.stops)
        if first:
            stack.enter_context(folder.locked())
        run = describe_run(options, layout, trainee, work, choices.format)
        earlier, changes = folder.continued(run)
        if earlier and earlier.finished == work.steps:
            reporter.say(
                f"{folder.path} already has the model after {work.steps} steps. Nothing was changed."
            )
            return TrainResult(folder.path, work.steps, work.steps)
        run.checkpoints = earlier.checkpoints if earlier else []
        same_layout = earlier is not None and earlier.layout == run.layout
        torch.manual_seed(options.seed)
        pipe = start_pipeline(
            options, layout, trainee, work, device, newest_plan(folder, run) if same_layout else None
        )
        loop = _Loop(options, trainee, work, pipe, folder, run, reporter)
        reporter.say("\n".join([f"{pipe.plan}\n", *choices.notes, *work.notes]))
        start = 0
        if run.checkpoints:
            work.training.restore(load_newest(pipe, loop.optimizer, folder, run, reporter))
            start = run.checkpoints[-1]
            reporter.say("; ".join([f"Resuming after step {start}", *changes]) + ".")
            if options.trace_step and options.trace_step <= start:
                reporter.say(f"--trace-step {options.trace_step} has gone by, so no trace is written.")
        result = loop.run(start)
    if not joined and dist.is_initialized():
        dist.destroy_process_group()
    return result


class _Loop:
    def __init__(
        self,
        options: TrainOptions,
        trainee: Trainee,
        work: Work,
        pipe: Pipeline,
        folder: RunFolder,
        run: Run,
        reporter: Reporter,
    ) -> None:
        self._options, self._work, self._pipe = options, work, pipe
        self._folder, self._run, self._reporter = folder, run, reporter
        self.optimizer = build_optimizer(pipe, options)
        self._saver, self._idle = Saver(options, pipe, folder, run, reporter), IdleAdapters(pipe, reporter)
        self._companions, self._remarked = trainee.companions, 0
        self._microbatches: int = pipe.plan.to_dict()["microbatches"]

    def run(self, start: int) -> TrainResult:
        options, steps, folder = self._options, self._work.steps, self._folder
        result = TrainResult(folder.path, start, steps)
        with contextlib.ExitStack() as stack:
            stop = stack.enter_context(StopRequest(self._reporter.stopping))
            stack.enter_context(self._saver)
            if not start:
                self._on_first_rank(lambda: folder.write(self._run))
            stack.enter_context(self._reporter.running(folder.logs, start, steps))
            if not start:
                self._evaluate(result, stop)
            while result.step < steps and not result.signal:
                record = self._train(result.step + 1)
                step = result.step = record.step
                result.losses[step] = record.loss
                result.signal = self._agreed(stop) if step < steps else 0
                last = step == steps or bool(result.signal)
                self._reporter.trained(record, last or step == start + 1 or _due(step, options.log_every))
                if step == start + 1:
                    self._idle.report(step, step)
                if step == steps or _due(step, options.eval_every):
                    self._evaluate(result, stop)
                if result.signal or _due(step, options.save_every) or (last and options.save_every):
                    self._saver.start(step, self.optimizer, self._work.training.state())
                else:
                    self._saver.poll()
            self._saver.finish()
            if result.step > start + 1:
                self._idle.report(start + 1, result.step)
            if result.signal:
                self._reporter.say(f"Stopped after step {result.step}. Run the same command to go on.")
            else:
                self._export()
        return result

    def _train(self, step: int) -> StepRecord:
        options, work, began = self._options, self._work, time.perf_counter()
        positions = range((step - 1) * options.batch_size, min(step * options.batch_size, work.rows))
        batch = self._batch(work.training.rows(positions))
        for line in work.remarks.lines()[self._remarked :]:
            self._reporter.say(f"data, so far: {line}")
            self._remarked += 1
        is_traced = step == options.trace_step
        loss_tensor = self._traced(batch, step) if is_traced else self._pipe.train_step(batch.inputs)
        norm = self._pipe.clip_grad_norm_(options.clip or math.inf).item()
        loss = loss_tensor.item()
        self._require_finite(step, {"loss": loss, "gradient norm": norm})
        rate = learning_rate(options, step, work.steps)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self._idle.observe()
        self.optimizer.step()
        self._pipe.zero_grad()
        metrics = scalars_of(self._pipe.metrics)
        return StepRecord(step, loss, norm, rate, batch.tokens, time.perf_counter() - began, metrics)

    def _traced(self, batch: Batch, step: int) -> torch.Tensor:
        profile, path = self._pipe.profile(batch.inputs), self._folder.logs / f"trace-step-{step}.json"
        self._on_first_rank(lambda: profile.save_trace(path))
        self._reporter.say(f"{profile}\nWrote {path}")
        return profile.loss

    def _evaluate(self, result: TrainResult, stop: StopRequest) -> None:
        if self._work.evaluation:
            self._measure(result, stop)
        if self._work.prompts and not self._agreed(stop):
            result.samples[result.step] = dict(samples(self._pipe, self._work, self._options))
            self._reporter.sampled(result.step, result.samples[result.step])

    def _measure(self, result: TrainResult, stop: StopRequest) -> None:
        rest = itertools.chain.from_iterable(self._work.evaluation)
        total, targets = 0.0, 0
        while rows := list(itertools.islice(rest, self._options.batch_size)):
            if self._agreed(stop):
                self._reporter.say("The evaluation was cut short by a signal.")
                return
            batch = self._batch(rows)
            total += self._pipe.eval_step(batch.inputs).item() * batch.targets
            targets += batch.targets
        self._require_finite(result.step, {"evaluation loss": total})
        result.eval_losses[result.step] = total / targets
        self._reporter.evaluated(result.step, total / targets)

    def _batch(self, rows: list[Example]) -> Batch:
        return self._work.collator.batch(rows, self._pipe.data_rank, self._pipe.data_size, self._microbatches)

    def _require_finite(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            if not math.isfinite(value):
                self._saver.finish()
                saved = self._run.checkpoints
                kept = f"The last checkpoint is from step {saved[-1]}" if saved else "There is no checkpoint"
                raise StagecutError(
                    f"The {name} is {value} at step {step}, so training stopped without saving. "
                    f"{kept}. Check the data and the starting weights, or run again with a lower --lr."
                )

    def _export(self) -> None:
        path = self._folder.path
        self._on_first_rank(lambda: copy_companions(self._companions, path))
        self._on_first_rank(lambda: self._work.collator.encoder.tokenizer.save_pretrained(path))
        self._pipe.save_pretrained(path)
        self._run.finished = self._work.steps
        self._on_first_rank(lambda: self._folder.write(self._run))
        task = "Seq2SeqLM" if self._work.collator.encoder.seq2seq else "CausalLM"
        what, loader = (
            ("adapter", "peft.AutoPeftModel") if self._options.lora_rank else ("model", "AutoModel")
        )
        self._reporter.say(
            f"Wrote the {what} and its tokenizer: {loader}For{task}.from_pretrained({str(path)!r})."
        )

    def _agreed(self, stop: StopRequest) -> int:
        """A signal that any rank has had."""
        own = stop.signal or (int(signal.SIGPIPE) if self._reporter.is_unread else 0)
        return max(self._pipe.gather(own))

    def _on_first_rank(self, write: Callable[[], object]) -> None:
        """A failure is raised on every rank."""
        failure = None
        try:
            if self._pipe.rank == 0:
                write()
        except OSError as error:
            failure = self._folder.unwritable(error)
        if failure := self._pipe.gather(failure)[0]:
            raise StagecutError(failure)


def _due(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)
