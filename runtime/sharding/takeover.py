"""Turns a model's parameters into this rank's shards, one at a time, and moves its buffers."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.nodes import join_path
from stagecut.compiler.model.former_weights import note_other_ids, retire
from stagecut.compiler.model.placement import Placement
from stagecut.compiler.private.modules import BUFFERS, parameters_of
from stagecut.compiler.private.tensors import (
    accumulator_hooks,
    gradient_hooks,
    post_accumulate_hooks,
    set_gradient_hooks,
    set_post_accumulate_hooks,
)
from stagecut.runtime.job.agreement import any_rank, gather_objects
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.sharding.bucket import Room
from stagecut.runtime.sharding.collectives import broadcast
from stagecut.runtime.sharding.held import Held, Site
from stagecut.runtime.sharding.layout import LocalLayouts
from stagecut.runtime.sharding.regions import Selection
from stagecut.runtime.sharding.shard import Shard, WeightSource
from stagecut.runtime.sharding.sharded_tensor import ShardedTensor
from stagecut.runtime.sharding.slices import Part, mark
from stagecut.runtime.sharding.valueless import DEVICE, NAME, Absent
from stagecut.runtime.sharding.weight_classes import add_class

#: Gives the memory of a split parameter.
Allocator = Callable[[str], Room]


def sites_by_tensor(model: nn.Module, table_name: str) -> dict[int, list[Site]]:
    sites = defaultdict(list)
    for module in model.modules():
        table = getattr(module, table_name)
        for key, tensor in table.items():
            if tensor is not None:
                sites[id(tensor)].append((table, key))
    return sites


def _site(model: nn.Module, name: str) -> Site:
    path, _, key = name.rpartition(".")
    return parameters_of(model.get_submodule(path)), key


def _become(model: nn.Module, name: str, data: torch.Tensor) -> nn.Parameter:
    """Gives the original object new contents, so that an optimizer which has it still trains."""
    original, (path, _, key) = model.get_parameter(name), name.rpartition(".")
    original.grad = None
    if type(data) is torch.Tensor and data.device.type == original.device.type:
        if data.shape != original.shape and original.is_floating_point():
            # An earlier graph may keep its accumulator, which has the old shape. Another dtype drops that.
            original.data = original.new_empty(0, dtype=torch.promote_types(original.dtype, torch.cfloat))
        original.data = data
        return original
    replacement = nn.Parameter(data, original.requires_grad)
    vars(replacement).update(vars(original) | vars(replacement))  # The model may read tags that it has set.
    try:
        torch.utils.swap_tensors(original, replacement)
    except RuntimeError:
        # It has to become a DTensor, or a view, a weak reference or an autograd graph still refers to it.
        retire(original, model.get_submodule(path), key)
        return replacement
    return original


def agreed_buffer(
    name: str, buffer: torch.Tensor, placement: Placement, mesh: Mesh, replica: int = 0
) -> torch.Tensor:
    """Collective. A copy of the value that a replica of the buffer's stage has."""
    source = mesh.first_rank_of(placement.buffer_stages.get(name, 0), replica)
    if buffer.layout != torch.strided:
        # The others may have another number of entries.
        own = buffer.detach().to("cpu", copy=True) if mesh.rank == source else None
        value = gather_objects(own, mesh.host_group)[source]
        assert value is not None
        return value.to(buffer.device)
    if buffer.is_meta and mesh.rank != source:  # It may have been computed from a weight of that stage.
        buffer = torch.empty(buffer.shape, dtype=buffer.dtype, device=mesh.device)
    if buffer.is_meta:
        raise StagecutError(f"{name} is a meta tensor on the rank that uses it. Give it values there.")
    value = buffer.detach().clone(memory_format=torch.contiguous_format)
    broadcast(value, source, mesh.world_group)
    return value


class Takeover:
    def __init__(
        self, model: nn.Module, placement: Placement, mesh: Mesh, source: WeightSource | None, offload: bool
    ) -> None:
        self._model, self._placement, self._mesh, self._source = model, placement, mesh, source
        self._check()
        names = list(placement.parameters)
        flags = any_rank([model.get_parameter(name).requires_grad for name in names], mesh.host_group)
        #: The parameters that any rank trains.
        self.trained = frozenset(itertools.compress(names, flags))
        #: Those whose public parameter is on the host.
        self.on_host = self.trained if offload else frozenset()

    def _check(self) -> None:
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        planned = {alias: info for info in self._placement.parameters.values() for alias in info.aliases}
        for name in sorted(parameters.keys() | planned.keys()):
            found = tuple(parameters[name].shape) if name in parameters else "absent"
            expected = tuple(planned[name].shape) if name in planned else "absent"
            if found != expected:
                raise StagecutError(
                    f"Parameter {name} is {found} in the model but {expected} in the program. "
                    "Compile the model again after changing it."
                )
        for name, tensor in [*parameters.items(), *self._model.named_buffers()]:
            if tensor.is_meta and self._source is None:
                raise StagecutError(
                    f"{name} is on the meta device, so it has no values. Pass weights= or seed= to Pipeline."
                )

    def dtypes(self, name: str) -> tuple[torch.dtype, torch.dtype]:
        """Of the public parameter, and of what the modules compute with."""
        layout = self._placement.layouts[name]
        return layout.master_dtype(name in self.trained), layout.compute_dtype

    @torch.no_grad()
    def parameters(self, layouts: LocalLayouts, allocate: Allocator) -> dict[str, Held]:
        """This rank's parameters, in the model's order."""
        placement = self._placement
        first_names = {alias: name for name, info in placement.parameters.items() for alias in info.aliases}
        model_order = [first_names[alias] for alias, _ in self._model.named_parameters()]
        unit_order = [name for unit in placement.units for name in unit.parameters]
        held = {}
        for name in dict.fromkeys(unit_order + model_order):
            if (taken := self._take(name, layouts, allocate)) is not None:
                held[name] = taken
        return {name: held[name] for name in model_order if name in held}

    def _take(self, name: str, layouts: LocalLayouts, allocate: Allocator) -> Held | None:
        info, layout = self._placement.parameters[name], layouts.held.get(name)
        sites = [_site(self._model, alias) for alias in info.aliases]
        original = sites[0][0][sites[0][1]]
        kind, (dtype, compute_dtype) = type(original), self.dtypes(name)
        values = self._agreed_values(name, original) if self._source is None else None
        if layout is None:
            absent = _become(self._model, name, torch.empty(info.shape, dtype=dtype, device="meta"))
            add_class(absent, Absent, kind)
            vars(absent).update({NAME: name, DEVICE: self._mesh.device})
            note_other_ids(absent, set())
            for table, key in sites:
                table[key] = absent
            return None

        hooks = gradient_hooks(original), post_accumulate_hooks(original)
        on_accumulator = accumulator_hooks(original)
        if layout.split is not None:
            local, computed, cast = allocate(name)
        else:
            device = self._mesh.device
            home = torch.device("cpu") if name in self.on_host else device
            if values is not None and layout.held == Selection.whole(info.shape):
                local, values = values.to(home, dtype), None
                local = local if layout.device_mesh is None else local.contiguous()
            else:
                local = torch.empty(layout.held.sizes, dtype=dtype, device=home)
            is_apart = compute_dtype != dtype or home != device
            computed = torch.empty_like(local, dtype=compute_dtype, device=device) if is_apart else local
            cast = None if computed is local else computed
        if self._source is not None:
            self._source.read_into(name, layout.held, local)
        elif values is not None:
            layout.held.read(values, local)

        working = public = _become(self._model, name, layout.distribute(local))
        if layout.device_mesh is not None:
            add_class(public, ShardedTensor, kind)
        # Autograd keeps hooks with a tensor's contents, which may be new. Assigning registers them again.
        set_gradient_hooks(public, hooks[0])
        set_post_accumulate_hooks(public, hooks[1])
        if computed is not local or layout.device_mesh is not None:
            working = nn.Parameter(computed, public.requires_grad)
            if issubclass(kind, nn.Parameter):
                working.__class__ = kind  # The model may tell its weights apart by their class.
            if compute_dtype != dtype:
                working.grad_dtype = dtype
        held = Held(Shard(info, public, layout.held, layout.owned), layout, working, sites, original, cast)
        held.lost_hooks = bool(on_accumulator) and not accumulator_hooks(working)
        if not self._mesh.alone and (sliced := self._placement.layouts[name].sliced):
            mark(public, Part(name, frozenset(each.dim - public.ndim for each in sliced), is_stored=True))
            held.plain_class = type(public) if layout.device_mesh is None else None
        held.end_step()
        note_other_ids(public, {id(original), id(public)} - {id(working)})
        return held

    def _agreed_values(self, name: str, original: nn.Parameter) -> torch.Tensor | None:
        """The whole value that replica 0 of the first holder has, on every rank of the holding stages."""
        mesh, stages = self._mesh, self._placement.holders[name]
        group = mesh.spanning(mesh.sizes, stages)
        if not mesh.alone and mesh.stage not in stages:
            return None
        values = original.detach().to(mesh.device).resolve_conj()
        broadcast(values, mesh.first_rank_of(stages[0]), group)
        return values

    @torch.no_grad()
    def buffers(self) -> None:
        mesh, sites = self._mesh, sites_by_tensor(self._model, BUFFERS)
        for name, buffer in list(self._model.named_buffers()):
            if self._source is not None:
                value = self._source.buffer(name).to(mesh.device)
            else:
                value = buffer.to(mesh.device)
                agreed = value if mesh.alone else agreed_buffer(name, value, self._placement, mesh)
                # The model may have views of it.
                is_same = agreed is value or (value.layout == torch.strided and torch.equal(value, agreed))
                value = value if is_same else agreed
            for table, key in sites[id(buffer)]:
                table[key] = value
        for path, module in self._model.named_modules():
            attributes: dict[str, Any] = vars(module)
            for key, value in attributes.items():
                stays = join_path(path, key) in self._placement.host_attributes
                if type(value) is torch.Tensor and not value.is_meta and not stays:
                    attributes[key] = value.to(mesh.device)
