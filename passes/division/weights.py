"""Chooses how each weight is stored, from the states in which the divided graphs read it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from stagecut.compiler import IR, Axis
from stagecut.passes.division.states import WHOLE, Split, State, join


def choose_storage(ir: IR, axis: Axis, reads: Iterable[tuple[str, State]]) -> dict[str, State]:
    """The weights that are not simply whole. A rerun keeps the first run's, whatever it would choose."""
    key = f"weights on {axis.name}"
    if ir.pinned:
        return dict(ir.pinned.decisions[key])
    by_name = defaultdict(list)
    for name, state in reads:
        by_name[name].append(state)
    joined = {name: join(states) for name, states in by_name.items()}
    ir.decisions[key] = {
        name: state.spread().complete() if isinstance(state, Split) else state
        for name, state in joined.items()
        if state is not WHOLE
    }
    return dict(ir.decisions[key])


def store(ir: IR, axis: Axis, stored: Mapping[str, State]) -> None:
    for name, state in stored.items():
        if isinstance(state, Split):
            ir.shard(name, axis, state.dim, state.parts)
        else:
            ir.sum_gradient(name, axis)
