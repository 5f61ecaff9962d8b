"""The IR that passes edit."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import fx, nn

from stagecut.compiler.blocks import count_calls, find_blocks
from stagecut.compiler.errors import StagecutError
from stagecut.compiler.groups import Group, find_groups
from stagecut.compiler.lowering.lower import Lowered, Setting
from stagecut.compiler.nodes import NodeInfo, TensorSpec, info
from stagecut.compiler.pinned import Pinned
from stagecut.compiler.placement import ExpertLayer
from stagecut.compiler.printing import format_graph
from stagecut.compiler.scopes import body_of, copy_nodes, fold_scopes, open_call
from stagecut.compiler.selectors import Selector, select
from stagecut.compiler.target import Target


class IR:
    """One microbatch's way through the model, as a `torch.fx.Graph` without weights.

    A `call_module` node runs the model's own module. `open` replaces it by what it does inside, and
    `fold` undoes that. A call that returns several tensors has the flat tuple of them as its value.
    """

    def __init__(
        self,
        lowered: Lowered,
        setting: Setting,
        target: Target,
        *,
        assumed: bool,
        pinned: Pinned | None = None,
    ) -> None:
        self.graph = fx.Graph()
        copy_nodes(lowered.graph.nodes, self.graph, {})
        self.target = target
        #: Whether the microbatch's shape is a guess, since the user gave no example.
        self.assumed = assumed
        self.pinned = pinned
        #: The MoE layers, by the path of their experts.
        self.experts: dict[str, ExpertLayer] = {layer.path: layer for layer in lowered.experts}
        #: The stage of each piece, and the schedule that runs them.
        self.piece_stages: tuple[int, ...] = (0,)
        self.schedule = "1f1b"
        #: What passes chose, by a name of their own. A rerun finds it in `pinned.decisions`.
        self.decisions: dict[str, Any] = {}
        #: Lines for the plan to print.
        self.notes: list[str] = []
        self.lowered, self.setting = lowered, setting
        self._blocks: list[str] | None = None
        self.open_where(lambda node: node.target == "")

    @property
    def modules(self) -> Mapping[str, nn.Module]:
        """The model's modules by path. Passes read them and leave them as they are."""
        return self.setting.skeleton.modules

    def info(self, node: fx.Node) -> NodeInfo:
        """The node's origin, shapes and dtypes, effects, cost and piece."""
        return info(node)

    def select(self, selectors: Iterable[Selector]) -> set[str]:
        """The paths of the modules that match. A selector that matches none is an error."""
        return {path for selector in selectors for path in select(self.modules, selector)}

    def size_of(self, parameters: Iterable[str]) -> int:
        return self.setting.skeleton.size_of(set(parameters))

    def repeated_blocks(self) -> list[str]:
        if self._blocks is None:
            calls = count_calls(self.lowered.graph)
            self._blocks = find_blocks(self.setting.skeleton, self.experts, calls)
        return self._blocks

    def groups(self) -> list[Group]:
        return find_groups(self.graph)

    def why_closed(self, node: fx.Node) -> str | None:
        """Why the node cannot be opened, or None if it can."""
        details = info(node)
        if details.call is None or not (details.call.flat or isinstance(details.value, TensorSpec)):
            return "it is not a recorded call"
        if any(layer.caller == node.target and layer.degree > 1 for layer in self.experts.values()):
            return "its experts are partitioned"
        return details.call.opaque

    def open(self, node: fx.Node) -> list[fx.Node]:
        """Replaces a call by the calls and operations inside it, and returns those."""
        if reason := self.why_closed(node):
            raise StagecutError(f"{info(node).origin.path or 'The model'} cannot be opened: {reason}.")
        return open_call(node)

    def open_where(self, wanted: Callable[[fx.Node], bool]) -> None:
        """Opens module calls, at any depth, for as long as they are wanted and are not leaves."""
        pending = list(self.graph.find_nodes(op="call_module"))[::-1]
        while pending:
            node = pending.pop()
            if (
                node.op == "call_module"
                and not info(node).leaf
                and not self.why_closed(node)
                and wanted(node)
            ):
                pending += open_call(node)[::-1]

    def fold(self, paths: Iterable[str]) -> list[fx.Node]:
        """Folds each opened call of these modules into one node.

        The node runs the module's own forward, unless a pass changed what was inside.
        """
        wanted = set(paths)
        return fold_scopes(
            self.graph.nodes, lambda scope: scope.op == "call_module" and scope.target in wanted
        )

    def inside(self, node: fx.Node) -> fx.Graph | None:
        """A copy of what a call does, to read."""
        call = info(node).call
        return None if call is None or call.opaque else body_of(call)

    def partition_experts(self, path: str, degree: int) -> None:
        self.experts[path] = replace(self.experts[path], degree=degree)

    def __str__(self) -> str:
        return format_graph(self.graph.nodes, self.experts)
