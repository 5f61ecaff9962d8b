"""A weightless copy of a model, which stays as it is while the model itself is split."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from stagecut.compiler.graph.nodes import join_path
from stagecut.compiler.private.modules import (
    BUFFERS,
    CHILDREN,
    PARAMETERS,
    buffers_of,
    children_of,
    non_persistent_of,
    parameters_of,
)


@dataclass(frozen=True, eq=False)
class TensorSite:
    """One module's place for a parameter or buffer. A tied weight fills several."""

    #: Every path to it: a module can be registered twice.
    names: list[str]
    module: nn.Module
    attribute: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_parameter: bool
    persistent: bool

    @property
    def name(self) -> str:
        return self.names[0]

    def get(self) -> torch.Tensor | None:
        table = parameters_of(self.module) if self.is_parameter else buffers_of(self.module)
        return table.get(self.attribute)

    def put(self, tensor: torch.Tensor) -> None:
        if self.is_parameter:
            parameters_of(self.module)[self.attribute] = nn.Parameter(tensor, requires_grad=False)
        else:
            buffers_of(self.module)[self.attribute] = tensor.detach()


class MetaModel:
    """The model's modules and settings, with a meta tensor of its own in every site."""

    def __init__(self, model: nn.Module) -> None:
        self.root = _copy_modules(model, {})
        #: By every path, in the model's order.
        self.sites: dict[str, TensorSite] = {}
        found: dict[tuple[int, str], TensorSite] = {}
        for path, module in self.root.named_modules(remove_duplicate=False):
            for attribute, tensor in [*parameters_of(module).items(), *buffers_of(module).items()]:
                if tensor is None:
                    continue
                if (id(module), attribute) not in found:
                    found[id(module), attribute] = TensorSite(
                        [],
                        module,
                        attribute,
                        tuple(tensor.shape),
                        tensor.dtype,
                        is_parameter=attribute in parameters_of(module),
                        persistent=attribute not in non_persistent_of(module),
                    )
                site = self.sites[join_path(path, attribute)] = found[id(module), attribute]
                site.names.append(join_path(path, attribute))
        self._own: dict[int, list[TensorSite]] = {}
        for site in found.values():
            site.put(torch.empty(site.shape, dtype=site.dtype, device="meta"))
            self._own.setdefault(id(site.module), []).append(site)

    def under(self, module: nn.Module) -> list[TensorSite]:
        """The sites of one of its modules and of all that it contains."""
        return [site for each in module.modules() for site in self._own.get(id(each), ())]


def inside_out(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module, children before their parent: the order in which constructors finish."""
    for name, child in module.named_children():
        yield from inside_out(child, join_path(path, name))
    yield path, module


def _copy_modules(module: nn.Module, copies: dict[int, nn.Module]) -> nn.Module:
    # Not deepcopy: settings may be large or uncopyable, and tied sites must come apart.
    if id(module) not in copies:
        copied = copies[id(module)] = object.__new__(type(module))
        for name, value in vars(module).items():
            vars(copied)[name] = value.copy() if type(value) in (dict, list, set) else value
        for name in (PARAMETERS, BUFFERS):
            vars(copied)[name] = dict(vars(module)[name])
        vars(copied)[CHILDREN] = {
            name: None if child is None else _copy_modules(child, copies)
            for name, child in children_of(module).items()
        }
    return copies[id(module)]
