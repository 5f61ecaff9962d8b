"""Chooses how each weight is stored, from the states in which the divided graphs read it."""

import functools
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
    storage = functools.cache(_storage)
    chosen = {name: storage(*states) for name, states in by_name.items()}
    ir.decisions[key] = {name: state for name, state in chosen.items() if state is not WHOLE}
    return dict(ir.decisions[key])


def _storage(*reads: State) -> State:
    state = join(reads)
    return state.spread().complete() if isinstance(state, Split) else state


def store(ir: IR, axis: Axis, stored: Mapping[str, State]) -> None:
    for name, state in stored.items():
        if isinstance(state, Split):
            ir.shard(name, axis, state.dim, state.parts)
        else:
            ir.sum_gradient(name, axis)
