"""The schedules with a whole backward: GPipe, 1F1B and interleaved 1F1B."""

from stagecut.compiler.schedules.actions import Action, Kind


def gpipe(stage: int, stages: int, microbatches: int) -> list[Action]:
    return [
        Action(kind, stage, index) for kind in (Kind.FORWARD, Kind.BACKWARD) for index in range(microbatches)
    ]


def one_f_one_b(stage: int, stages: int, microbatches: int) -> list[Action]:
    order = gpipe(stage, stages, microbatches)
    return _alternate(order[:microbatches], order[microbatches:], warmup=stages - 1 - stage)


def interleaved(stage: int, stages: int, chunks: int, microbatches: int) -> list[Action]:
    """Rounds of at least `stages` microbatches pass through one chunk after another."""
    rounds = _split_rounds(microbatches, stages)
    width = len(rounds[0])
    pieces = range(stage, stages * chunks, stages)
    # Short rounds are padded and the padding dropped afterwards, which cannot break a valid order.
    padded = [[*members, *[-1] * (width - len(members))] for members in rounds]
    forwards = [Action(Kind.FORWARD, piece, index) for row in padded for piece in pieces for index in row]
    backwards = [
        Action(Kind.BACKWARD, piece, index) for row in padded for piece in pieces[::-1] for index in row
    ]
    order = _alternate(forwards, backwards, warmup=(chunks - 1) * width + 2 * (stages - 1 - stage))
    return [action for action in order if action.microbatch >= 0]


def _split_rounds(microbatches: int, stages: int) -> list[range]:
    """As many near-equal rounds as can each fill the pipeline, the longer ones first."""
    count = max(1, microbatches // stages)
    size, longer = divmod(microbatches, count)
    starts = [index * size + min(index, longer) for index in range(count + 1)]
    return [range(starts[index], starts[index + 1]) for index in range(count)]


def _alternate(forwards: list[Action], backwards: list[Action], warmup: int) -> list[Action]:
    steady = forwards[warmup:]
    pairs = [action for pair in zip(steady, backwards, strict=False) for action in pair]
    return forwards[:warmup] + pairs + backwards[len(steady) :]
