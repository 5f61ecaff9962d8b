"""The private names of torch that passes need. Those of `torch.compile` are slow to import, so that waits."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch


def compiler_settings(most_compilations: int) -> AbstractContextManager[Any]:
    """Also compiles again when a hook is added, which by default would be skipped."""
    from torch._dynamo import config

    return config.patch(recompile_limit=most_compilations, skip_nnmodule_hook_guards=False)


@contextmanager
def custom_gradients_kept() -> Iterator[None]:
    """Before 2.13, a compiled autograd function got a gradient of zero if its result had a second name.

    `y.mul_(2)`, `y.contiguous()` and a collective all give it one. This traces it as 2.13 does.
    """
    from torch._dynamo.variables import higher_order_ops

    tracing: Any = higher_order_ops
    collect = tracing.collect_intermediate_outputs
    tracing.collect_intermediate_outputs = lambda *args: collect(*args[:3], filter_aliased_intermediates=True)
    try:
        yield
    finally:
        tracing.collect_intermediate_outputs = collect


def backward_without_autocast() -> AbstractContextManager[Any]:
    """By default the backward is traced under the forward's autocast, also where that was switched off."""
    from torch._functorch import config

    return config.patch(backward_pass_autocast="off")


def recomputing_freely() -> AbstractContextManager[Any]:
    """Within it the min-cut partitioner may recompute all but matrix products and random draws."""
    from torch._functorch import config

    return config.patch(aggressive_recomputation=True)


def eager_backend(partition: Callable[..., Any]) -> Callable[[torch.fx.GraphModule, Any], Any]:
    """A backend that runs torch's own kernels, with the forward and backward that `partition` makes."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.backends.debugging import boxed_nop

    return aot_autograd(fw_compiler=boxed_nop, partition_fn=partition, keep_inference_input_mutations=True)


def operator_of(kernel: Any) -> Any:
    """The operator that a graph records for what `torch.library.custom_op` returns. Else `kernel`."""
    return getattr(kernel, "_opoverload", kernel)
