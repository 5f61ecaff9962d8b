"""Every row's floor and target. A run fails past a floor, and only marks a missed target.

A floor is the row's figure with room for noise. It may be stricter than the target.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gate:
    """`floor` is the worst value that passes: the least for `AtLeast`, and the most for `AtMost`."""

    floor: float
    target: float
    unit: str

    def reaches(self, value, bound):
        raise NotImplementedError

    def verdict(self, value):
        if not self.reaches(value, self.floor):
            return FAILED
        return "" if self.reaches(value, self.target) else MISSED

    def show(self, value):
        return f"{value:.3g}{self.unit}"


class AtLeast(Gate):
    def reaches(self, value, bound):
        return value >= bound


class AtMost(Gate):
    def reaches(self, value, bound):
        return value <= bound


FAILED, MISSED, ABSENT = "FAILED", "**target missed**", "not measured"

GATES = {
    # Our speed over the peer's.
    "gpt2 against even 1F1B": AtLeast(floor=1.2, target=1.6, unit="x"),
    "gpt2 against the best by hand": AtLeast(floor=0.95, target=1.25, unit="x"),
    "gpt2 against DeepSpeed": AtLeast(floor=1.2, target=1.6, unit="x"),
    "gpt2, share of the matrix-product rate": AtLeast(floor=58, target=85, unit="%"),
    "llama against the best by hand": AtLeast(floor=0.85, target=1.1, unit="x"),
    "t5 against the best by hand": AtLeast(floor=0.95, target=1.1, unit="x"),
    "tiny against even 1F1B": AtLeast(floor=0.8, target=1.0, unit="x"),
    "mixtral against transformers": AtLeast(floor=1.15, target=1.15, unit="x"),
    "tensor against transformers": AtLeast(floor=1.0, target=1.5, unit="x"),
    "context against Ulysses": AtLeast(floor=0.85, target=1.0, unit="x"),
    "generation against a call for each token": AtLeast(floor=5, target=5, unit="x"),
    "generation's time over the plain model's": AtMost(floor=1.3, target=1.3, unit="x"),
    # The training thread's CPU time over the plain model's.
    "host time at ZeRO-0": AtMost(floor=1.4, target=1.2, unit="x"),
    "host time at ZeRO-1": AtMost(floor=1.5, target=1.3, unit="x"),
    "host time at ZeRO-2": AtMost(floor=1.75, target=1.5, unit="x"),
    "host time at ZeRO-3": AtMost(floor=2.1, target=1.8, unit="x"),
    # Compiling.
    "compiling Llama-405B against torch's tracer": AtLeast(floor=25, target=10, unit="x"),
    "compiling Llama-405B with tensor degree 8": AtMost(floor=5, target=5, unit="x"),
    "compiling ten times the blocks": AtMost(floor=12, target=10, unit="x"),
    "a new sequence length": AtMost(floor=0.3, target=0.1, unit=" s"),
    "the check of a step": AtMost(floor=7.5, target=5, unit=" ms"),
    "planning DeepSeek-V3, time": AtMost(floor=5, target=10, unit=" s"),
    "planning DeepSeek-V3, memory": AtMost(floor=1, target=2, unit=" GB"),
    # The plan's error.
    "predicted step time, error": AtMost(floor=35, target=10, unit="%"),
    "predicted peak memory, error": AtMost(floor=15, target=15, unit="%"),
    "vTrain's layouts, first choice over the best": AtMost(floor=5, target=5, unit="%"),
    "vTrain's times, error": AtMost(floor=10, target=10, unit="%"),
    "other published times, error": AtMost(floor=10, target=10, unit="%"),
    "torchtitan's memory, error": AtMost(floor=15, target=15, unit="%"),
    # Searching.
    "searching Llama-70B, time": AtMost(floor=60, target=60, unit=" s"),
    "searching Llama-70B, memory": AtMost(floor=2, target=2, unit=" GB"),
    "searching DeepSeek-V3, time": AtMost(floor=180, target=180, unit=" s"),
    "dense, first choice over the fastest": AtMost(floor=25, target=10, unit="%"),
    "moe, first choice over the fastest": AtMost(floor=25, target=10, unit="%"),
    "long, first choice over the fastest": AtMost(floor=25, target=10, unit="%"),
    # Memory.
    "a step's memory at ten times the microbatches": AtMost(floor=1.1, target=1.05, unit="x"),
    "activations at context degree 2": AtMost(floor=0.6, target=0.6, unit="x"),
    "Llama-70B at 128k tokens, planned peak": AtMost(floor=72, target=72, unit=" GiB"),
    "start-up with weights=, excess": AtMost(floor=1.1, target=1.1, unit=" blocks"),
    "start-up with weights=, growth": AtMost(floor=0.25, target=0.1, unit=" blocks"),
    "start-up with seed=, excess": AtMost(floor=1.1, target=1.1, unit=" blocks"),
    "start-up with seed=, growth": AtMost(floor=0.25, target=0.1, unit=" blocks"),
    # How long training waits, over the time of a blocking save.
    "a save in the background": AtMost(floor=0.25, target=0.25, unit="x"),
}


def require_floors(measured):
    if failed := [name for name, value in measured.items() if GATES[name].verdict(value) == FAILED]:
        raise AssertionError("\n".join(["Past the floor:", *table(measured, failed)]))


def table(measured, names=GATES, judged=True):
    """The lines of a Markdown table, as docs/benchmarks.md has it."""
    rows = [("Row", "Figure", "Floor", "Target", "")]
    for name in names:
        gate, value = GATES[name], measured.get(name)
        figure = ABSENT if value is None else gate.show(value)
        verdict = gate.verdict(value) if judged and value is not None else ""
        rows.append((name, figure, gate.show(gate.floor), gate.show(gate.target), verdict))
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))
    return [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
