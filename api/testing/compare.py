"""What "the same as the untouched model" means, for `stagecut verify`, `check_pass` and benchmarks."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

RTOL, ATOL = 1e-4, 1e-6
#: In bf16 a tensor may be off by one rounding, plus this many times the untouched model's own bf16 error.
_OWN_ERRORS = 3
#: Where that error is not known, it may be off by this many roundings.
_HALF_PRECISION_ROUNDINGS = 8


def plain_loss(
    model: nn.Module, microbatch: Any, loss: Callable[..., Tensor] | None, withheld: tuple[str | int, ...]
) -> Tensor:
    if isinstance(microbatch, Mapping):
        output = model(**{key: value for key, value in microbatch.items() if key not in withheld})
    else:
        microbatch = (microbatch,) if isinstance(microbatch, Tensor) else tuple(microbatch)
        size = len(microbatch)
        output = model(*(each for at, each in enumerate(microbatch) if not {at, at - size} & set(withheld)))
    if loss is not None:
        return loss(output, microbatch)
    if isinstance(output, Mapping):
        return output["loss"]
    if hasattr(output, "loss"):
        return output.loss
    return output[0] if isinstance(output, tuple | list) else output


def measure(
    actual: Tensor | None, expected: Tensor | None, rounded: Tensor | None = None, usual: float = 0.0
) -> tuple[float | str, float]:
    """The largest difference, and how many tolerances it is.

    `rounded` is `expected` worked out in bf16. A small tensor's error can be small by luck, so it counts as
    `usual` times its norm at least.
    """
    if actual is None or expected is None:
        if actual is expected:
            return 0.0, 0.0
        return "missing" if actual is None else "not in the untouched model", math.inf
    if actual.shape != expected.shape:
        return f"shape {list(actual.shape)}, not {list(expected.shape)}", math.inf
    if not expected.numel():
        return 0.0, 0.0
    expected = expected.detach()
    if not expected.isfinite().all():
        return "not finite in the untouched model", math.inf
    if not actual.isfinite().all():
        return "not finite", math.inf
    error = (actual.detach() - expected).abs()
    if rounded is None:
        excess = (error / (ATOL + RTOL * expected.abs())).max()
    else:
        # In 16 bits the order of a sum decides its small elements, so only whole tensors can be compared.
        own_error = max((rounded.detach() - expected).norm(), usual * expected.norm())
        if not own_error.isfinite():
            return "not finite in the untouched model in bf16", math.inf
        rounding = torch.finfo(torch.bfloat16).eps * expected.norm()
        excess = error.norm() / (ATOL + rounding + _OWN_ERRORS * own_error)
    return float(error.max()), float(excess)


def agree(actual: Tensor, expected: Tensor) -> bool:
    """Whether they match, to the precision of the coarser dtype."""
    rounding = max(torch.finfo(each.dtype).eps for each in (actual, expected))
    actual, expected = actual.to(expected.device, torch.float32), expected.float()
    if rounding <= torch.finfo(torch.float32).eps or actual.shape != expected.shape:
        return measure(actual, expected)[1] <= 1
    return bool((actual - expected).norm() <= _HALF_PRECISION_ROUNDINGS * rounding * expected.norm() + ATOL)
