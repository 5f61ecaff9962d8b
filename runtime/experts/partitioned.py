"""This rank's side of every partitioned layer, for the graph's nodes and for modules that Python calls."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.module_tracker import ModuleTracker

from stagecut.compiler.collectives.experts import Phases, end_of_expert_calls
from stagecut.compiler.model.moe_settings import Verdicts
from stagecut.compiler.model.placement import ExpertLayer
from stagecut.runtime.experts.alternatives import Alternatives
from stagecut.runtime.experts.collectives import Headers
from stagecut.runtime.experts.dispatch import TokenExchange
from stagecut.runtime.experts.grouped import GroupExchange
from stagecut.runtime.experts.local import LocalExperts
from stagecut.runtime.experts.members import MemberState
from stagecut.runtime.experts.rounds import Rounds
from stagecut.runtime.job.mesh import Mesh

Forward = Callable[..., Any]


class PartitionedExperts:
    """The ranks of the expert group must run each layer equally often, and all or none its backward."""

    def __init__(self, model: nn.Module, layers: Sequence[ExpertLayer], mesh: Mesh) -> None:
        self._exchanges: dict[str, TokenExchange | GroupExchange] = {}
        #: What goes around each module's forward, innermost first.
        self._wrappers: dict[nn.Module, list[Callable[[Forward], Forward]]] = {}
        #: The layers whose own experts are running on the rows that have arrived.
        self._serving: set[str] = set()
        self._model, self._headers, self._are_gathered = model, None, False
        if mesh.expert_group is None:
            return
        layers = [layer for layer in layers if layer.degree > 1]
        self._headers = Headers(mesh.expert_group, mesh.device, layers)
        rounds, choosers, verdicts = Rounds(self._headers), dict[str, Alternatives](), Verdicts()
        for caller in dict.fromkeys(layer.caller for layer in layers if layer.kind == "looped"):
            self._wrap(caller, partial(partial, rounds.visit, caller))
        for layer in layers:
            if layer.kind == "looped":
                for index, path in enumerate(layer.members):
                    state = MemberState(path, model.get_submodule(path), verdicts)
                    self._wrap(path, rounds.add_member(path, layer.owner_of(index), state))
                continue
            local = LocalExperts(model, layer, mesh.expert_rank, verdicts)
            kind = TokenExchange if layer.kind in ("fused", "routed") else GroupExchange
            self._exchanges[layer.path] = kind(layer, local, rounds)
            self._wrap(layer.path, partial(partial, self._call, layer.path))
            for index, path in enumerate(layer.members):
                if index not in local.held:
                    self._wrap(path, partial(partial, local.absent_member, path))
            if layer.chooser is not None:
                if layer.chooser not in choosers:
                    choosers[layer.chooser] = Alternatives(rounds)
                    self._wrap(layer.chooser, partial(partial, choosers[layer.chooser]))
                self._wrap(layer.path, choosers[layer.chooser].add())

    def _wrap(self, path: str, wrapper: Callable[[Forward], Forward]) -> None:
        self._wrappers.setdefault(self._model.get_submodule(path), []).append(wrapper)

    def forward_of(self, module: nn.Module, forward: Forward) -> Forward:
        exchanging = forward
        for wrapper in self._wrappers.get(module, ()):
            exchanging = wrapper(exchanging)
        return forward if exchanging is forward else partial(self._either, forward, exchanging)

    def _either(self, own: Forward, exchanging: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return (own if self._are_gathered else exchanging)(*args, **kwargs)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Meanwhile a layer that runs has all of its experts, and exchanges nothing."""
        self._are_gathered = True
        try:
            yield
        finally:
            self._are_gathered = False

    def operation(self, function: Forward, path: str) -> Forward:
        """What runs for a `dispatch` or `end_of_expert_calls` node of the module at that path."""
        if function is end_of_expert_calls:
            return self._end_calls
        return partial(self._dispatch, path) if path in self._exchanges else function

    def _dispatch(self, path: str, axis: object, /, *args: Any, **kwargs: Any) -> Phases:
        next(exchange := self._phases(path, args, kwargs))
        return exchange

    def _phases(self, path: str, args: Any, kwargs: Any) -> Phases:
        next(exchange := self._exchanges[path].phases(args, kwargs))
        forward = yield
        self._serving.add(path)
        try:
            exchange.send(forward)
        finally:
            self._serving.remove(path)
        yield
        yield next(exchange)

    def _call(self, path: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if path in self._serving:
            return forward(*args, **kwargs)
        exchange = self._dispatch(path, None, *args, **kwargs)
        exchange.send(forward)
        return next(exchange)

    def _end_calls(self, axis: object) -> None:
        # A recomputation repeats calls that have been compared, and may stop before it comes here.
        if self._headers and not ModuleTracker().is_bw:
            self._headers.swap(self._headers.zeros(), None)
