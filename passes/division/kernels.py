"""Rules for kernels that the analysis cannot look into."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from stagecut.compiler import StagecutError, info, specs
from stagecut.passes.division import classes
from stagecut.passes.division.labels import Label, Labels, is_pointwise, labelled
from stagecut.passes.division.steps import is_tensor, torch_name
from stagecut.passes.division.taking import zeros_unless
from stagecut.passes.private import operator_of

_PATTERN = re.compile(r"(\.\.\.)?[a-z_]*")


@dataclass(frozen=True)
class KernelRule:
    """Says along which dimensions a kernel can run on a part of its inputs, forward and backward.

    `inputs` has a pattern for some tensor arguments, by position or keyword, and `output` one for the result.
    A pattern has a letter for each dimension, or `_` for one that the kernel needs whole. A leading `...`
    stands for any dimensions that the result has too. The kernel sums over a letter that `output` lacks.
    """

    inputs: Mapping[int | str, str]
    output: str

    def __post_init__(self) -> None:
        if not isinstance(self.inputs, Mapping) or not self.inputs:
            raise StagecutError("KernelRule's inputs map arguments to patterns, as in {0: '..._', 'w': '_'}.")
        for pattern in (*self.inputs.values(), self.output):
            letters = re.findall("[a-z]", pattern) if isinstance(pattern, str) else []
            if (
                not isinstance(pattern, str)
                or not _PATTERN.fullmatch(pattern)
                or len({*letters}) < len(letters)
            ):
                raise StagecutError(
                    f"{pattern!r} is no pattern. Write another lowercase letter or `_` for each dimension, "
                    "after `...` for any number of leading ones."
                )

    def labels(self, node: fx.Node) -> Labels | None:
        produced = [_letters(self.output, len(spec.shape), node) for spec in specs(node)]
        pairs = []
        for key, pattern in self.inputs.items():
            source = dict(enumerate(node.args)).get(key) if isinstance(key, int) else node.kwargs.get(key)
            if isinstance(source, fx.Node) and is_tensor(source):
                own: list[Label] = [
                    None if each == "_" else produced[0].index(each) if each in produced[0] else each
                    for each in _letters(pattern, len(specs(source)[0].shape), node)
                ]
                pairs.append((source, own))
        # A tensor that is also passed without a pattern is needed whole there.
        others = [
            each for key, each in (*enumerate(node.args), *node.kwargs.items()) if key not in self.inputs
        ]
        fx.map_arg(others, lambda each: pairs.append((each, [])))  # type: ignore[arg-type,return-value]
        return labelled(node, pairs) if len(set(map(len, produced))) == 1 else None


def require_rules(rules: Any) -> None:
    if not isinstance(rules, Mapping) or not all(isinstance(each, KernelRule) for each in rules.values()):
        raise StagecutError("rules= maps each kernel to its stagecut.passes.KernelRule.")


def _letters(pattern: str, ndim: int, node: fx.Node) -> list[str]:
    named = pattern.removeprefix("...")
    if ndim < len(named) or (ndim > len(named) and named == pattern):
        raise StagecutError(
            f"the rule for {kernel_name(kernel_of(node))} has the pattern {pattern!r} for a tensor of {ndim} "
            f"dimensions ({info(node).origin.source}). Give it a letter or `_` for each."
        )
    return [*map(str, range(ndim - len(named), 0, -1)), *named]


def kernel_of(node: fx.Node) -> Any:
    return info(node).origin.module_class if node.op == "call_module" else node.target


def kernel_name(kernel: Any) -> str:
    """The same for an autograd function and its `apply`, and for each way to refer to a custom operator."""
    if getattr(kernel, "__name__", None) == "apply":
        kernel = getattr(kernel, "__self__", kernel)
    kernel = operator_of(kernel)
    kernel = getattr(kernel, "overloadpacket", kernel)
    if isinstance(kernel, str) or hasattr(kernel, "overloads"):
        return str(kernel)
    return f"{getattr(kernel, '__module__', '')}.{getattr(kernel, '__qualname__', kernel)}"


def is_spelled_out_activation(node: fx.Node, module: nn.Module) -> bool:
    """Whether a module is a run of pointwise operations, whose constants do not follow from its shapes."""
    call, effects = info(node).call, info(node).effects
    inner = list(call.body.nodes)[1:-1] if call and not (call.flat or call.as_graph) else []
    if (
        len(inner) < 3
        or len(node.args) != 1
        or node.kwargs
        or effects.random
        or effects.writes
        or effects.state
    ):
        return False
    if (
        not all(is_pointwise(torch_name(each) or "") for each in inner)
        or not specs(node)[0].dtype.is_floating_point
    ):
        return False
    example = torch.ones([1] * len(specs(node)[0].shape), device="cpu")
    try:
        with torch.no_grad(), _WithoutSizes():
            module.forward(example)
    except _SizeRead:
        return False
    return True


class _SizeRead(Exception):
    pass


class _WithoutSizes(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if type(result) is int or isinstance(result, tuple):
            raise _SizeRead
        return result


_HEADS = "__h_"
#: By `kernel_name`, so that their libraries need not be installed.
BUILT_IN = {
    kernel_name(zeros_unless): KernelRule({0: "..."}, "..."),
    kernel_name(classes.own_indices): KernelRule({0: "..."}, "..."),
    kernel_name(classes.is_foreign): KernelRule({0: "..."}, "..."),
    kernel_name(classes.class_statistics): KernelRule({0: "..._", 1: "..."}, "..._"),
    kernel_name(classes.token_losses): KernelRule({0: "..._", 1: "..."}, "..."),
    "transformers.modeling_flash_attention_utils._flash_attention_forward": KernelRule(
        {"query_states": _HEADS, "key_states": _HEADS, "value_states": _HEADS, "s_aux": "h"}, _HEADS
    ),
}
