"""`compile`: from a model and a list of passes to a program."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from stagecut.adapter.conventions import conventions_for
from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.objective import Objective, plain_batch
from stagecut.compiler.program import Compilation, Program
from stagecut.compiler.rewrite.debugging import PassPrinter
from stagecut.compiler.rewrite.pass_manager import PassLike
from stagecut.compiler.structure import map_tensors
from stagecut.compiler.target import Target
from stagecut.passes import BlockGrouping, FuseKernels, LeafFusion, StageAssignment
from stagecut.runtime.job.mesh import default_device_type, pick_device
from stagecut.runtime.model.taken_model import refuse_if_taken


def compile(
    model: nn.Module,
    passes: Sequence[PassLike] | None = None,
    *,
    example: Any = None,
    loss: Callable[[Any, Any], Any] | None = None,
    loss_keys: Sequence[str | int] = (),
    targets: Callable[[Any], Any] | None = None,
    metrics: Callable[[Any, Any], Mapping[str, torch.Tensor]] | None = None,
    target: Target | None = None,
    debug: str | None = None,
) -> Program:
    """Lowers the model and runs the passes. It needs no weights or process group, and changes nothing.

    `example` is one microbatch. `loss(output, microbatch)` replaces the model's own loss, with the
    keys or positions in `loss_keys` withheld from forward. `targets(microbatch)` is a microbatch's
    weight in the step's mean. `metrics(output, microbatch)` returns a dict of tensors for `pipe.metrics`,
    and `loss` may return one too, as `(loss, dict)`. `target` is the job to plan for. `debug` prints each
    pass's "time", and with it the "ir" or its "diff".
    """
    if not isinstance(model, nn.Module):
        raise StagecutError(f"compile takes a torch.nn.Module, not a {type(model).__name__}.")
    refuse_if_taken(model)
    observer = None if debug is None else PassPrinter(debug)
    if passes is None:
        passes = default_passes()
    if not isinstance(passes, list | tuple):
        raise StagecutError(f"passes= is a {type(passes).__name__}. Pass a list, in the order to run them.")
    conventions = conventions_for(model)
    keys = (loss_keys,) if isinstance(loss_keys, str | int) else tuple(loss_keys)
    objective = Objective(conventions, loss, keys, targets, metrics)
    assumed = example is None
    if assumed and (example := conventions.example(model)) is None:
        raise StagecutError(
            f"compile cannot guess the inputs of {type(model).__name__}. Pass example=: one microbatch, as a "
            "mapping of forward's keyword arguments or a tuple of its positional ones."
        )
    example = map_tensors(lambda tensor: tensor.detach().clone(), plain_batch(example, "example"))
    if not assumed and (missing := objective.missing_loss_keys(example)):
        raise StagecutError(missing)
    planned_for = target or Target(world_size=int(os.environ.get("WORLD_SIZE", 1)))
    if planned_for.device == "auto":
        planned_for = replace(planned_for, device=default_device_type())
    with _on_own_gpu() if planned_for.device == "cuda" else contextlib.nullcontext():
        compilation = Compilation(model, passes, objective, example, assumed, planned_for, observer)
    if target is not None:
        compilation.check_fits()
    return Program(compilation)


def default_passes() -> list[PassLike]:
    return [LeafFusion(), BlockGrouping(), FuseKernels(), StageAssignment()]


@contextlib.contextmanager
def _on_own_gpu() -> Iterator[None]:
    """Lowering opens a CUDA context, and those of all ranks would otherwise take memory on the first GPU."""
    with torch.cuda.device(torch.cuda.current_device() if torch.cuda.is_available() else -1):
        # Too few GPUs are no obstacle to planning.
        with contextlib.suppress(StagecutError):
            pick_device("cuda")
        yield
