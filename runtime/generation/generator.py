"""One call of `generate`: the ranks agree on it, gather weights, run it, and complete its result.

Nothing is lowered. A forward call with a cache has another shape at every token, and `generate` itself
decides by values.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.ir.rounding import has_mixed_products
from stagecut.compiler.model.mixed_products import with_mixed_products
from stagecut.compiler.program import Compilation
from stagecut.compiler.rewrite.pass_manager import pass_name
from stagecut.compiler.rng import forked_torch_rng, set_torch_rng_state, torch_rng_state
from stagecut.compiler.structure import map_tensors, tensors_in
from stagecut.runtime.batches import batch_digest, digest
from stagecut.runtime.generation.arguments import replace_tensors
from stagecut.runtime.generation.channel import DIVERGED, Channel
from stagecut.runtime.generation.edits import adopt
from stagecut.runtime.generation.method import GenerateMethod
from stagecut.runtime.generation.parts import Part, find_parts
from stagecut.runtime.generation.relay import Relay
from stagecut.runtime.generation.remote import Hollow, fetched
from stagecut.runtime.generation.shared_state import SharedState
from stagecut.runtime.generation.users_code import UsersCode, users_overrides
from stagecut.runtime.generation.weights import PartWeights
from stagecut.runtime.job.agreement import AgreedError, any_rank, gather_objects, on_all_ranks, together
from stagecut.runtime.job.failures import FailureWatch
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.sharding.collectives import broadcast
from stagecut.runtime.sharding.store import ParameterStore


class Generator:
    def __init__(
        self, compilation: Compilation, mesh: Mesh, store: ParameterStore, watch: FailureWatch
    ) -> None:
        self._compilation, self._mesh, self._store, self._watch = compilation, mesh, store, watch
        self._model, self._conventions = compilation.model, compilation.objective.conventions
        self.method = GenerateMethod(self._model, compilation.skeleton.authors)
        # Before other wrappers go around them.
        self._overrides = users_overrides(compilation)

    @functools.cached_property
    def _channel(self) -> Channel:
        return Channel(self._mesh, self._watch)

    @functools.cached_property
    def _parts(self) -> list[Part]:
        compilation = self._compilation
        blocks = set(compilation.ir.repeated_blocks())
        return find_parts(compilation.skeleton, compilation.placement, blocks, self._mesh.width)

    def generate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        mesh, method = self._mesh, self.method.find()
        (args, kwargs), identities = together(lambda: self._prepare(method, args, kwargs), mesh.host_group)
        if rank := self._first_unlike(identities):
            raise AgreedError(
                f"Ranks {mesh.lead_of(rank)} and {rank} were given different arguments for generate. The "
                "ranks of one pipeline must pass the same: choose prompts by pipe.data_rank, not by rank."
            )
        run = functools.partial(method, *args, **kwargs)
        if not mesh.alone:
            run = functools.partial(self._on_ranks, method, args, kwargs)
        if has_mixed_products(self._compilation.ir.lowered.graph):
            run = functools.partial(with_mixed_products, run)
        try:
            self._store.begin_step(train=False, as_planned=False)
            result = run()
            self._store.end_step(train=False)
        except BaseException:
            self._store.abort_step()
            raise
        return result

    def _prepare(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, int]:
        if method is None:
            raise StagecutError(
                f"{type(self._model).__name__} has no generate method. Give it one, or call pipe(batch)."
            )
        mesh = self._mesh
        passes = self._compilation.passes
        if own := [pass_name(each) for each in passes if not type(each).__module__.startswith("stagecut.")]:
            warnings.warn(
                f"generate runs each module's own forward, so what {', '.join(own)} changed in the graph "
                "does not apply. Overrides and replaced modules do.",
                stacklevel=1,
            )
        if not mesh.alone:
            is_divided = mesh.world_size > mesh.replicas
            kwargs = self._conventions.generation_arguments(self._model, kwargs, is_divided)
        # Objects are left out: one rank alone may have a streamer.
        named = sorted([*zip(map(str, range(len(args))), args, strict=True), *kwargs.items()])
        compared = {key: each for key, each in named if isinstance(each, Tensor | int | float | str)}
        identity = batch_digest(compared) if mesh.world_size > mesh.replicas else 0
        return (
            tuple(map(self._moved, args)),
            {key: self._moved(each) for key, each in kwargs.items()},
        ), identity

    def _moved(self, value: Any) -> Any:
        is_data = isinstance(value, Tensor | dict | list | tuple) and tensors_in(value)
        return map_tensors(lambda tensor: tensor.to(self._mesh.device), value) if is_data else value

    def _first_unlike(self, values: list[Any]) -> int:
        """The first rank whose value is not that of its pipeline's first, or 0."""
        return next((rank for rank, each in enumerate(values) if each != values[self._mesh.lead_of(rank)]), 0)

    def _on_ranks(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        mesh, placement, channel = self._mesh, self._compilation.placement, self._channel
        authors = self._compilation.skeleton.authors
        code = UsersCode(self._model, self._parts, authors, self._overrides, [method, args, kwargs])
        weights = PartWeights(self._model, self._parts, channel.place, placement, mesh, self._store, code)
        start, caches = _Start(mesh), self._conventions.cache_types()
        state = SharedState(self._model, self._parts, channel.place, code)
        relay = Relay(
            self._model, self._parts, weights, channel, placement, caches, mesh.device, start, state
        )
        given = tuple(each for each in (*args, *kwargs.values()) if isinstance(each, caches))
        self._share_buffers()
        self._share_attributes(state)
        self._require_same_state(state)
        with self._shared_randomness(), relay.installed():
            try:
                result = replace_tensors(method(*args, **kwargs), fetched, set())
            except Exception as error:
                start(error)
                raise
            start()
            relay.end_run()
            weights.serve_until_all_finish()
            weights.finish()
        return self._completed((result, given))[0] if len(channel.ranks) > 1 else result

    def _completed(self, value: Any) -> Any:
        """With every rank's entries in its caches. It also checks that the ranks chose the same tokens."""
        channel, tensors = self._channel, list[Tensor]()

        def listed(tensor: Tensor) -> Tensor:
            tensors.append(tensor)
            return tensor

        replace_tensors(value, listed, set())
        owners = {at: each.owner for at, each in enumerate(tensors) if isinstance(each, Hollow)}
        tokens = batch_digest([each for each in tensors if not each.is_floating_point()])
        identities, missing = zip(
            *gather_objects(((tokens, len(tensors)), owners), self._mesh.host_group), strict=True
        )
        if self._first_unlike(list(identities)):
            raise AgreedError(DIVERGED)
        for rank in channel.ranks:
            owners |= missing[rank]
        for at, owner in sorted(owners.items()):
            tensors[at] = channel.share(owner, "the cache in generate", tensors[at])
        in_order = iter(tensors)
        return replace_tensors(value, lambda _: next(in_order), set())

    @contextlib.contextmanager
    def _shared_randomness(self) -> Iterator[None]:
        """A pipeline's ranks draw alike. Afterwards, generators that were alike still are."""
        mesh, device = self._mesh, self._mesh.device
        before = torch_rng_state(device)
        if mesh.replicas == 1:
            first = self._channel.share(0, "the start of generate", before)
            set_torch_rng_state(first, device)
            try:
                yield
            finally:
                if first != before:
                    set_torch_rng_state(before, device)
            return
        own = digest((int(torch.randint(2**62, (), device="cpu")), mesh.data_rank))
        after_one_draw = torch_rng_state(device)
        with forked_torch_rng(device, self._channel.share(0, "the start of generate", own)):
            seeded = torch_rng_state(device)
            yield
            drew = torch_rng_state(device) != seeded
        set_torch_rng_state(after_one_draw if any_rank([drew], mesh.host_group)[0] else before, device)

    @functools.cached_property
    def _owners_of_users_classes(self) -> list[int]:
        is_own = self._compilation.skeleton.authors.is_own
        found = {
            part.owner for part in self._parts for each in part.modules() if is_own(type(each).__module__)
        }
        return sorted(found) if len(self._channel.ranks) > 1 else []

    def _share_attributes(self, state: SharedState) -> None:
        """Those that a block has changed in training, and on its own stage alone."""
        channel, owners = self._channel, self._owners_of_users_classes
        own = state.left_by_training() if channel.place in owners else []
        for owner in owners:
            attributes = channel.share(owner, "the start of generate", own)
            for path, name, value in attributes if owner != channel.place else ():
                adopt(vars(self._model.get_submodule(path)), name, value)

    def _require_same_state(self, state: SharedState) -> None:
        if len(self._channel.ranks) == 1:
            return
        everyone = gather_objects(state.read_outside_modules(), self._mesh.host_group)
        for rank, own in enumerate(everyone):
            first = everyone[self._mesh.lead_of(rank)]
            for name, line in sorted(key for key in own.keys() & first.keys() if own[key] != first[key]):
                raise AgreedError(
                    f"generate reads {name}, which a block or its hook has changed on its own stage alone "
                    f"({line}). Keep it in an attribute of a module of your own inside the block, or set it "
                    "alike on every rank first, as with pipe.gather."
                )

    def _share_buffers(self) -> None:
        """Training changes a buffer only on the stage that uses it, and now the glue runs on all."""
        skeleton, stages = self._compilation.skeleton, self._compilation.placement.buffer_stages
        owned = {
            path for part in self._parts if part.module is not None for path in skeleton.subtree(part.path)
        }
        for name, buffer in self._model.named_buffers(remove_duplicate=False):
            if name.rpartition(".")[0] not in owned and name in stages and buffer.layout == torch.strided:
                broadcast(buffer, self._mesh.rank_of(stages[name]), self._mesh.pipeline_group)


class _Start:
    """All ranks pass it once, before any waits for another. So rejected arguments do not end the job."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._is_passed = mesh, False

    def __call__(self, error: Exception | None = None) -> None:
        def report() -> None:
            if error is not None:
                raise error

        if not self._is_passed:
            self._is_passed = True
            on_all_ranks(report, self._mesh.host_group)
