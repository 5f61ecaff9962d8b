"""Where every weight lives: all that the runtime needs from a plan before it runs anything."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from stagecut.compiler.model.axes import EXPERT, Axis
from stagecut.compiler.model.layouts import ParameterLayout, Sharding, even_ranges

Role = Literal["embedding", "head", "router", "expert", "matrix", "vector"]
ExpertKind = Literal["fused", "grouped", "embedded", "routed", "looped"]


@dataclass(frozen=True)
class ParameterInfo:
    """A parameter as the unsplit model has it, whatever part of it a rank holds."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    role: Role
    #: Every path to it in the model, `name` first. A tied weight has several.
    aliases: tuple[str, ...]
    #: Whether dimension 0 counts experts, so that each slice is one expert's own weight.
    stacked: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class ExpertLayer:
    """The routed experts of one MoE layer.

    `fused`: one module with stacked weights, called with tokens, expert indices and routing weights.
    `grouped`: the same, called with each expert's rows in turn: equally many, or with their counts.
    `embedded`: an embedding with one row per expert, called with expert indices.
    `routed`: a container with one module per expert, called as a `fused` layer is.
    `looped`: a bare list of modules, which the code in `caller` calls one by one as it likes.
    """

    path: str
    kind: ExpertKind
    count: int
    #: The module whose forward uses the experts: `path` itself unless the layer is `looped`.
    caller: str
    #: Without `members`, each expert has an equal run of each one's dimension 0.
    parameters: tuple[str, ...]
    #: The path of each expert's module, in the router's order, if they are modules.
    members: tuple[str, ...] = ()
    #: The ranks that the experts are divided over; 1 when the layer is not partitioned.
    degree: int = 1
    #: A module with several alike layers, such as one for each modality, of which a batch may skip some.
    chooser: str | None = None

    def held_by(self, expert_rank: int) -> range:
        """The experts' numbers. The layouts of their weights follow from this."""
        share = self.count // self.degree
        return range(expert_rank * share, (expert_rank + 1) * share)

    def owner_of(self, expert: int) -> int:
        return expert // (self.count // self.degree)


def expert_layouts(
    layer: ExpertLayer, layouts: Mapping[str, ParameterLayout], aliases: Mapping[str, Sequence[str]]
) -> dict[str, ParameterLayout]:
    """The layouts that change when the layer's experts are divided."""
    axis, changed = Axis(EXPERT, layer.degree), {}
    owner_of = {path: layer.owner_of(index) for index, path in enumerate(layer.members)}
    for name in layer.parameters if axis.size > 1 else ():
        layout = layouts[name]
        if layer.members:
            paths = [alias.split(".") for alias in aliases[name]]
            parents = [{".".join(path[:end]) for end in range(len(path))} for path in paths]
            owners = {owner_of[path] for each in parents for path in each & owner_of.keys()}
            # A weight that several ranks' experts share, or that is used outside them, is a dense one.
            if len(owners) == 1 and all(each & owner_of.keys() for each in parents):
                changed[name] = replace(layout, owner=(axis, owners.pop()))
        elif not layout.is_expert:
            sharding = Sharding(axis, 0, even_ranges(layout.shape[0], axis.size))
            changed[name] = replace(layout, shardings=(sharding, *layout.shardings))
    return changed


@dataclass(frozen=True)
class Unit:
    """The parameters that one block or leaf reads, its experts included. They are gathered together."""

    name: str
    piece: int
    parameters: tuple[str, ...]


@dataclass(frozen=True)
class Placement:
    stages: int
    #: The stage of each piece.
    piece_stages: tuple[int, ...]
    parameters: Mapping[str, ParameterInfo]
    #: The stages that hold each parameter, ascending. Several stages make it a tied copy.
    holders: Mapping[str, tuple[int, ...]]
    #: Every rank keeps every buffer; this stage's copy is the one that counts.
    buffer_stages: Mapping[str, int]
    #: In forward order, and then those that the example does not use. Units may share parameters.
    units: tuple[Unit, ...]
    #: Every MoE layer that was found, partitioned or not.
    experts: tuple[ExpertLayer, ...]
    #: The plain tensor attributes that stay on the host.
    host_attributes: frozenset[str] = frozenset()
    #: For each module with `get_extra_state` and `set_extra_state`, the stages that run it.
    extra_state_stages: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    #: The mesh axes that passes added, outermost first.
    axes: tuple[Axis, ...] = ()
    layouts: Mapping[str, ParameterLayout] = field(default_factory=dict)

    @property
    def expert_degree(self) -> int:
        return max((layer.degree for layer in self.experts), default=1)

    def first_replica_of(self, name: str) -> int:
        """The first that runs a module, or updates a buffer: not all of them run a partitioned expert."""
        for layer in self.experts:
            for index, member in enumerate(layer.members):
                if f"{name}.".startswith(f"{member}."):
                    return layer.owner_of(index)
        return 0
