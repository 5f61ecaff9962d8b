"""The IR that passes edit."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import fx, nn

from stagecut.compiler.errors import StagecutError, near_matches, printable, require_choice
from stagecut.compiler.execution.environment import Environment
from stagecut.compiler.execution.interpreter import GraphCall
from stagecut.compiler.graph.groups import Group, find_groups
from stagecut.compiler.graph.nodes import CHANGES_UNCOUNTED, NodeInfo, Override, TensorSpec, has_info, info
from stagecut.compiler.graph.primitives import tensor_inputs
from stagecut.compiler.graph.scopes import body_of, copy_nodes, fold_scopes, open_call
from stagecut.compiler.hardware.machines import Machine
from stagecut.compiler.ir import bodies, cutting, experts, patterns, queries, reports
from stagecut.compiler.ir.effects import keep_for_effect
from stagecut.compiler.ir.layouts import Layouts
from stagecut.compiler.ir.overrides import Overrides, replace_node, wrapping
from stagecut.compiler.ir.pinned import Pinned
from stagecut.compiler.ir.printing import format_ir, format_override
from stagecut.compiler.ir.selectors import Selector, ancestors, as_selectors, select
from stagecut.compiler.ir.shape_inference import Inference
from stagecut.compiler.ir.substitutions import Substitutions
from stagecut.compiler.ir.well_formed import verify_structure
from stagecut.compiler.lowering.fake_model import FakeModel
from stagecut.compiler.lowering.lower import Lowered, Setting
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.model.axes import EXPERT, Axis, MeshShape, with_axis
from stagecut.compiler.model.blocks import count_calls, find_blocks
from stagecut.compiler.model.layouts import ParameterLayout
from stagecut.compiler.model.overrides import SPLIT_BACKWARD, own_forward
from stagecut.compiler.model.placement import ExpertLayer, ParameterInfo
from stagecut.compiler.model.roles import describe_parameters
from stagecut.compiler.structure import map_tensors, tensors_in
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
        with_loss: bool = True,
        substitutions: Substitutions | None = None,
    ) -> None:
        self.graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        copy_nodes(lowered.graph.nodes, self.graph, copies)
        for name, node in lowered.metrics.items():
            reports.add_last_report(self.graph, name, copies[node])
        #: The names that it gives `pipe.metrics`, and what follows each training step.
        self.reported = list(lowered.metrics)
        self.after_steps: list[reports.AfterStep] = []
        self.target = target
        #: Whether the microbatch's shape is a guess, since the user gave no example.
        self.assumed = assumed
        self.pinned = pinned
        #: Whether this run is for the loss alone. If not, it is for the model's output.
        self.with_loss = with_loss and lowered.no_loss is None
        self.substitutions = Substitutions() if substitutions is None else substitutions
        #: The MoE layers, by the path of their experts.
        self.experts: dict[str, ExpertLayer] = {layer.path: layer for layer in lowered.experts}
        self.layouts = Layouts(setting, self.experts)
        self.inference = Inference(setting, lowered.context, self.layouts)
        #: The mesh axes that passes added, outermost first.
        self.axes: tuple[Axis, ...] = ()
        #: How passes use them, as in "tensor:sequence".
        self.modes: set[str] = set()
        self.overrides = Overrides(pinned.overrides) if pinned else Overrides.built_in(setting)
        #: The stage of each piece, and the schedule that runs them.
        self.piece_stages: tuple[int, ...] = (0,)
        self.schedule = "1f1b"
        #: The modules that the user keeps whole, also inside a folded call, each with the reason.
        self.leaves: dict[str, str] = {}
        #: What passes chose, by a name of their own. A rerun finds it in `pinned.decisions`.
        self.decisions: dict[str, Any] = {}
        #: Lines for the plan to print.
        self.notes: list[str] = []
        self.lowered, self.setting = lowered, setting
        self._blocks: list[str] | None = None
        self.open_where(lambda node: node.target == "")
        self._open_metrics()

    def _open_metrics(self) -> None:
        """Passes then see which outputs it reads, and need not make whole logits for one that reads none."""
        function = self.setting.objective.metrics
        for node in self.graph.find_nodes(op="call_function", target=function) if function else ():
            if not info(node).effects.state and not self.why_closed(node):
                open_call(node)

    @property
    def modules(self) -> Mapping[str, nn.Module]:
        """The model's modules by path. Passes read them and leave them as they are."""
        return self.setting.skeleton.modules

    @property
    def machine(self) -> Machine:
        """The rates that costs are estimated for."""
        return self.target.machine

    @property
    def author(self) -> str:
        """The name of the pass that is running."""
        return self.inference.author

    def info(self, node: fx.Node) -> NodeInfo:
        """The node's origin, shapes and dtypes, effects, cost and piece."""
        if not has_info(node):
            self.inference.refresh(node.graph, until=node)
        return info(node)

    def refresh(self, until: fx.Node | None = None) -> None:
        """Infers shapes and costs again after edits, up to this node. The end of a pass does so by itself."""
        self.inference.refresh(self.graph, until)

    def find(self, selector: Any = None, *, role: str | None = None) -> list[fx.Node]:
        """The calls of a module class or path glob, or of a function such as `torch.tanh`, in order.

        `role` is "block", "embedding", "head", "router", "expert" or "loss".
        """
        self._complete()
        return queries.find(self, selector, role)

    def select(self, selectors: Iterable[Selector]) -> set[str]:
        """The paths of the modules that match. A selector that matches none is an error."""
        paths, replaced = set(), self.substitutions.replaced()
        for selector in (selectors,) if isinstance(selectors, str | type) else selectors:
            # What matched before a pass replaced it still does.
            former: list[str] = []
            with contextlib.suppress(StagecutError):
                former = select(replaced, selector)
            with contextlib.suppress(StagecutError) if former else contextlib.nullcontext():
                paths.update(select(self.modules, selector))
            paths.update(path for path in former if path in self.modules)
        return paths

    def parameters(self) -> dict[str, ParameterInfo]:
        """The model's parameters by name, each with its shape and role."""
        skeleton, experts = self.setting.skeleton, self.experts.values()
        return describe_parameters(skeleton, self.lowered.graph, experts, self.repeated_blocks())

    def size_of(self, parameters: Iterable[str]) -> int:
        return self.setting.skeleton.size_of(set(parameters))

    def repeated_blocks(self) -> list[str]:
        if self._blocks is None:
            calls = count_calls(self.lowered.graph)
            self._blocks = find_blocks(self.setting.skeleton, self.experts, calls)
        return self._blocks

    def groups(self) -> list[Group]:
        self._complete()
        return find_groups(self.graph)

    def why_closed(self, node: fx.Node) -> str | None:
        """Why the node cannot be opened, or None if it can."""
        details = self.info(node)
        if any(not each.replaces for each in details.overrides):
            return "a pass wrapped it"
        if needed := self.overrides.needing_forward(node.target if node.op == "call_module" else None):
            return f"{needed[0].author} overrides its forward"
        if details.call is None or not (details.call.flat or isinstance(details.value, TensorSpec)):
            return "it is not a recorded call"
        if any(layer.caller == node.target and layer.degree > 1 for layer in self.experts.values()):
            return "its experts are partitioned"
        objective = self.setting.objective
        if node.target in (objective.loss, objective.metrics) and not details.call.as_graph:
            # Lowering followed its branches on this batch's values, as it was going to run as itself.
            return details.call.opaque or self.inference.why_opaque(node)
        return details.call.opaque

    @property
    def has_reentrant_checkpoint(self) -> bool:
        """Whether the model calls torch's `checkpoint` with `use_reentrant=True`."""
        return self.lowered.script.reenters

    def names_in_reach(self, node: fx.Node) -> set[str]:
        """Those in the user's code that a call can run, also in branches that lowering did not take."""
        call = self.info(node).call
        if call is None or call.line is None or not call.line.call.all_names:
            return set()
        return {*call.line.call.all_names, *Reach.of_all([call.line], call.script).names}

    def _require_openable(self, node: fx.Node) -> None:
        if reason := self.why_closed(node):
            raise StagecutError(f"{info(node).origin.path or 'The model'} cannot be opened: {reason}.")

    def open(self, node: fx.Node) -> list[fx.Node]:
        """Replaces a call by the calls and operations inside it, and returns those."""
        self._require_openable(node)
        return open_call(node)

    def open_where(self, wanted: Callable[[fx.Node], bool]) -> None:
        """Opens module calls, at any depth, for as long as they are wanted and are not leaves."""
        self._complete()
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

    @contextlib.contextmanager
    def opened(self, selector: Any) -> Iterator[None]:
        """Opens the matching modules, and those around them, and folds them back afterwards."""
        self._complete()
        paths = self.select(as_selectors("selector", selector))
        wanted = paths | ancestors(paths)
        already_open = {scope for node in self.graph.nodes for scope in info(node).scopes}
        pending = list(self.graph.find_nodes(op="call_module"))
        while pending:
            node = pending.pop()
            if node.op == "call_module" and node.target in wanted:
                if reason := self.why_closed(node):
                    kind = info(node).origin.module_class.__name__
                    self.note(f"{self.author} could not look inside {kind}: {reason}.")
                else:
                    pending += open_call(node)
        yield
        if self.substitutions.pending:
            return
        verify_structure(self.graph, self.modules, self.lowered.graph)
        self.inference.refresh(self.graph)
        fold_scopes(self.graph.nodes, lambda scope: scope not in already_open)

    def fold(self, paths: Iterable[Any]) -> list[fx.Node]:
        """Folds each opened call of these modules, or functions, into one node.

        The node runs the module's own forward, unless a pass changed what was inside.
        """
        wanted = set(paths)
        self.inference.refresh(self.graph)
        return fold_scopes(self.graph.nodes, lambda scope: scope.target in wanted)

    def inside(self, node: fx.Node) -> fx.Graph | None:
        """A copy of what a call does, to read."""
        call = self.info(node).call
        return None if call is None or call.opaque else body_of(call)

    def runs_class_forward(self, node: fx.Node) -> bool:
        """Whether the node runs just what its module's class defines, so that a pass may rely on that."""
        details = self.info(node)
        if node.op != "call_module" or details.overrides or (details.call and details.call.as_graph):
            return False
        return not (
            self.overrides.needing_forward(node.target) or own_forward(self.modules[str(node.target)])
        )

    def flattened(self, node: fx.Node, keeps: Callable[[fx.Node], bool] = lambda _: False) -> fx.Graph:
        """A copy of what a call does, to edit, with every call in it opened that can be.

        It has a placeholder for each of the call's `tensor_inputs`, and returns None for a result that
        nothing reads. Leaves, the callers of experts and the calls that it `keeps` stay closed.
        """
        self._require_openable(node)
        callers = {layer.caller for layer in self.experts.values()}

        def stays_closed(each: fx.Node) -> bool:
            if each.op == "call_module" and each.target in self.leaves:
                info(each).leaf = self.leaves[str(each.target)]
            return bool(each.target in callers or info(each).leaf or self.why_closed(each) or keeps(each))

        return bodies.flattened(node, stays_closed, self.inference)

    def likeness(self, node: fx.Node) -> Hashable:
        """Equal for calls that can share one flattened graph."""
        inside = self.setting.skeleton.subtree(self.info(node).origin.path)
        closed = (path in self.leaves or bool(self.overrides.needing_forward(path)) for path in inside)
        return bodies.likeness(node), tuple(closed)

    def replace_inside(self, node: fx.Node, graph: fx.Graph, inputs: Sequence[fx.Node] | None = None) -> None:
        """Runs a graph from `flattened`, of this call or an alike one, in its place. Edit the graph first."""
        bodies.replace_inside(node, graph, tensor_inputs(node) if inputs is None else inputs, self.inference)

    def fake_model(self) -> FakeModel:
        """The model on fake tensors, with each weight as the graph reads it."""
        setting, shapes = self.setting, self.layouts.graph_shapes
        return FakeModel(setting.skeleton, setting.device, setting.dtypes, lambda: None, shapes=shapes)

    def weightless(self, node: fx.Node) -> tuple[nn.Module, tuple[Any, ...], dict[str, Any]]:
        """A module that does what the node does, and its arguments, all on fake tensors: to analyse."""
        call = self.info(node).call
        if node.op != "call_module" or call is None or info(node).is_replaced:
            raise StagecutError(f"node {node.name} does not run a module's own forward.")
        fake_model = self.fake_model()
        args, kwargs = map_tensors(
            lambda each: fake_model.fake(each.shape, each.dtype, each.requires_grad, each.is_cpu),
            self.inference.fake_arguments(node),
        )
        if call.as_graph and not call.opaque:
            environment = Environment(fake_model.modules[""], self.setting.device)
            return GraphCall(node, environment), tuple(tensors_in((args, kwargs))), {}
        return fake_model.modules[str(node.target)], args, kwargs

    def replace_modules(self, selector: Any, make: Callable[[nn.Module], nn.Module]) -> None:
        """Puts `make(module)` in place of each matching module, at any depth. It is made once.

        The passes then start again on the changed model, and this call does nothing.
        """
        paths = self.select(as_selectors("selector", selector))
        if "" in paths:
            raise StagecutError("the whole model cannot be replaced. Compile the other model instead.")
        for path, module in self.modules.items():
            if path in paths:
                self.substitutions.request(path, module, functools.partial(make, module))

    def add_module(self, path: str, make: Callable[[], nn.Module]) -> None:
        """Adds `make()` at `path`, for `graph.call_module(path, ...)`. It is made once."""
        parent, _, name = path.rpartition(".")
        if parent not in self.modules:
            raise StagecutError(f"{parent!r} is no module to add to. {near_matches(parent, self.modules)}")
        if isinstance(self.modules[parent], nn.Sequential | nn.ModuleList | nn.ModuleDict):
            raise StagecutError(f"{path} would become a member of a list of modules. Add it elsewhere.")
        if not name or (hasattr(self.modules[parent], name) and not self.substitutions.is_added(path)):
            raise StagecutError(f"{path!r} exists already. Use another name, or ir.replace_modules.")
        self.substitutions.request(path, None, make)

    def replace_pattern(self, pattern: Callable[..., Any], replacement: Callable[..., Any]) -> int:
        """Calls `replacement` wherever the graph computes `pattern`, and returns how often that is."""
        self._complete()
        return patterns.replace_pattern(self.graph, pattern, replacement)

    def _require_module(self, path: str) -> None:
        if path not in self.modules:
            raise StagecutError(f"{path!r} is no module of the model. {near_matches(path, self.modules)}")

    def replace_node(self, node: fx.Node, path: str, function: Callable[..., Any], *args: Any) -> fx.Node:
        """Computes the node's tensor as `function(module, *args)`, with the weights at `path` present.

        The function is not traced: it must give the same shape and dtype, and change nothing else.
        """
        self._require_module(path)
        self._complete()
        return replace_node(node, self.setting.skeleton, path, function, args, self.author)

    def wrap(
        self, node: fx.Node, wrapper: Callable[..., Any], *, label: str | None = None, compiles: bool = False
    ) -> None:
        """Runs a call as `wrapper(call, *args, **kwargs)`, which returns the same shapes and dtypes.

        A wrapper that `compiles` the call must see torch's own operations, so its backward is not split.
        """
        if not callable(wrapper) or self.info(node).call is None:
            raise StagecutError(
                f"node {node.name} cannot be wrapped by {wrapper!r}. Wrap a module's call with a function."
            )
        info(node).overrides += (replace(wrapping(wrapper, self.author, label), compiles=compiles),)
        for path in self.setting.skeleton.subtree(info(node).origin.path) if compiles else ():
            self.overrides.discard(path, SPLIT_BACKWARD)

    def override(self, path: str, label: str, apply: Callable[..., Any], *, optional: bool = False) -> None:
        """Gives a module `apply(module, forward, environment)` as its forward, wherever it is called.

        That returns the same shapes and dtypes. One that is `optional` only saves time.
        """
        self._require_module(path)
        if not callable(apply):
            raise StagecutError(f"{path} cannot be overridden by {apply!r}. Give a function.")
        if not self.pinned:
            self.overrides.add(path, Override(str(label), self.author, apply, optional=optional))
        elif not optional and all(each.label != str(label) for each in self.overrides.get(path, ())):
            raise StagecutError(
                f"it overrides {path} only for this batch or mode. Override the same modules on every run, "
                "or change one call with ir.wrap."
            )

    def add_axis(self, name: str, size: int, modes: Sequence[str] = ()) -> Axis:
        """Gives the mesh an axis of `size` ranks, which run the same graph on the same batch.

        `modes` are words for how the pass uses it. A job that follows this one's plan must have them too.
        """
        self.axes = with_axis(self.axes, Axis(name, size))
        self.modes.update(f"{name}:{mode}" for mode in modes)
        return Axis(name, size)

    def shard(
        self, parameter: str, axis: Axis, dim: int, ranges: Sequence[Iterable[range]] | None = None
    ) -> None:
        """Index i of the axis holds only `ranges[i]` of that dimension; by default, an even share.

        Every read of the parameter then gives that slice, so a module that reads it runs as its graph.
        The gradient of a row that several indices hold is the sum of theirs.
        """
        self.layouts.shard(parameter, self._known(axis), dim, ranges)

    def sum_gradient(self, parameter: str, axis: Axis) -> None:
        """Each index of the axis holds the parameter whole, and computes one term of its gradient."""
        self.layouts.sum_gradient(parameter, self._known(axis))

    def layout(self, parameter: str) -> ParameterLayout:
        return self.layouts[self.layouts.first_name(parameter)]

    def _known(self, axis: Axis) -> Axis:
        if axis not in self.axes:
            raise StagecutError(f"{axis!r} is not an axis of the mesh. Pass what ir.add_axis returned.")
        return axis

    def mesh_shape(self, stages: int) -> MeshShape:
        """How the target's ranks are arranged, if there are that many stages."""
        return MeshShape.of(self.target.world_size, stages, self.axes)

    def keep(self, node: fx.Node) -> None:
        """Has a new `call_function` node run once a microbatch for its effect. It sees only real values."""
        keep_for_effect(node)

    def report(self, name: str, node: fx.Node, *, summed: bool = False) -> None:
        """Adds, at the graph's insertion point, a node that gives this tensor to `pipe.metrics[name]`.

        A step takes its mean, weighted as the loss is, or with `summed` its sum.
        """
        keep_for_effect(self.graph.call_function(reports.report, (str(name), node, summed)))
        self.reported.append(str(name))

    def after_step(self, function: reports.AfterStep) -> None:
        """Has every rank call `function(model, metrics)` after each training step, without gradients."""
        self.after_steps.append(function)

    def divide_random(self, node: fx.Node, axis: Axis) -> None:
        """Has a random node draw other numbers on each rank of the axis, though its inputs are the same."""
        axis, details = self._known(axis), self.info(node)
        # A kernel that cannot be opened may draw without lowering seeing it.
        if axis.size > 1 and (details.effects.random or (details.call and details.call.opaque)):
            details.divided += (axis.name,)

    def recompute(self, node: fx.Node) -> None:
        """Drops a call's activations, and computes them again in the backward pass."""
        if self.info(node).call is None:
            raise StagecutError(f"node {node.name} is one operation. Recompute a module's call.")
        for source in (each for each in node.all_input_nodes if info(each).stays == CHANGES_UNCOUNTED):
            raise StagecutError(
                f"{node.target} cannot run again, as its input ({info(source).origin.source}) "
                f"{CHANGES_UNCOUNTED}. Write to a `.clone()`, or leave that block out."
            )
        info(node).context = replace(info(node).context, recompute=True)

    def offload(self, node: fx.Node) -> None:
        """Keeps what a call saves for the backward pass on the host, and fetches it ahead of that."""
        if self.info(node).call is None:
            raise StagecutError(f"node {node.name} is one operation. Offload a module's call.")
        info(node).offloaded = True

    def pin(self, node: fx.Node, stage: int) -> None:
        """Has `StageAssignment` put the node, and so its group, on this stage."""
        if isinstance(stage, bool) or not isinstance(stage, int) or stage < 0:
            raise StagecutError(f"stage={stage!r} is not valid. Stages count from 0.")
        self.info(node).pin = stage

    def cut(self, partition: cutting.Partition, **options: Any) -> None:
        """Gives each group its piece, and each piece its stage. Checkpoints record the `options`."""
        cutting.cut(self, partition, options)

    def cut_as_pinned(self) -> None:
        """Cuts where the run that placed the weights did."""
        cutting.cut_as_pinned(self)

    def set_cost(self, node: fx.Node, **parts: float) -> None:
        """Sets `forward`, `input_grad` or `weight_grad` in FLOPs, or `saved_bytes`, for one microbatch."""
        for name, value in parts.items():
            require_choice("cost", name, vars(self.info(node).cost))
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise StagecutError(f"{name}={value!r} is not valid. Use a number that is not negative.")
        self.info(node).cost, info(node).cost_given = replace(self.info(node).cost, **parts), True

    def note(self, text: str) -> None:
        """Adds a line to the plan, once."""
        if text not in self.notes:
            self.notes.append(str(text))

    def _complete(self) -> None:
        if not all(map(has_info, self.graph.nodes)):
            self.inference.refresh(self.graph)

    def partition_experts(self, degree: int) -> None:
        """Divides every MoE layer's experts over that many replicas, and inserts their exchange."""
        found = experts.with_alternatives(self.experts, self.setting.skeleton, set(self.repeated_blocks()))
        self.experts.update({path: replace(layer, degree=degree) for path, layer in found.items()})
        layers, axis = self.experts.values(), self.add_axis(EXPERT, degree)
        for layer in layers:
            self.layouts.divide_experts(layer)
        if degree > 1:
            experts.refuse_outside_reads(self.lowered.graph, layers)
            # The code that loops over a list of experts must run as itself to exchange tokens.
            self.fold(layer.caller for layer in layers)
            if not self.pinned:
                experts.add_overrides(self.overrides, layers, self.author)
            experts.ExchangeInsertion(layers, axis, self.modules, self.overrides, self.author).run(self.graph)

    def __str__(self) -> str:
        rows = self.overrides.describe(self.graph, self.setting.skeleton)
        overrides = [f"# {printable(format_override(row))}" for row in rows]
        return "\n".join([format_ir(self.graph), *overrides])
