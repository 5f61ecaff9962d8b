"""What the first rank shows and logs: a bar on a terminal, plain lines in a pipe, and TensorBoard events."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from stagecut.cli.main import console, discard_output
from stagecut.compiler import printable


@dataclass(frozen=True)
class StepRecord:
    step: int
    loss: float
    gradient_norm: float
    rate: float
    tokens: int
    seconds: float
    metrics: Mapping[str, float] = field(default_factory=dict)


def scalars_of(metrics: Mapping[str, torch.Tensor]) -> dict[str, float]:
    """One number for each, read together. Counts, such as a load, give their largest over their mean."""
    numbers = [
        each.float().mean() if each.is_floating_point() or not each.ndim else each.max() / each.float().mean()
        for each in metrics.values()
    ]
    return dict(zip(metrics, torch.stack(numbers).tolist(), strict=True)) if numbers else {}


class Reporter:
    """Does nothing on the other ranks."""

    def __init__(self, active: bool) -> None:
        self._active, self._console = active, console()
        self._window: list[StepRecord] = []
        self._writer: Any = None
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,
        )
        self._steps = 0
        #: Set once the output's reader has gone. Ctrl-C ends a `tee` before the checkpoint is saved.
        self.is_unread = False

    def say(self, text: str) -> None:
        if not self._active:
            return
        text = "\n".join(map(printable, text.split("\n")))
        if self._console.is_terminal:
            self._console.print(text, soft_wrap=True)
            return
        try:
            print(text, flush=True)  # rich would exit on a broken pipe.
        except BrokenPipeError:
            discard_output()
            self.is_unread = True

    def stopping(self) -> None:
        """Called from a signal handler, so it goes around Python's buffers and their locks."""
        if self._active:
            with contextlib.suppress(OSError):
                os.write(2, b"\nFinishing this step and saving. A second Ctrl-C stops without saving.\n")

    @contextlib.contextmanager
    def running(self, logs: Path, start: int, steps: int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._active:
                from torch.utils.tensorboard import SummaryWriter

                # Steps that a killed job logged after its last checkpoint are run again.
                writer = SummaryWriter(str(logs), purge_step=start + 1 if start else 0, flush_secs=10)
                self._writer, self._steps = stack.enter_context(writer), steps
                self._bar.add_task("", total=steps, completed=start)
                if self._console.is_terminal:
                    stack.enter_context(self._bar)
            yield

    def trained(self, record: StepRecord, print_line: bool) -> None:
        if not self._active:
            return
        scalars = {
            "loss": record.loss,
            "gradient_norm": record.gradient_norm,
            "learning_rate": record.rate,
            "tokens_per_second": record.tokens / record.seconds,
            **record.metrics,
        }
        for name, value in scalars.items():
            self._writer.add_scalar(f"train/{name}", value, record.step)
        window = self._window
        window.append(record)
        loss = sum(each.loss for each in window) / len(window)
        speed = f"{sum(each.tokens for each in window) / sum(each.seconds for each in window):,.0f} tokens/s"
        self._bar.update(
            self._bar.task_ids[0], completed=record.step, description=f"loss {loss:.4f}  {speed}"
        )
        if print_line:
            details = f"gradient norm {record.gradient_norm:#.4g}  lr {record.rate:.2e}"
            self.say(f"{self._label(record.step)}  loss {loss:.4f}  {details}  {speed}")
            window.clear()

    def evaluated(self, step: int, loss: float) -> None:
        if self._active:
            self._writer.add_scalar("eval/loss", loss, step)
            self.say(f"{self._label(step)}  eval loss {loss:.4f}  perplexity {math.exp(min(loss, 700)):.5g}")

    def sampled(self, step: int, answers: Mapping[str, str]) -> None:
        for prompt, answer in answers.items():
            self.say(f"{self._label(step)}  sample  {prompt!r} -> {answer!r}")

    def _label(self, step: int) -> str:
        return f"step {step:>{len(str(self._steps))}}/{self._steps}"
