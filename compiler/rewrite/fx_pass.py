"""Runs a pass that was written for `torch.fx`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.nodes import NodeInfo, has_info, info, set_info
from stagecut.compiler.graph.primitives import SIDE_INPUTS
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.ir.selectors import Selector, as_selectors
from stagecut.compiler.ir.shape_inference import fake_value
from stagecut.compiler.lowering.fake_model import FakeModel, attribute_ids
from stagecut.compiler.private.dispatch import FakeTensor
from stagecut.compiler.private.tensors import version_of
from stagecut.compiler.rewrite.pass_manager import Pass, pass_name

_LITERALS = (fx.Node, int, float, str, type(None), type(...), torch.dtype)
_NAME_KEY = "stagecut_node"
_SIDE_KEYWORD = "stagecut_side_inputs"


@dataclass(frozen=True)
class FxPass(Pass):
    """Runs `function(graph_module)`, which returns a `GraphModule`, a `PassResult`, or None.

    `inside` names modules to open for it. The modules that it sees have shapes but no values.
    """

    function: Callable[[fx.GraphModule], Any]
    inside: Sequence[Selector] = ()

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise StagecutError(f"FxPass takes a function of a GraphModule, not {self.function!r}.")
        object.__setattr__(self, "inside", as_selectors("inside", self.inside))
        object.__setattr__(self, "__name__", pass_name(self.function))

    def run(self, ir: IR) -> None:
        with ir.opened(self.inside):
            fake_model = FakeModel(ir.setting.skeleton, ir.setting.device, ir.setting.dtypes, lambda: None)
            module, constants = _export(ir.graph, fake_model)
            called = {str(node.target) for node in ir.graph.find_nodes(op="call_module")}
            before = _state_of(fake_model, called)
            result = self.function(module)
            result = module if result is None else getattr(result, "graph_module", result)
            if not isinstance(result, fx.GraphModule):
                raise StagecutError(
                    f"it returned a {type(result).__name__}, not a GraphModule or PassResult."
                )
            if changed := [
                name for name, now in _state_of(fake_model, called).items() if before[name] != now
            ]:
                raise StagecutError(
                    f"it edits {changed[0]} in place, but sees only a copy. Use ir.replace_modules."
                )
            _adopt_modules(ir, result, fake_model)
            if not ir.substitutions.pending:
                ir.graph = _imported(result, ir.graph, constants)


def _state_of(fake_model: FakeModel, called: set[str]) -> dict[str, Any]:
    def state(module: nn.Module) -> Any:
        weights = [(id(each), version_of(each)) for each in module.parameters(recurse=False)]
        return attribute_ids(module), list(map(id, module.children())), weights

    return {
        path: state(fake_model.modules[path]) for each in called for path in fake_model.skeleton.subtree(each)
    }


def _export(source: fx.Graph, fake_model: FakeModel) -> tuple[fx.GraphModule, dict[str, Any]]:
    """fx writes a graph out as Python source, so constants that have no literal become attributes."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    constants: dict[str, Any] = {}

    def argument(value: Any) -> Any:
        if isinstance(value, _LITERALS):
            return copies[value] if isinstance(value, fx.Node) else value
        constants[name := f"_constant{len(constants)}"] = value
        return graph.create_node("get_attr", name)

    for node in source.nodes:
        if node.op == "call_module" and not node.target:
            raise StagecutError("the model cannot be opened, so there is no graph to give to an fx pass.")
        named = {_SIDE_KEYWORD if key == SIDE_INPUTS else key: each for key, each in node.kwargs.items()}
        args, kwargs = fx.node.map_aggregate((node.args, named), argument)
        target = node.name if node.op == "placeholder" else node.target
        copies[node] = set_info(graph.create_node(node.op, target, args, kwargs, node.name), info(node))
        copies[node].meta["val"] = fake_value(fake_model, info(node).value)
        # Of all metadata, `fx.Transformer` carries only a few keys over to the nodes that it makes.
        copies[node].meta["custom"] = {_NAME_KEY: node.name}
    vars(fake_model.modules[""]).update(constants)
    return fx.GraphModule(fake_model.modules[""], graph), constants


def _adopt_modules(ir: IR, result: fx.GraphModule, fake_model: FakeModel) -> None:
    """Asks for the modules that the pass made. If any is new, the passes will start again."""
    for node in result.graph.find_nodes(op="call_module"):
        path, module = str(node.target), result.get_submodule(str(node.target))
        state = [*module.parameters(), *module.buffers()]
        weightless = any(isinstance(each, FakeTensor) for each in state)
        original = fake_model.modules.get(path)
        # A pass may work on a deep copy of the whole GraphModule.
        if original is not None and repr(module) == repr(original) and (weightless or not state):
            continue
        if weightless:
            raise StagecutError(
                f"it builds {path} from weights, but sees only a weightless copy. Use ir.replace_modules."
            )
        if original is None:
            ir.add_module(path, functools.partial(_given, module))
        else:
            ir.replace_modules(path, functools.partial(_given, module))


def _given(module: nn.Module, *_: nn.Module) -> nn.Module:
    return module


def _imported(result: fx.GraphModule, source: fx.Graph, constants: dict[str, Any]) -> fx.Graph:
    originals = {node.name: node for node in source.nodes}
    graph, copies = fx.Graph(), dict[fx.Node, Any]()
    for node in result.graph.nodes:
        if node.op == "get_attr" and node.target in constants:
            copies[node] = constants[str(node.target)]
            continue
        named = {SIDE_INPUTS if key == _SIDE_KEYWORD else key: each for key, each in node.kwargs.items()}
        args, kwargs = fx.map_arg((node.args, named), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, node.name)
        if details := _known_details(node, originals):
            set_info(copies[node], details)
    for new, old in zip(
        graph.find_nodes(op="placeholder"), source.find_nodes(op="placeholder"), strict=False
    ):
        set_info(new, info(old))
    return graph


def _known_details(node: fx.Node, originals: dict[str, fx.Node]) -> NodeInfo | None:
    if has_info(node):
        return replace(info(node))
    parent = originals.get(node.meta.get("custom", {}).get(_NAME_KEY))
    if parent is None:
        return None
    known = info(parent)
    if (parent.op, parent.target) == (node.op, node.target):
        return replace(known)
    return NodeInfo(
        known.origin, context=known.context, scopes=known.scopes, piece=known.piece, pin=known.pin
    )
