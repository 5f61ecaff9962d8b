"""Decides which rank of a pipeline runs each module while the model generates."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from torch import nn

from stagecut.compiler.model.placement import Placement
from stagecut.compiler.model.skeleton import Skeleton


@dataclass(frozen=True, eq=False)
class Part:
    """A module that one rank runs for its whole pipeline, or weights that the glue reads."""

    path: str
    #: None for the weights of a module that all ranks run.
    module: nn.Module | None
    parameters: tuple[str, ...]
    #: Among the ranks that pass the same batch, in their order.
    owner: int
    #: Whether it is a block, and its owner also has the next module.
    is_followed: bool = False

    def named_modules(self) -> Iterable[tuple[str, nn.Module]]:
        return () if self.module is None else self.module.named_modules()

    def modules(self) -> list[nn.Module]:
        return [module for _, module in self.named_modules()]


def find_parts(skeleton: Skeleton, placement: Placement, blocks: Collection[str], width: int) -> list[Part]:
    """In the model's order. The `width` ranks of a stage each take a run of its blocks."""
    called_whole = {*blocks, *(unit.name.partition(":")[2] for unit in placement.units)} - {""}
    seen: set[str] = set()

    def holders(names: tuple[str, ...]) -> set[int]:
        return set.intersection(*(set(placement.holders[name]) for name in names))

    def walk(path: str) -> Iterator[tuple[str, nn.Module | None, tuple[str, ...]]]:
        entry, names = skeleton.entries[path], skeleton.parameters_under(path)
        if path in seen or not names:
            return
        seen.add(path)
        children = [each for each in entry.children.values() if each and skeleton.parameters_under(each)]
        if (path in called_whole or not children) and holders(names):
            yield path, entry.live, names
            return
        yield from ((name, None, (name,)) for name in entry.parameters.values() if name)
        for child in children:
            yield from walk(child)

    found, stages, stage = list(walk("")), [], 0
    for _, _, names in found:
        # A tied weight is on several stages. Its module stays with the one before it, if it can.
        stages.append(stage := stage if stage in holders(names) else min(holders(names)))
    counts = [0] * placement.stages
    for (path, _, _), stage in zip(found, stages, strict=True):
        counts[stage] += path in blocks
    parts, passed = [], [0] * placement.stages
    for (path, module, names), stage in zip(found, stages, strict=True):
        passed[stage] += path in blocks
        place = max(passed[stage] - 1, 0) * width // max(counts[stage], 1)
        parts.append(Part(path, module, names, stage * width + place))
    followed = {
        part
        for part, following in itertools.pairwise(parts)
        if part.owner == following.owner and part.path in blocks and following.module is not None
    }
    return [replace(part, is_followed=part in followed) for part in parts]
