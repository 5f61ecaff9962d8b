"""An adapter's base: the weights that a checkpoint leaves out, and recognises by their fingerprints."""

import operator
from collections.abc import Collection, Mapping, Sequence

import torch

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.checkpoint.fingerprints import own_fingerprints, own_glances, total
from stagecut.runtime.sharding.shard import Shard

#: By weight, the fingerprint of its values and, unless they are bf16, that of them rounded to it.
#: Or one rank's terms of those.
Identities = Mapping[str, Sequence[int]]

_NAMES_SHOWN = 3


class Base:
    """Remembers the first values, since only a weight that still has those can be had again."""

    def __init__(self, names: Collection[str], shards: Mapping[str, Shard]) -> None:
        self._shards, self._first = shards, own_identities(names, shards)
        self._glances = own_glances(self._first, shards)
        self._others = dict.fromkeys(shards.keys() - set(names))

    def unchanged(self) -> dict[str, Sequence[int] | None]:
        """This rank's terms, and None for each weight that it wants written.

        A weight that trains is written before it has moved too, so that the run can go back to it.
        """
        frozen = [name for name in self._first if not self._shards[name].parameter.requires_grad]
        glances = own_glances(frozen, self._shards)
        now = {name: self._first[name][0] for name in frozen if glances[name] == self._glances[name]}
        # Its bits also change when it only gets another dtype.
        now |= own_fingerprints([name for name in frozen if name not in now], self._shards)
        return self._others | {
            name: first if first[0] == now.get(name) else None for name, first in self._first.items()
        }


def own_identities(names: Collection[str], shards: Mapping[str, Shard]) -> Identities:
    exact = own_fingerprints(names, shards)
    wide = [name for name in exact if shards[name].parameter.dtype != torch.bfloat16]
    rounded = own_fingerprints(wide, shards, rounded=True)
    return {name: [each[name] for each in (exact, rounded) if name in each] for name in exact}


def merge_identities(by_rank: Sequence[Mapping[str, Sequence[int] | None]]) -> Identities:
    """Of the weights for which no rank has None."""
    terms: dict[str, list] = {}
    for of_rank in by_rank:
        for name, own in of_rank.items():
            terms.setdefault(name, []).append(own)
    return {name: list(map(total, zip(*each, strict=True))) for name, each in terms.items() if all(each)}


def require_same_base(saved: Identities, live: Identities) -> None:
    """A base is also the same if one of the two runs has rounded it to bf16."""
    other = [
        name for name, was in saved.items() if any(map(operator.ne, reversed(was), reversed(live[name])))
    ]
    if other:
        raise StagecutError(
            f"The checkpoint holds an adapter for another base model: {len(other)} of the base's "
            f"{len(saved)} weights differ, such as {', '.join(other[:_NAMES_SHOWN])}. Start from the same "
            "weights, revision and random seed as the saved run."
        )
