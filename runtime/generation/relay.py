"""Runs each part on its owner, while every rank of the pipeline runs the glue around it.

The owner sends the call's result, and what the call did to its arguments and to shared state. Blocks that
follow each other on one rank form a *run* and share a message: between them all ranks pass on a `Remote` in
place of the result.
An embedding whose shape all ranks can foresee joins the run after it, and so does the glue that adds it up.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.overrides import with_forward
from stagecut.compiler.model.placement import Placement
from stagecut.compiler.private.modules import parameters_of
from stagecut.compiler.python_state.holders import ABSENT
from stagecut.compiler.rng import set_torch_rng_state, torch_rng_state
from stagecut.compiler.structure import flatten, map_tensors, tensors_in, unflatten
from stagecut.runtime.generation.arguments import Arguments
from stagecut.runtime.generation.channel import Channel
from stagecut.runtime.generation.gradients import Edge
from stagecut.runtime.generation.parts import Part
from stagecut.runtime.generation.remote import Remote, StandIn, fetched
from stagecut.runtime.generation.shared_state import SharedState, Update
from stagecut.runtime.generation.weights import PartWeights, Weights


@dataclass(eq=False)
class _Result:
    """One tensor of a part's result, which only the owner has until it is fetched."""

    part: Part
    value: Tensor | None
    is_shared: bool = False


@dataclass
class _Run:
    owner: int
    arguments: Arguments
    generators: Any
    #: The last one. A call that changes shared state, or is made with gradients on, ends the run.
    part: Part
    #: Embeddings, and what the glue made of them. They go with the run's message.
    carried: list[_Result] = field(default_factory=list)
    update: Update | None = None
    edge: Edge | None = None
    #: Whether the last part's later calls can go without a message. The owner decides.
    may_wait: bool = False


class Relay:
    """Lasts for one `generate`. `begin` is called before each exchange with other ranks."""

    def __init__(
        self,
        model: nn.Module,
        parts: Sequence[Part],
        weights: PartWeights,
        channel: Channel,
        placement: Placement,
        cache_types: tuple[type, ...],
        device: torch.device,
        begin: Callable[[], None],
        state: SharedState,
    ) -> None:
        self._state, self._has_others = state, len(channel.ranks) > 1
        self._parts, self._weights, self._channel = parts, weights, channel
        self._streams = weights.streams
        self._cache_types, self._device, self._begin = cache_types, device, begin
        self._sites = defaultdict(list)
        self._stand_ins: Weights = {}
        for name, info in placement.parameters.items():
            for path, _, key in (alias.rpartition(".") for alias in info.aliases):
                self._sites[name].append((parameters_of(model.get_submodule(path)), key))
        for part in parts:
            for name in part.parameters:
                layout = placement.layouts[name]
                stand_in = Remote.shaped(layout.shape, layout.compute_dtype, device)
                vars(stand_in).update(vars(model.get_parameter(name)))
                stand_in.fetch = functools.partial(self._fetch_weight, part, name)
                self._stand_ins.setdefault(name, stand_in)
        #: The weights that the glue has read, which every rank now has.
        self._fetched: Weights = {}
        #: What the blocks return that need not send it: a layout, with a slot for each tensor.
        self._returns: dict[Part, tuple[int, Any]] = {}
        #: What each embedding was last given, and the shape and dtype of what it returned.
        self._lookups: dict[Part, tuple[Any, tuple[torch.Size, torch.dtype]]] = {}
        self._called: set[Part] = set()
        self._run: _Run | None = None
        #: The path of the part that is running, which only this rank knows of.
        self._inside: str | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            # The stand-ins refer to this object, and the gathered weights must not wait for a collection.
            undo.callback(self._stand_ins.clear)
            undo.callback(
                self._install, {name: table[key] for name, ((table, key), *_) in self._sites.items()}
            )
            self._install(self._stand_ins)
            for part in self._parts:
                if not self._has_others and not self._streams:
                    self._install(self._weights.of(part))
                elif part.module is not None:
                    forward = functools.partial(self._call, part, part.module.forward)
                    undo.enter_context(with_forward(part.module, forward))
            yield

    def _install(self, weights: Weights) -> None:
        for name, weight in weights.items():
            for table, key in self._sites[name]:
                table[key] = weight

    def _call(self, part: Part, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._inside is not None:
            return forward(*args, **kwargs)
        self._begin()
        runs_here = part.owner == self._channel.place
        if self._run and self._run.owner != part.owner:
            self.end_run()
        for each in _remotes((*args, *kwargs.values())):
            if (result := vars(each).get("result")) is None or result.part.owner != part.owner:
                each.fetch()
        weights = self._weights.of(part)
        if self._run is None:
            generators = torch_rng_state(self._device) if runs_here else None
            self._run = _Run(part.owner, Arguments(self._cache_types, runs_here), generators, part)
        run, output, watch = self._run, None, None
        run.arguments.add(map(_if_shared, (*args, *kwargs.values())))
        given = _described(args, kwargs) if isinstance(part.module, nn.Embedding) else None
        is_foreseen = given and part in self._lookups and self._lookups[part][0] == given
        records = self._has_others and torch.is_grad_enabled()
        waits = (is_foreseen or part in self._returns) and not records
        if records:
            run.edge = Edge(part.path, self._state.code.line())
        if runs_here:
            if self._has_others and (run.arguments.code or part not in self._state.without_code):
                watch = self._state.begin(part, run.arguments.code)
            if watch and watch.code.writes_uncounted:
                run.arguments.expect_uncounted_writes()
            self._inside = part.path
            self._install(weights)
            try:
                output = forward(*map(_real, args), **{key: _real(each) for key, each in kwargs.items()})
            finally:
                self._inside = None
                self._install({name: self._stand_ins[name] for name in weights})
            if self._streams:
                self._weights.release(part, weights)
            if watch:
                run.update = self._state.end(part, watch, is_awaited=not waits)
        if waits and not is_foreseen:
            return self._put_off(part, output)
        if waits:
            spec = self._lookups[part][1]
            if runs_here and (type(output) is not Tensor or (output.shape, output.dtype) != spec):
                _refuse_change(part, "shape")
            return self._carried(part, output, *spec)
        run.part, is_first = part, part.is_followed and part not in self._called
        if runs_here and (given or is_first):
            is_quiet = not run.update and (not watch or watch.is_quiet(run.arguments.has_objects))
            run.may_wait = is_quiet and not self._state.glue_asks_for_class
        output, may_wait = self.end_run(output, part.path)
        if given and may_wait and type(output) is Tensor and output.device.type == self._device.type:
            self._lookups[part] = given, (output.shape, output.dtype)
        if is_first and may_wait and _is_plain(output):
            tensors, layout = flatten(output)
            self._returns[part] = len(tensors), layout
        self._called.add(part)
        return output

    def end_run(self, output: Any = None, path: str = "blocks") -> tuple[Any, bool]:
        """Returns the owner's `output`, and whether the others can do without it for a while next time."""
        run, self._run = self._run, None
        if run is None:
            return output, True
        topic, known = f"{path} in generate", run.arguments.known
        for result in run.carried:
            result.is_shared = True
        if run.owner != self._channel.place:
            find = functools.partial(self._state.find, run.part, run.arguments.code)
            message = self._channel.share(run.owner, topic, known=known, find=find)
            output, carried, changes, generators, edits, recorded, may_wait = message
            for result, value in zip(run.carried, carried, strict=True):
                result.value = value
            for edit in edits:
                if edit.subject is not ABSENT:
                    edit.apply()
            changes.apply()  # Last, since an edit may also add to a list that is an argument.
            if generators is not None:
                set_torch_rng_state(generators, self._device)
            if run.edge:
                run.edge.guard_copies(recorded, known)
            return output, may_wait
        carried = [result.value for result in run.carried]
        edits, names = run.update or ([], None)
        changes, stays = run.arguments.changes((output, carried, edits) if edits else (output, carried))
        recorded = None
        if run.edge:
            sent = output, changes, [each.new for each in edits]
            recorded = run.edge.guard(sent, [*changes.edits, *edits], known, stays)
        # Numbers that a block drew must not set the ranks' samples apart.
        generators = now if (now := torch_rng_state(self._device)) != run.generators else None
        may_wait = run.may_wait and changes.only_caches
        message = output, carried, changes, generators, edits, recorded, may_wait
        self._inside = path
        try:
            self._channel.share(run.owner, topic, message, known, stays, names)
        finally:
            self._inside = None
        return output, may_wait

    def _put_off(self, part: Part, output: Any) -> Any:
        count, layout = self._returns[part]
        values: Sequence[Tensor | None] = [None] * count
        if part.owner == self._channel.place:
            values, found = flatten(output)
            if found != layout:
                _refuse_change(part, "structure")
        remotes = [Remote.shaped((), torch.float32, self._device) for _ in values]
        for remote, value in zip(remotes, values, strict=True):
            result = vars(remote)["result"] = _Result(part, value)
            remote.fetch, remote.is_described = functools.partial(self._fetch_result, result), False
        return unflatten(layout, remotes)

    def _carried(self, part: Part, value: Tensor | None, shape: torch.Size, dtype: torch.dtype) -> Remote:
        assert self._run
        remote = Remote.shaped(shape, dtype, self._device)
        self._run.carried.append(result := _Result(part, value))
        vars(remote)["result"] = result
        remote.fetch, remote.on_owner = functools.partial(self._fetch_result, result), self._on_owner
        return remote

    def _on_owner(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Tensor | None:
        """The other ranks compute with zeros, and keep only the shape."""
        stand_ins = [each for each in tensors_in((args, kwargs)) if isinstance(each, StandIn)]
        results = [vars(each).get("result") for each in stand_ins]
        if (
            self._inside is not None
            or not self._run
            or any(each not in self._run.carried for each in results)
        ):
            return None
        runs_here = self._run.owner == self._channel.place
        values = {id(each): vars(each)["result"].value if runs_here else each.zeros() for each in stand_ins}
        args, kwargs = map_tensors(lambda each: values.get(id(each), each), (args, kwargs))
        output = function(*args, **kwargs)
        if output is args[0]:
            return stand_ins[0]
        if output.device != args[0].device:
            return None
        part = vars(stand_ins[0])["result"].part
        return self._carried(part, output if runs_here else None, output.shape, output.dtype)

    def _fetch_result(self, result: _Result) -> Tensor:
        if not result.is_shared and self._inside is None:
            self.end_run()
        if not result.is_shared and self._inside is None:
            result.value = self._channel.share(
                result.part.owner, f"{result.part.path} in generate", result.value
            )
            result.is_shared = True
            self._returns.pop(result.part, None)  # It will be needed again.
        return self._refuse(f"the result of {result.part.path}") if result.value is None else result.value

    def _fetch_weight(self, part: Part, name: str) -> Tensor:
        if name not in self._fetched and self._inside is not None:
            return self._refuse(name) if (kept := self._weights.kept(name)) is None else kept
        if name not in self._fetched:
            self._begin()
            own = self._weights.keep(part, name)
            self._fetched[name] = self._channel.share(part.owner, f"{name} in generate", own)
        return self._fetched[name]

    def _refuse(self, what: str) -> NoReturn:
        raise StagecutError(
            f"In generate, {self._inside} reads {what}, which is on another rank and is not among its "
            "arguments. Pass it as an argument, or cut so that one rank has both."
        )


def _refuse_change(part: Part, what: str) -> NoReturn:
    raise StagecutError(
        f"{part.path} returned another {what} than on an earlier call in generate, which other ranks cannot "
        "foresee. Make it return the same each time, or generate on one stage."
    )


def _described(args: Any, kwargs: Any) -> Any:
    """None unless they are plain tensors and numbers."""
    values = (*args, *kwargs.values())
    if not all(type(each) in (Tensor, int, type(None)) for each in values):
        return None
    return [*kwargs], [(each.shape, each.dtype) if isinstance(each, Tensor) else each for each in values]


def _remotes(values: Sequence[Any]) -> Iterator[Remote]:
    for value in values:
        if isinstance(value, Remote):
            yield value
        elif type(value) in (tuple, list):
            yield from _remotes(value)


def _real(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_real, value))
    return fetched(value) if isinstance(value, Tensor) else value


def _if_shared(value: Any) -> Any:
    """A result that all ranks have is watched for writes, as any other argument."""
    result = vars(value).get("result") if isinstance(value, Remote) else None
    return result.value if result and result.is_shared else value


def _is_plain(output: Any) -> bool:
    items = output if type(output) is tuple else (output,)
    return all(each is None or type(each) is Tensor for each in items)
