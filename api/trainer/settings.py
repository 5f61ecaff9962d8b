"""Finds what the modules of libraries read besides weights and buffers. No journal follows their code."""

import argparse
import dataclasses
import functools
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from stagecut.compiler.python_state.authors import Authors, package_of
from stagecut.compiler.python_state.contents import holder_of
from stagecut.compiler.python_state.holders import Attributes, Holder
from stagecut.compiler.python_state.parts import parts
from stagecut.compiler.python_state.walk import CONTAINERS, IMMUTABLE, SMALL, TORCH_KEEPS

_RECORDS = (PreTrainedConfig, types.SimpleNamespace, argparse.Namespace)


class Settings:
    """Their configs, small containers and plain tensors, at any depth."""

    def __init__(self, modules: Collection[nn.Module], authors: Authors) -> None:
        #: By the keys that a journal gives them.
        self.holders: dict[Any, Holder] = {}
        self.tensors: list[tuple[torch.Tensor, str]] = []
        bases = {kind: list(_library_classes(kind, authors)) for kind in set(map(type, modules))}
        tables = [vars(each) for each in modules if bases[type(each)]]
        self._classes = {base for each in bases.values() for base in each}
        found = [(table[name], name) for table in tables for name in table.keys() - TORCH_KEEPS]
        seen = set()
        for value, name in found:
            if type(value) in IMMUTABLE or id(value) in seen or isinstance(value, type | nn.Module):
                continue
            seen.add(id(value))
            if type(value) is torch.Tensor:
                self.tensors.append((value, name))
            elif isinstance(value, (*CONTAINERS, tuple)) and len(value) <= SMALL:
                found += [(each, name) for each in parts(value, in_full=True)]
                if holder := holder_of(value, in_full=True):
                    self.holders[id(value), Holder] = holder
            elif _is_record(value):
                table = getattr(value, "__dict__", {})
                self.holders[id(table), dict] = Attributes(table)
                found += zip(table.values(), table, strict=True)

    @functools.cached_property
    def names(self) -> set[str]:
        """Those in the methods of their classes, and in what decorators have wrapped."""
        found = [getattr(each, "fget", each) for kind in self._classes for each in vars(kind).values()]
        codes = []
        for function in found:
            if isinstance(function, types.FunctionType):
                codes.append(function.__code__)
                found.append(vars(function).get("__wrapped__"))
        for code in codes:
            codes += (each for each in code.co_consts if isinstance(each, types.CodeType))
        return {name for code in codes for name in code.co_names}


def _is_record(value: Any) -> bool:
    is_ours = package_of(type(value).__module__) == "stagecut"
    return isinstance(value, _RECORDS) or (dataclasses.is_dataclass(value) and not is_ours)


def _library_classes(kind: type, authors: Authors) -> Iterator[type]:
    bases = (each for each in kind.__mro__ if each not in (nn.Module, object))
    return (each for each in bases if not authors.is_own(each.__module__))
