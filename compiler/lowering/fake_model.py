"""A weightless copy of the model to run while lowering, so that the model itself stays as it is."""

import contextlib
import functools
import itertools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from stagecut.compiler.graph.nodes import join_path
from stagecut.compiler.graph.primitives import carry_of, is_pending
from stagecut.compiler.model.overrides import own_forward
from stagecut.compiler.model.skeleton import Skeleton
from stagecut.compiler.private.dispatch import FakeTensor, FakeTensorMode, mark_as_parameter
from stagecut.compiler.private.modules import BUFFERS, CHILDREN, PARAMETERS, buffers_of, parameters_of
from stagecut.compiler.private.tensors import storage_id
from stagecut.compiler.structure import assemble, flatten

_SCALARS = (int, float, str, type(None))
_REGISTRIES = (PARAMETERS, BUFFERS, CHILDREN)
_EMPTY_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
_TORCH_KEEPS = frozenset(vars(nn.Module()))


class _BuffersAndIndices(dict[str, Any]):
    """Serves a module's layer index through `Module.__getattr__`, to learn whether forward reads it.

    Blocks that differ only in an index that nobody reads are alike, and are traced once.
    """

    indices: dict[str, int]
    on_read: Callable[[], None]
    on_write: Callable[[str, Any], None]

    def __setitem__(self, name: str, value: Any) -> None:
        if self.get(name) is not value:
            self.on_write(name, value)
        super().__setitem__(name, value)

    def __contains__(self, name: object) -> bool:
        if name in self.indices and sys._getframe(1).f_code.co_name == "__setattr__":
            self.on_read()
            return False  # torch lets only a tensor be assigned to a buffer.
        return name in self.indices or super().__contains__(name)

    def __missing__(self, name: str) -> int:
        self.on_read()
        return self.indices[name]


class FakeModel:
    """With `on_buffer_set`, its modules are the model's own objects, which take its attributes while `worn`.

    Then a closure or a hook that holds one of the model's modules sees what the forward pass sees.
    """

    def __init__(
        self,
        skeleton: Skeleton,
        device: torch.device,
        dtypes: Mapping[str, torch.dtype],
        on_index_read: Callable[[], None],
        on_buffer_set: Callable[[str, str, Any], None] | None = None,
        shapes: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        """`shapes` has those of the weights that a graph reads a slice of."""
        self._on_buffer_set, self._is_worn = on_buffer_set, False
        self.skeleton, self.device = skeleton, device
        self.in_bf16 = torch.bfloat16 in dtypes.values()
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        #: Fake parameters, buffers and tensor attributes by name, and their names by id.
        self.state: dict[str, torch.Tensor] = {}
        self.names: dict[int, str] = {}
        self.on_host = {} if device.type == "cpu" else skeleton.host_attributes()
        #: The fake model's counterpart of each of the model's own modules and tensors, by id.
        self.counterparts: dict[int, Any] = {}
        self.modules = {
            path: entry.live if on_buffer_set else object.__new__(entry.kind)
            for path, entry in skeleton.entries.items()
        }
        self._attributes = {path: {} if on_buffer_set else vars(each) for path, each in self.modules.items()}
        for name, spec in skeleton.parameters.items():
            shape = (shapes or {}).get(name, spec.shape)
            fake = self.fake(shape, dtypes.get(name, spec.dtype), skeleton.is_trainable(name))
            mark_as_parameter(fake)
            self._name(fake, name)
        for path, entry in skeleton.entries.items():
            self.counterparts[id(entry.live)] = self.modules[path]
            for attribute, held in entry.parameters.items():
                if held is not None:
                    live = parameters_of(entry.live).get(attribute)
                    self.counterparts[id(live)] = self.state[held]
                    # Tags such as `_no_weight_decay`.
                    tags = getattr(live, "__dict__", {}) if on_buffer_set else {}
                    fake = self.state[held]
                    vars(fake).update(_of_its_class(live, fake, skeleton) | tags | vars(fake))
        self.counterparts.pop(id(None), None)
        self._by_memory: dict[int, list[str]] = {}
        #: The addresses of each lasting tensor on the host, other than a weight.
        self.extents: dict[str, range] = {}
        for path in skeleton.entries:
            self._fill(path, on_index_read)
        #: For a buffer or tensor attribute, all that share its memory.
        self.aliases = {name: names for names in self._by_memory.values() for name in names}

    def names_of_memory(self, name: str, outside: torch.Tensor | None = None) -> tuple[str, ...]:
        """Of a lasting tensor and its views. One from `outside` the model joins them when it is first met."""
        if outside is not None and name not in self.aliases:
            self.aliases[name] = self._note_memory(outside, name)
        return tuple(self.aliases.get(name, [name]))

    @contextlib.contextmanager
    def worn(self) -> Iterator[None]:
        if self._is_worn:
            yield
            return
        own = [(module, type(module), vars(module)) for module in self.modules.values()]
        try:
            self._is_worn = True
            for path, module in self.modules.items():
                object.__setattr__(module, "__dict__", self._attributes[path])
            yield
        finally:
            self._is_worn = False
            for module, kind, attributes in own:
                object.__setattr__(module, "__dict__", attributes)
                if type(module) is not kind:
                    object.__setattr__(module, "__class__", kind)

    def fake(
        self,
        shape: Any,
        dtype: torch.dtype,
        requires_grad: bool = False,
        on_host: bool = False,
        layout: torch.layout = torch.strided,
    ) -> torch.Tensor:
        # torch makes no empty tensor of the other layouts, such as that of sparse blocks.
        layout = layout if layout in _EMPTY_LAYOUTS else torch.strided
        return self._fake_of(
            torch.empty(shape, dtype=dtype, layout=layout, device="meta"), requires_grad, on_host
        )

    def _fake_of(self, meta: torch.Tensor, requires_grad: bool, on_host: bool) -> torch.Tensor:
        device = torch.device("cpu") if on_host else self.device
        return FakeTensor(self.fake_mode, meta.requires_grad_(requires_grad), device)

    def _note_memory(self, tensor: torch.Tensor, name: str) -> list[str]:
        if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided:
            start = (storage := tensor.untyped_storage()).data_ptr()
            self.extents[name] = range(start, start + storage.nbytes())
        (names := self._by_memory.setdefault(storage_id(tensor), [])).append(name)
        return names

    def _name(self, tensor: torch.Tensor, name: str) -> None:
        self.state[name] = tensor
        self.names[id(tensor)] = name

    def _fill(self, path: str, on_index_read: Callable[[], None]) -> None:
        entry = self.skeleton.entries[path]
        state = self._attributes[path]
        # The user's own containers may have other holders too. The journal undoes what is done to them.
        shares = self._on_buffer_set and self.skeleton.authors.is_own(entry.kind.__module__)
        for name, value in vars(entry.live).items():
            is_shared = shares and name not in _TORCH_KEEPS and not isinstance(value, torch.Tensor)
            if is_shared or isinstance(value, _SCALARS):
                state[name] = value
            elif name not in _REGISTRIES:
                state[name] = self._copy(value, join_path(path, name))
        state.pop("forward", None)
        if forward := own_forward(entry.live):
            state["forward"] = self._copy(forward, None)
        state[CHILDREN] = {
            name: None if child is None else self.modules[child] for name, child in entry.children.items()
        }
        state[PARAMETERS] = {
            attribute: None if name is None else self.state[name]
            for attribute, name in entry.parameters.items()
        }
        buffers: Any = {
            name: self._copy(each, join_path(path, name)) for name, each in buffers_of(entry.live).items()
        }
        if entry.indices or self._on_buffer_set:
            buffers = _BuffersAndIndices(buffers)
            buffers.indices = {name: state.pop(name) for name in entry.indices if name in state}
            buffers.on_read = on_index_read
            buffers.on_write = functools.partial(self._on_buffer_set or (lambda *_: None), path)
        state[BUFFERS] = buffers

    def _copy(self, value: Any, name: str | None) -> Any:
        if type(value) in (dict, list, set) or (isinstance(value, dict) and not value):
            if not value:
                return value.copy()
            if isinstance(value, set):
                return set(value)
        if id(value) in self.counterparts:
            return self.counterparts[id(value)]
        if isinstance(value, torch.Tensor):
            if name is None or is_pending(value) or carry_of(value):
                return value
            copied: Any = self._fake_of(_laid_out_like(value), value.requires_grad, name in self.on_host)
            self._name(copied, name)
            tags = {key: each for key, each in vars(value).items() if isinstance(each, _SCALARS)}
            vars(copied).update(tags | vars(copied))
            self._note_memory(value, name)
        elif isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.counterparts.get(id(value.__self__), value.__self__))
        elif isinstance(value, functools.partial):
            parts: Any = [self._copy(part, None) for part in (value.func, *value.args)]
            unchanged = all(new is old for new, old in zip(parts, (value.func, *value.args), strict=True))
            return value if unchanged else functools.partial(*parts, **value.keywords)
        elif isinstance(value, dict | list | tuple) and not isinstance(value, torch.Size):
            layout = flatten(value)[1]
            items = value.values() if isinstance(value, dict) else value
            copied = assemble(layout, [self._copy(item, None) for item in items])
            getattr(copied, "__dict__", {}).update(getattr(value, "__dict__", {}))
        else:
            return value
        self.counterparts[id(value)] = copied
        return copied


def _laid_out_like(tensor: torch.Tensor) -> torch.Tensor:
    """On the meta device. Code may ask for its layout or its strides."""
    if type(tensor) is not torch.Tensor or tensor.is_nested or tensor.is_mkldnn:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    if tensor.layout == torch.strided:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return tensor.detach().to("meta")


def _of_its_class(weight: Any, fake: torch.Tensor, skeleton: Skeleton) -> dict[str, Any]:
    """The constants and methods that the user's subclass of `Parameter` adds, for a fake that lacks it."""
    kinds = type(weight).__mro__[::-1] if skeleton.weight_classes else ()
    return {
        name: types.MethodType(value, fake) if isinstance(value, types.FunctionType) else value
        for kind in kinds
        if kind.__name__ in skeleton.weight_classes
        for name, value in vars(kind).items()
        if not (name.startswith("__") or isinstance(value, property) or hasattr(torch.Tensor, name))
    }


def attribute_ids(module: nn.Module) -> tuple[int, ...]:
    """Changes when the module itself gets another class, attribute, buffer, parameter or child."""
    state = vars(module)
    members = (state[table].values() for table in _REGISTRIES)
    return tuple(map(id, itertools.chain([type(module)], state.values(), *members)))
