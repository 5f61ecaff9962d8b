"""Writes a list of calls as one Python function.

The source names no module and no object: those are variables of its closure. So alike blocks share one
code object, and `torch.compile` makes one compilation for all of them.
"""

import functools
import keyword
import math
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from stagecut.compiler.graph.nodes import TensorSpec, specs
from stagecut.compiler.graph.primitives import RuntimeDevice, tensor_inputs
from stagecut.compiler.structure import Given

_FILE = "<stagecut graph>"
_SOURCE = """\
def make(nodes, {constants}):
    def graph({inputs}):
        nonlocal nodes
{calls}
        return {result}
    return graph
"""
_FIRST_CALL_LINE = 4
#: A node, the function that computes it, and that function's args and kwargs.
Statement = tuple[fx.Node, Callable[..., Any], Any]


def call_method(name: str, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(receiver, name)(*args, **kwargs)


def read_attribute(holder: Any, name: str) -> Any:
    return getattr(holder, name)


def generate(
    inputs: Sequence[fx.Node], statements: Sequence[Statement], result: Any, device: torch.device
) -> Callable[..., Any]:
    """A function from the values of `inputs` to `result`, a node or a structure of nodes.

    It frees each value after its last use. A node that it neither takes nor computes stands for its shape.
    """
    nodes = [node for node, _, _ in statements]
    writer = _Writer([*inputs, *nodes], device)
    kept: set[fx.Node] = set()
    fx.map_arg(result, kept.add)  # type: ignore[arg-type]
    frees = _last_uses(nodes, writer.names.keys() - kept)
    calls = []
    for node, function, (args, kwargs) in statements:
        freed = "".join(f"; del {writer.names[each]}" for each in frees[node])
        calls.append(f"        {writer.names[node]} = {writer.call(function, args, kwargs)}{freed}")
    source = _SOURCE.format(
        inputs=", ".join(f"v{place}" for place in range(len(inputs))),
        calls="\n".join(calls),
        result=writer.value(result),
        constants=", ".join(f"c{place}" for place in range(len(writer.constants))),
    )
    return _compiled(source)(nodes, *writer.constants)  # type: ignore[no-any-return]


def failed_nodes(error: BaseException) -> Iterator[fx.Node]:
    """The nodes that were running when it was raised, outermost first."""
    for frame, line in traceback.walk_tb(error.__traceback__):
        nodes = frame.f_locals.get("nodes", ()) if frame.f_code.co_filename == _FILE else ()
        if 0 <= line - _FIRST_CALL_LINE < len(nodes):
            yield nodes[line - _FIRST_CALL_LINE]


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> Any:
    defined: dict[str, Any] = {}
    exec(compile(source, _FILE, "exec"), globals(), defined)
    return defined["make"]


def _last_uses(nodes: Sequence[fx.Node], freed: Collection[fx.Node]) -> dict[fx.Node, list[fx.Node]]:
    last = {source: node for node in nodes for source in (node, *node.all_input_nodes, *tensor_inputs(node))}
    frees: dict[fx.Node, list[fx.Node]] = {node: [] for node in nodes}
    for source, user in last.items():
        if source in freed:
            frees[user].append(source)
    return frees


class _Writer:
    def __init__(self, nodes: Sequence[fx.Node], device: torch.device) -> None:
        self.names = {node: f"v{place}" for place, node in enumerate(nodes)}
        self.constants: list[Any] = []
        self._device = device

    def call(self, function: Any, args: Sequence[Any], kwargs: Any) -> str:
        if function is read_attribute and _is_name(args[1]):
            return f"{self.value(args[0])}.{args[1]}"
        if function is call_method and _is_name(args[0]) and isinstance(args[1], fx.Node):
            callee, args = f"{self.value(args[1])}.{args[0]}", args[2:]
        else:
            callee = self._constant(function)
        named = [
            f"{key}={self.value(item)}" if _is_name(key) else f"**{self.value({key: item})}"
            for key, item in kwargs.items()
        ]
        return f"{callee}({', '.join([*map(self.value, args), *named])})"

    def value(self, argument: Any) -> str:
        """Lists and dicts are new each time, as callees may edit them."""
        if isinstance(argument, fx.Node):
            if argument in self.names:
                return self.names[argument]
            return self.call(_dummy, (specs(argument)[0], self._device), {})
        if isinstance(argument, dict):
            pairs = (f"{self.value(key)}: {self.value(item)}" for key, item in argument.items())
            return "{" + ", ".join(pairs) + "}"
        if isinstance(argument, slice):
            return f"slice({self._items((argument.start, argument.stop, argument.step))})"
        if isinstance(argument, tuple):
            return f"({self._items(argument)})"
        if isinstance(argument, list):
            return f"[{self._items(argument)}]"
        if isinstance(argument, Given):
            return f"{self._constant(argument)}.value"
        if argument is None or type(argument) in (bool, int, str):
            return repr(argument)
        if type(argument) is float and math.isfinite(argument):
            return repr(argument)
        return self._constant(self._device if isinstance(argument, RuntimeDevice) else argument)

    def _items(self, items: Iterable[Any]) -> str:
        return "".join(f"{self.value(item)}, " for item in items)

    def _constant(self, value: Any) -> str:
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"


def _is_name(text: Any) -> bool:
    return (
        isinstance(text, str)
        and text.isascii()
        and text.isidentifier()
        and text not in (*keyword.kwlist, "__debug__")
    )


def _dummy(spec: TensorSpec, device: torch.device) -> torch.Tensor:
    return torch.empty((), dtype=spec.dtype, device=spec.device_for(device)).expand(spec.shape)
