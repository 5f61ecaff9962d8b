import os
from collections import defaultdict
from collections.abc import Hashable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import fx, nn

from stagecut.compiler import IR, Axis, Pass, StagecutError, ancestors, info, require_count, tensor_inputs
from stagecut.passes.division.calls import DividedCall, apply, weight_reads
from stagecut.passes.division.kernels import KernelRule, kernel_name, kernel_of, require_rules
from stagecut.passes.division.propagation import Analysis
from stagecut.passes.division.rules import Rules
from stagecut.passes.division.states import Split, State
from stagecut.passes.division.steps import Step, torch_name
from stagecut.passes.division.weights import choose_storage
from stagecut.passes.tensor_parallel.block import BlockDivision
from stagecut.passes.tensor_parallel.experts import expert_step, expert_weights
from stagecut.passes.tensor_parallel.products import find_products, parts_of
from stagecut.passes.tensor_parallel.sequence import by_tokens, tokens_of
from stagecut.passes.tensor_parallel.vocabulary import divide_vocabulary


@dataclass(frozen=True)
class TensorParallel(Pass):
    """Divides the matrices of each block over `degree` ranks, by heads and hidden units, and the vocabulary.

    `sequence` also divides norms, residuals and the values between blocks by tokens. `rules` has a
    `KernelRule` for kernels of your own: autograd functions, custom operators or module classes.
    """

    degree: int
    sequence: bool = False
    rules: Mapping[Any, KernelRule] = field(default_factory=dict, hash=False)
    needs: ClassVar = ("groups",)
    gives: ClassVar = ("tensor",)
    precedes: ClassVar = ("tensor", "stages")
    follows: ClassVar = ("fused loss",)

    def __post_init__(self) -> None:
        require_count("degree", self.degree)
        if not isinstance(self.sequence, bool):
            raise StagecutError(f"sequence={self.sequence!r} is not valid. Use True or False.")
        require_rules(self.rules)

    @property
    def mesh_axes(self) -> tuple[Axis, ...]:
        return (Axis("tensor", self.degree),)

    def run(self, ir: IR) -> None:
        if self.degree == 1:
            return
        axis = ir.add_axis("tensor", self.degree, ["sequence"] * self.sequence)
        if ir.pinned:
            stored = choose_storage(ir, axis, ())
            survey = _Survey(self, ir, stored)
        else:
            survey, stored = self._choose(ir, axis)
        for line in survey.notes():
            ir.note(f"TensorParallel: {line}")
        apply(ir, survey.calls, stored, axis)
        for line in divide_vocabulary(ir, Rules(self.rules), axis, survey.calls):
            ir.note(f"TensorParallel: {line}")

    def _choose(self, ir: IR, axis: Axis) -> tuple["_Survey", dict[str, State]]:
        survey = _Survey(self, ir, None)
        reads = list(weight_reads(ir, survey.calls))
        idle = survey.idle_matrices({name for name, _ in reads})
        stored = choose_storage(ir, axis, [*reads, *idle.items()])
        if not any(isinstance(stored[name], Split) for name in stored.keys() - idle):
            raise StagecutError(
                f"degree={self.degree} divides nothing: no block has a matrix product that is at least "
                f"{self.degree} wide and can be reached. Use a smaller degree, name other blocks with "
                f"BlockGrouping(blocks=[...]), or put TensorParallel before the passes that wrap "
                f"blocks. {' '.join(survey.notes())}".strip()
            )
        return survey if survey.shares_layouts(stored) else _Survey(self, ir, stored), stored


class _Survey:
    """Analyses one of each set of alike calls. Those whose weights are `stored` differently are not alike."""

    def __init__(self, options: TensorParallel, ir: IR, stored: Mapping[str, State] | None) -> None:
        self._options, self._ir, self._stored, self._rules = options, ir, stored, Rules(options.rules)
        self._callers = {layer.caller for layer in ir.experts.values()}
        self.calls: dict[fx.Node, DividedCall] = {}
        self._closed: dict[str, list[str]] = defaultdict(list)
        self._without_rule: dict[DividedCall, list[fx.Node]] = defaultdict(list)
        known: dict[Hashable, DividedCall | None] = {}
        between: dict[fx.Node, Split] = {}
        around = ancestors(ir.repeated_blocks())
        for node in ir.graph.find_nodes(op="call_module"):
            details, arriving = ir.info(node), tuple(map(between.get, tensor_inputs(node)))
            layouts = tuple(map((stored or {}).get, details.call.parameters if details.call else ()))
            if reason := details.leaf or ir.why_closed(node):
                self._closed[reason] += [str(node.target)] * (details.block or node.target in around)
            elif details.block or any(arriving) or any(layouts):
                kind = ir.likeness(node), layouts
                if (kind, arriving) not in known:
                    known[kind, arriving] = self._divide(node, arriving, any(layouts))
                if divided := known[kind, arriving]:
                    # The first block divides its input itself, and the next ones are handed theirs so.
                    taken = tuple(each if isinstance(each, Split) else None for each in divided.inputs)
                    known.setdefault((kind, taken), divided)
                    self.calls[node] = divided
                    between |= {
                        at: each for at, each in divided.results(node).items() if isinstance(each, Split)
                    }

    def _divide(self, node: fx.Node, arriving: tuple[Split | None, ...], must: bool) -> DividedCall | None:
        analysis, ranks = Analysis(self._rules.flattened(self._ir, node), self._rules), self._options.degree
        inputs = dict(zip(analysis.graph.find_nodes(op="placeholder"), arriving, strict=True))
        if not info(node).block:
            # A norm after the last block, say.
            entering = {each: split for each, split in inputs.items() if split}
            if find_products(analysis) or not analysis.follow(entering).keys() >= set(analysis.results):
                entering = {}
            if not (entering or must):
                return None
            steps = by_tokens(analysis, analysis.propagate(lambda *_: None), entering)
            return DividedCall(str(node.target), analysis, steps, entering)
        routed = [
            each for each in analysis.nodes if each.op == "call_module" and each.target in self._callers
        ]
        experts = {each: step for each in routed if (step := self._experts(each, analysis))}
        block = BlockDivision(analysis, ranks, experts)
        entering, steps = {}, block.steps
        if self._options.sequence:
            entering = {
                at: split for at, given in inputs.items() if (split := tokens_of(block, at, given, ranks))
            }
            steps = by_tokens(analysis, steps, entering)
        divided = DividedCall(str(node.target), analysis, steps, entering)
        closed = [each for each in analysis.nodes if each not in experts and self._holds_matrices(each)]
        self._without_rule[divided] = list(dict.fromkeys(block.without_rule + closed))
        return divided

    def _holds_matrices(self, node: fx.Node) -> bool:
        call = info(node).call
        return call is not None and any(len(self._ir.layout(name).shape) > 1 for name in call.parameters)

    def _experts(self, node: fx.Node, analysis: Analysis) -> Step | None:
        if node.target not in self._ir.experts or node in analysis.fixed or info(node).leaf:
            return None
        if self._stored is None:
            weights = expert_weights(self._ir, node, self._options.degree)
        else:
            names = self._ir.experts[str(node.target)].parameters
            weights = {name: self._stored[name] for name in names if name in self._stored}
        return expert_step(self._ir, node, weights) if weights else None

    def idle_matrices(self, read: Set[str]) -> dict[str, State]:
        """By rows, the blocks' linear weights that the example leaves unused, as a cross-attention's."""
        ranks, found = self._options.degree, {}
        calls = [call for node in self.calls if (call := info(node).call)]
        for name in {name for call in calls for name in call.parameters} - read:
            owner = self._ir.modules[name.rpartition(".")[0]]
            if type(owner) is nn.Linear and name.endswith(".weight") and owner.out_features >= ranks:
                found[name] = parts_of(0, owner.out_features, ranks)
        return dict(sorted(found.items()))

    def shares_layouts(self, stored: Mapping[str, State]) -> bool:
        """It does not if, say, code outside the blocks reads a weight of one of them."""
        layouts = {
            (divided, tuple(stored.get(name) for name, _ in divided.reads(node)))
            for node, divided in self.calls.items()
        }
        return len(layouts) == len(set(self.calls.values()))

    def notes(self) -> list[str]:
        lines = [
            f"the rule for {name} is not used, since no block calls it as an autograd function, a custom "
            "operator or a module without weights."
            for name in self._rules.unused
        ]
        if self._options.sequence and not any(divided.entering for divided in self.calls.values()):
            lines.append(
                "nothing is divided by tokens: there are too few, or no block returns a value like its input."
            )
        for reason, paths in self._closed.items():
            if paths:
                first, others = paths[0] or "the model", f", like {len(paths) - 1} more," * (len(paths) > 1)
                lines.append(f"{first}{others} cannot be opened, so each rank computes it whole: {reason}.")
        costs: dict[tuple[str, str], float] = defaultdict(float)
        for divided in self.calls.values():
            for node in self._without_rule[divided]:
                name = torch_name(node) or kernel_name(kernel_of(node)).rpartition(".")[2]
                costs[name, os.path.basename(info(node).origin.source)] += info(node).cost.total
        total = sum(info(node).cost.total for node in self.calls) or 1.0
        return lines + [
            f"{name} ({source}) has no rule, so each rank computes it whole: "
            f"{cost / total:.1%} of the blocks' work."
            for (name, source), cost in costs.items()
        ]
