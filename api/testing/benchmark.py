"""Times rival set-ups in turns on the same ranks, and turns the result into a test that can fail."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stagecut.compiler.errors import StagecutError, require_choice, require_count
from stagecut.runtime.job.local_ranks import LocalRanks
from stagecut.testing.compare import agree


@dataclass(frozen=True)
class Contender:
    """One way to do the work, on one rank. Only `step` is timed; `prepare` runs before each step.

    `gradients` gives the last step's whole tensors by name. The first contender that has it is the
    reference and gives all of them on every rank; the others may each give only what the rank holds.
    """

    step: Callable[[], object]
    gradients: Callable[[], Mapping[str, Tensor | None]] | None = None
    prepare: Callable[[], object] | None = None

    @classmethod
    def training(cls, pipe: Any, batch: Any) -> "Contender":
        """A `Pipeline`'s forward and backward on one batch, from cleared gradients."""

        def step() -> None:
            pipe.zero_grad()
            pipe.train_step(batch)

        return cls(step, pipe.full_gradients)


@dataclass(frozen=True)
class Timings:
    """Each contender's seconds per round, on the slowest rank."""

    seconds: Mapping[str, list[float]]

    def median(self, name: str) -> float:
        require_choice("name", name, self.seconds)
        return statistics.median(self.seconds[name])

    def speedup(self, name: str, over: str) -> float:
        return self.median(over) / self.median(name)

    def require_speedup(self, name: str, over: str, at_least: float) -> None:
        """Fails the calling test unless `name` is that many times as fast as `over`."""
        if self.speedup(name, over) < at_least:
            raise AssertionError(
                f"{name} is {self.speedup(name, over):.2f}x as fast as {over}, and the gate is {at_least}x "
                f"({self.median(name):.4g} s against {self.median(over):.4g} s)."
            )

    def record(self, benchmark: Any, name: str) -> None:
        """Makes one contender's rounds the result of a pytest-benchmark fixture, to save and compare."""
        require_choice("name", name, self.seconds)
        # The fixture takes no outside samples, so it times empty rounds, which are then replaced.
        benchmark.pedantic(lambda: None, rounds=len(self.seconds[name]))
        if benchmark.stats is not None:
            benchmark.stats.stats.data[:] = self.seconds[name]
        benchmark.extra_info["median_seconds"] = {each: self.median(each) for each in self.seconds}


def run_in_turns(
    setup: Callable[..., Mapping[str, Contender]],
    *args: Any,
    ranks: int = 1,
    rounds: int = 5,
    warmup: int = 1,
    device: str = "cpu",
    clock: Callable[[], float] = time.perf_counter,
) -> Timings:
    """Calls `setup(*args)` on new ranks of one thread, times its contenders and checks their gradients.

    `setup` must be importable. Taking turns spreads a machine's slow moments over all contenders.
    With `clock=time.thread_time` the seconds are the calling thread's CPU time.
    """
    require_count("ranks", ranks)
    require_count("rounds", rounds)
    require_choice("device", device, ["cpu", "cuda"])
    if not isinstance(warmup, int) or warmup < 0:
        raise StagecutError(f"warmup={warmup!r} is not valid. Use a whole number of at least 0.")
    if device == "cuda" and ranks > torch.cuda.device_count():
        raise StagecutError(
            f"ranks={ranks} needs as many GPUs, but there are {torch.cuda.device_count()}. "
            "Use fewer ranks, or device='cpu'."
        )
    with LocalRanks("forkserver") as local:
        race = _Race(setup, args, rounds, warmup, device, clock)
        results, failures = local.run_once(ranks, race.run, on_gpus=device == "cuda")
    for rank, failure in failures.items():
        raise StagecutError(f"The benchmark failed on rank {rank}: {failure or 'it died.'}") from failure
    return Timings(results[0])


@dataclass(frozen=True)
class _Race:
    setup: Callable[..., Mapping[str, Contender]]
    args: tuple[Any, ...]
    rounds: int
    warmup: int
    device: str
    clock: Callable[[], float]

    def run(self) -> dict[str, list[float]]:
        torch.set_num_threads(1)
        host = dist.new_group(backend="gloo")
        contenders = self.setup(*self.args)
        names = list(contenders)
        seconds = torch.zeros(len(names), self.warmup + self.rounds, dtype=torch.float64, device="cpu")
        # Keeps the collections between turns short, and one contender's objects out of another's time.
        gc.freeze()
        for turn in range(self.warmup + self.rounds):
            for place in range(len(names)):
                index = (place + turn) % len(names)
                seconds[index, turn] = self._time(contenders[names[index]], host)
        _check_gradients(contenders, host)
        dist.all_reduce(seconds, dist.ReduceOp.MAX, group=host)
        dist.barrier(host)
        return dict(zip(names, seconds[:, self.warmup :].tolist(), strict=True))

    def _time(self, contender: Contender, host: dist.ProcessGroup) -> float:
        if contender.prepare is not None:
            contender.prepare()
        gc.collect()
        self._wait_for_device()
        dist.barrier(host)
        start = self.clock()
        contender.step()
        self._wait_for_device()
        seconds = self.clock() - start
        dist.barrier(host)
        return seconds

    def _wait_for_device(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()


def _check_gradients(contenders: Mapping[str, Contender], host: dist.ProcessGroup) -> None:
    reference, expected = None, {}
    for name, contender in contenders.items():
        if contender.gradients is None:
            continue
        actual = {key: value for key, value in contender.gradients().items() if value is not None}
        if reference is None:
            reference, expected = name, actual
            if not expected:
                raise StagecutError(f"{name} gave no gradients to compare. Run a backward in its step.")
            continue
        wrong = [key for key in actual if key not in expected or not agree(actual[key], expected[key])]
        held = torch.tensor([key in actual for key in expected], dtype=torch.int32, device="cpu")
        dist.all_reduce(held, group=host)
        wrong += [key for key, holders in zip(expected, held.tolist(), strict=True) if not holders]
        if wrong:
            raise StagecutError(
                f"{name} and {reference} differ in {len(wrong)} of {len(expected)} gradients, such as "
                f"{', '.join(wrong[:3])}. Give both the same weights, batch and loss scale, with dropout off."
            )
