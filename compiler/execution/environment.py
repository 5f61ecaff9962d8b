"""What a process lends to the graphs and overrides that run in it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import fx, nn

from stagecut.compiler.execution.offloading import Offloader
from stagecut.compiler.execution.ranks import Ranks
from stagecut.compiler.graph.dataflow import is_weight
from stagecut.compiler.graph.nodes import Override
from stagecut.compiler.model.overrides import SPLIT_BACKWARD


class SplitBackward(Protocol):
    """Takes weight gradients over from autograd."""

    def forward_of(self, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]: ...

    def operation(self, function: Any) -> Any: ...


@dataclass(frozen=True)
class Environment:
    model: nn.Module
    device: torch.device
    #: The IR's overrides by module path.
    overrides: Mapping[str, tuple[Override, ...]] = field(default_factory=dict)
    #: None outside a Pipeline.
    weight_gradients: SplitBackward | None = None
    ranks: Ranks = field(default_factory=Ranks)
    offloader: Offloader = field(default_factory=Offloader)

    def operation(self, node: fx.Node) -> Any:
        """The function that a node calls. A layer that runs as its graph keeps its split backward."""
        layers = [str(each.target).rpartition(".")[0] for each in node.all_input_nodes if is_weight(each)]
        if self.weight_gradients and any(SPLIT_BACKWARD in self.overrides.get(each, ()) for each in layers):
            return self.weight_gradients.operation(node.target)
        return node.target
