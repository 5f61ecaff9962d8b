"""Explains autograd's errors about writes in place that lowering did not see. Only their text tells them."""

import contextlib
from collections.abc import Iterator

from stagecut.compiler.errors import StagecutError


def writes_to_received_explained() -> contextlib.AbstractContextManager[None]:
    """What a piece receives is a leaf to autograd, unless lowering saw a write to it."""
    return _explained(
        ("leaf Variable", "in-place"),
        "The model has begun to write in place to a weight, or to a tensor from before a cut. Compute a "
        "new tensor, as with inplace=False, or write in place from the first call on.",
    )


def writes_to_saved_explained() -> contextlib.AbstractContextManager[None]:
    """Around the backward passes of a piece that has several microbatches in flight."""
    return _explained(
        ("modified by an inplace operation",),
        "A tensor was written to in place before the backward pass that needs it. This stage runs several "
        "forward passes first, so another microbatch may have done that, as when it resets running "
        "statistics or a hook steps a weight. Do that between steps, or compute a new tensor.",
    )


@contextlib.contextmanager
def _explained(marks: tuple[str, ...], message: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not all(each in str(error) for each in marks):
            raise
        raise StagecutError("\n".join([message, *getattr(error, "__notes__", ())])) from error
