"""Finds out whether routed experts can run on a part of the tokens, and on a part of their gradient."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.nodes import Override, join_path, specs
from stagecut.compiler.model.layouts import ParameterLayout
from stagecut.compiler.model.moe_calls import ExpertCall
from stagecut.compiler.model.moe_copies import Shapes
from stagecut.compiler.model.moe_settings import Verdict, Verdicts
from stagecut.compiler.model.moe_trials import Batch, Calls, Outcome, Trial, Way, tried
from stagecut.compiler.model.placement import ExpertLayer


class TokenTrials:
    """For the nodes of one model that call a fused or routed layer. Alike layers are tried once."""

    def __init__(self, modules: Mapping[str, nn.Module], layouts: Mapping[str, ParameterLayout]) -> None:
        self._modules, self._layouts, self._verdicts = modules, layouts, Verdicts()

    def of(self, node: fx.Node, layer: ExpertLayer) -> "_Trials":
        module = self._modules[layer.path]
        whole, stacked = {}, []
        for name, weight in module.named_parameters():
            # The module may have only this rank's part by now.
            layout = self._layouts.get(path := join_path(layer.path, name))
            whole[name] = tuple((layout or weight).shape)
            stacked += [name] * (not layer.members and path in layer.parameters)
        return _Trials(node, module, layer, Shapes(whole, stacked, layer.count), self._verdicts)


class _Trials:
    def __init__(
        self, node: fx.Node, module: nn.Module, layer: ExpertLayer, shapes: Shapes, verdicts: Verdicts
    ) -> None:
        self._module, self._layer, self._shapes, self._verdicts = module, layer, shapes, verdicts
        given: Any = fx.map_arg(
            (node.args, node.kwargs),
            lambda each: torch.empty(specs(each)[0].shape, dtype=specs(each)[0].dtype, device="meta"),
        )
        try:
            self._call = call = ExpertCall(layer, module, tuple(given[0]), dict(given[1]))
        except StagecutError:
            self._calls = None
            return
        rows, width = call.tokens.shape
        self._calls = Calls((max(1, rows // 2), max(1, rows - rows // 2)), width, layer.count, call.top_k)

    def mixes_tokens(self) -> bool:
        """False only if a copy shows that each token's result and gradient are its own."""
        return self._differs(self._module, Verdict(self._module, self._verdicts), "apart") is not False

    def needs_whole_gradient(self) -> bool:
        """True only if a copy shows that their backward is not linear in the gradient."""
        return bool(self._differs(self._module, Verdict(self._module, self._verdicts), "in terms"))

    def guard(self, author: str) -> Override:
        """For a call that gets a part of the tokens: stops it once a setting makes the experts mix them."""

        def apply(module: nn.Module, call: Callable[..., Any], _: Any) -> Callable[..., Any]:
            return partial(self._guarded, module, Verdict(module, self._verdicts), call)

        return Override("on its own tokens", author, apply)

    def _guarded(self, module: nn.Module, verdict: Verdict, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._differs(module, verdict, "apart"):
            raise StagecutError(
                f"After a change of their attributes or mode, the experts {type(module).__name__} mix the "
                "tokens that they are given, as a capacity limit does, and each rank has only its own. Make "
                "that change before compile, and they get all tokens."
            )
        return call(*args, **kwargs)

    def _differs(self, module: nn.Module, verdict: Verdict, how: str) -> bool | None:
        if (calls := self._calls) is None:
            return None

        def judge(trial: Trial) -> bool:
            whole: Way = partial(self._whole, trial)
            trial.warm_up(lambda: trial.outcome(whole, trial.batches(calls, 1), 1))
            other = self._apart if how == "apart" else self._in_terms
            return bool(trial.difference(calls, whole, partial(other, trial)))

        run = partial(tried, module, self._shapes, self._call.tokens, (), judge)
        return verdict.get((how, calls), run)  # type: ignore[no-any-return]

    def _apart(self, trial: Trial, batches: Sequence[Batch]) -> Outcome:
        results = []
        for batch in batches:
            module = trial.copies.make()
            run = partial(self._call.repeat, module.forward, *batch, self._layer.count)
            results.append(trial.call(module, run)[0].flatten(0, -2))
        return Outcome([torch.cat(results)])

    def _whole(self, trial: Trial, batches: Sequence[Batch]) -> Outcome:
        return self._apart(trial, [Batch(*map(torch.cat, zip(*batches, strict=True)))])

    def _in_terms(self, trial: Trial, batches: Sequence[Batch]) -> Outcome:
        """Two ranks run all tokens, and each gets a term of the gradient."""
        one, other = (self._whole(trial, batches).tensors[0] for _ in range(2))
        share = torch.linspace(0, 1, len(one), dtype=one.dtype)[:, None]
        return Outcome([share * one + (1 - share) * other])
