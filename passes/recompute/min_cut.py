"""Lets functorch's min-cut partitioner choose which activations of a module to keep."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from stagecut.compiler import flatten, unflatten
from stagecut.passes.private import eager_backend, recomputing_freely


def partition(joint: fx.GraphModule, inputs: Any, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Keeps the fewest bytes from which all else follows without a matrix product or a random draw."""
    from functorch.compile import min_cut_rematerialization_partition  # type: ignore[import-untyped]

    with recomputing_freely():
        return min_cut_rematerialization_partition(joint, inputs, **options)


def backend(graph: fx.GraphModule, inputs: Any) -> Callable[..., Any]:
    """For `torch.compile`: runs torch's own kernels, so it needs no compiler and draws the same numbers."""
    return eager_backend(partition)(graph, inputs)


def estimate(module: nn.Module, args: Any, kwargs: Any) -> tuple[int, int]:
    """The bytes that a call on fake tensors keeps, and those that its backward computes again."""
    from functorch.compile import aot_function, nop

    state = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    tensors, layout = flatten((args, kwargs))
    sizes = [0, 0]

    def run(*values: torch.Tensor) -> Any:
        args, kwargs = unflatten(layout, values[len(state) :])
        return flatten(
            torch.func.functional_call(module, dict(zip(state, values, strict=False)), args, kwargs)
        )[0]

    def measure(joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
        forward, backward = partition(joint, inputs, **options)
        weights = _storages(forward.graph.find_nodes(op="placeholder")[: len(state)])
        kept = _storages(forward.graph.output_node().args[0][options["num_fwd_outputs"] :])  # type: ignore[index]
        computed = {node.name for node in forward.graph.nodes if node.op == "call_function"}
        again = _storages([node for node in backward.graph.nodes if node.name in computed])
        sizes[0] = sum(size for key, size in kept.items() if key not in weights)
        sizes[1] = sum(size for key, size in again.items() if key not in weights and key not in kept)
        return forward, backward

    values = [*state.values(), *tensors]
    with values[0].fake_mode:  # type: ignore[attr-defined]
        aot_function(run, nop, partition_fn=measure)(*values)
    return sizes[0], sizes[1]


def _storages(nodes: Any) -> dict[torch.UntypedStorage, int]:
    storages = [each.untyped_storage() for node in nodes for each in flatten(node.meta.get("val"))[0]]
    return {each: each.nbytes() for each in storages}
