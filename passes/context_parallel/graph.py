"""Gives each node of one graph its step: by tokens, by heads or channels where tokens mix, or undivided."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import fx

from stagecut.compiler import StagecutError, info, specs
from stagecut.passes.context_parallel.tokens import Tokens, is_within
from stagecut.passes.division.propagation import Needs, wishes
from stagecut.passes.division.rules import Rules
from stagecut.passes.division.states import PARTIAL, SHARED, WHOLE, Split, State, join
from stagecut.passes.division.steps import Step, draws, is_item, is_tensor, shape, torch_name
from stagecut.passes.tensor_parallel.products import Product, parts_of, unit_of

#: Gives the step that makes what is needed of a node, or None if it is to be undivided.
AsNeeded = Callable[[fx.Node, Needs], Step | None]


class GraphDivision:
    """The steps, from the last node to the first. Inputs and weights that are undivided come `SHARED`."""

    def __init__(
        self, tokens: Tokens, ranks: int, results: Mapping[fx.Node, State], as_needed: AsNeeded | None = None
    ) -> None:
        self.tokens, self.analysis, self._ranks = tokens, tokens.analysis, ranks
        self._as_needed = as_needed or functools.partial(by_rule, tokens.rules)
        self.steps: dict[fx.Node, Step] = {self.analysis.nodes[-1]: Step(WHOLE, results)}
        #: The nodes that a rank computes whole, though it has or needs only a part.
        self.without_rule: list[fx.Node] = []
        for node in reversed(self.analysis.nodes[:-1]):
            if not is_item(node):
                self._set(node, self._decide(node) or Step.undivided(node, SHARED))

    def _set(self, node: fx.Node, step: Step) -> None:
        self.steps[node] = step
        for item in filter(is_item, node.users):
            self.steps[item] = Step(step.item(item.args[1]), {})  # type: ignore[arg-type]

    def _decide(self, node: fx.Node) -> Step | None:
        tokens = self.tokens
        if node in tokens.rules.uneven:
            self.without_rule += [node] * (node in tokens.mixed)
            return tokens.steps.get(node)
        if node in tokens.steps:
            return self._before_exchange(node) or tokens.steps[node]
        if node.op in ("placeholder", "get_attr"):
            return None
        asked = self._asked(node) if tokens.can_divide(node) else [[SHARED]]
        needs = [join(each) if each else None for each in asked]
        step = self._as_needed(node, needs)
        is_part = any(isinstance(need, Split) for need in needs)
        if step is None:
            gathers = any(map(tokens.is_wide, node.all_input_nodes))
            self.without_rule += [node] * (node in tokens.mixed and _is_float(node) and (is_part or gathers))
        return step

    def _asked(self, node: fx.Node) -> list[list[State]]:
        """What the readers of each result ask for."""
        if is_tensor(node):
            return [self._wishes(node)]
        asked: list[list[State]] = [[] for _ in specs(node)]
        for item in node.users:
            asked[item.args[1]] += self._wishes(item)  # type: ignore[index]
        return asked

    def _wishes(self, value: fx.Node) -> list[State]:
        """A reader that works by tokens takes a mixed value from an exchange, so it is made by channels."""
        steps, tokens = self.steps, self.tokens
        asked = {user: steps[user].wants[value] for user in value.users if value in steps[user].wants}
        by_tokens = [
            user for user, want in asked.items() if isinstance(want, Split) and self._is_by_tokens(user)
        ]
        if value not in tokens.mixed or not by_tokens:
            return list(asked.values())
        others = [want for user, want in asked.items() if user not in by_tokens]
        if others and isinstance(joined := join(others), Split):
            return [joined.complete()]
        wanted = asked[by_tokens[0]]
        assert isinstance(wanted, Split)
        product, sizes = tokens.products.get(by_tokens[0]), shape(value)
        dim = product.summed if product and product.source is value else len(sizes) - 1
        if dim == wanted.dim or sizes[dim] < self._ranks:
            return list(asked.values())
        unit = unit_of(self.analysis, tokens.products, Product(value, dim, dim, sizes[dim], 0), self._ranks)
        return [*others, parts_of(dim, sizes[dim], self._ranks, unit)]

    def _is_by_tokens(self, node: fx.Node) -> bool:
        return self.steps[node] is self.tokens.steps.get(node)

    def _before_exchange(self, node: fx.Node) -> Step | None:
        """Moves an exchange back to the product, where the value is smallest and one exchange serves all."""
        tokens, own = self.tokens, self.tokens.steps[node].item(0)
        if node in tokens.trunk or node in tokens.products or info(node).call or node.op == "placeholder":
            return None
        if len(tokens.origins[node]) > 1:  # Such as an adapter's sum, whose terms would each need one.
            return None
        asked = self._asked(node)
        if not isinstance(own, Split) or any(is_within(want, own) for each in asked for want in each):
            return None
        needs = [join(each) if each else None for each in asked]
        if not all(need is None or isinstance(need, Split) for need in needs):
            return None
        is_normed = torch_name(node) in ("layer_norm", "rms_norm") and any(
            isinstance(need, Split) and need.dim == len(shape(node)) - 1 for need in needs
        )
        step = None if is_normed or draws(node) else by_rule(tokens.rules, node, needs)
        sources = [each for each in node.all_input_nodes if each in tokens.splits]
        return step if step and all(isinstance(step.wants.get(each), Split) for each in sources) else None

    def settle(self, given: Mapping[fx.Node, State]) -> None:
        """Chooses between `WHOLE` and `SHARED` for what is undivided, from the first node to the last.

        Every weight is `SHARED`, so what follows from one stays so. A backward of the user's own need not be
        linear in the gradient, and so it gets all of it.
        """
        steps, fixed = self.steps, self.analysis.fixed
        rules = self.tokens.rules
        unsure = {node for node in self.analysis.nodes if rules.has_own_backward(node)}
        # One that only may get such a backward is watched instead, if weights would be in the way.
        watched = {node for node in self.analysis.nodes if rules.may_get_own_backward(node)} - unsure
        unsure |= {
            node for node in watched if not any(map(self.trained_weights, fixed if node in fixed else [node]))
        }
        unsure |= fixed if unsure & fixed else set()
        undivided = {node for node in self.analysis.nodes[:-1] if _is_undivided(node, steps[node])}
        # Past the last divided work, a whole gradient saves its exchange.
        last: set[fx.Node] = set()
        for node in reversed(self.analysis.nodes[:-1]):
            ends = steps[self.analysis.nodes[-1]].wants.get(node, WHOLE) is WHOLE
            readers = [user for user in node.users if user.op != "output" and _trains(user)]
            if ends and (node in undivided or is_item(node)) and last.issuperset(readers):
                last.add(node)
        for node in self.analysis.nodes[:-1]:
            step = steps[node]
            if node.op in ("placeholder", "get_attr"):
                self._set(node, replace(step, made=given.get(node, WHOLE)))
            elif node in undivided:
                state = self._undivided(node, node in unsure, node in last)
                is_watched = node in watched and state is SHARED
                edit = (lambda _, node=node: rules.watch_backward(node)) if is_watched else None
                self._set(node, Step(state, dict.fromkeys(step.wants, state), edit))

    def _undivided(self, node: fx.Node, is_unsure: bool, is_last: bool) -> State:
        weights = self.trained_weights(node)
        if is_unsure and weights and node.target in self.tokens.rules.ir.experts:
            raise StagecutError(
                f"The experts at {node.target!r} have a backward of their own that mixes tokens and is not "
                f"linear, or a gradient hook, so the ranks cannot share the gradient of {weights[0]}. Move "
                "that to their caller, or freeze their weights."
            )
        if is_unsure and weights:
            raise StagecutError(
                f"{info(node).origin.path} cannot be opened, and has its own backward or gradient hook, "
                f"so the ranks cannot share the gradient of {weights[0]}. Give its autograd function a "
                "KernelRule in rules=, let the module be opened, or freeze its weights."
            )
        if is_unsure:
            return WHOLE
        held = [self.steps[each].item(0) for each in node.all_input_nodes if _trains(each) or not specs(each)]
        is_shared = weights or node in self.analysis.fixed or not _trains(node)
        is_gathered = any(isinstance(each, Split) for each in held)
        return SHARED if is_shared or SHARED in held or (is_gathered and not is_last) else WHOLE

    def trained_weights(self, node: fx.Node) -> list[str]:
        call, known = info(node).call, self.tokens.rules.trainable
        return [name for name in call.parameters if name in known] if call and _trains(node) else []

    def held(self, node: fx.Node) -> State:
        """The state in which the graph best returns a value."""
        state = self.steps[node].item(0)
        return WHOLE if state is PARTIAL else state

    def wanted(self, node: fx.Node) -> State:
        return join(wishes(node, self.steps))


def _is_undivided(node: fx.Node, step: Step) -> bool:
    return step.made is SHARED and not step.edit and not is_item(node) and {*step.wants.values()} <= {SHARED}


def by_rule(rules: Rules, node: fx.Node, needs: Needs) -> Step | None:
    if not any(isinstance(need, Split) for need in needs) or WHOLE in needs:
        return None
    step = rules.step(node, needs)
    # Ranks that share an index must draw the same for it.
    is_shared = step and isinstance(made := step.item(0), Split) and made.overlaps
    return None if is_shared and draws(node) else step


def _trains(node: fx.Node) -> bool:
    return any(spec.requires_grad for spec in specs(node))


def _is_float(node: fx.Node) -> bool:
    return any(spec.dtype.is_floating_point for spec in specs(node))
