"""Checks that a pass leaves a model's results as they were."""

import copy
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from stagecut.compiler.errors import PassError, StagecutError
from stagecut.compiler.execution.environment import Environment
from stagecut.compiler.execution.lockstep import AllRanks
from stagecut.compiler.model.layouts import UNSHARDED
from stagecut.compiler.model.objective import Objective, own_loss, plain_batch
from stagecut.compiler.model.overrides import install_overrides
from stagecut.compiler.program import Program
from stagecut.compiler.rewrite.pass_manager import PassLike, check_passes
from stagecut.compiler.rng import forked_rng
from stagecut.compiler.structure import map_tensors, tensors_in
from stagecut.compiler.target import Target
from stagecut.compiling import compile
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment
from stagecut.runtime.batches import Microbatch, Microbatches
from stagecut.runtime.programs.choice import Choice
from stagecut.runtime.programs.variants import Variants
from stagecut.testing.compare import ATOL, RTOL


def check_pass(
    model: nn.Module,
    the_pass: PassLike | Sequence[PassLike],
    example: Any,
    *,
    loss: Callable[[Any, Any], torch.Tensor] | None = None,
    loss_keys: Sequence[str | int] = (),
    rtol: float = RTOL,
    atol: float = ATOL,
) -> Program:
    """Raises AssertionError unless outputs, loss, gradients and buffers are the model's own, in both modes.

    One pass runs after `BlockGrouping`, or where its `needs` and `precedes` allow; a list runs as it is.
    `example` is a microbatch, or `Microbatches` of several shapes. It works on copies, in this process,
    and returns the program so that a test can see that the pass did something.
    """
    if not isinstance(model, nn.Module) or any(each.is_meta for each in model.parameters()):
        raise StagecutError("check_pass needs a torch.nn.Module with real weights. Build a small one.")
    examples = [plain_batch(each) for each in (example if isinstance(example, Microbatches) else [example])]
    passes = list(the_pass) if isinstance(the_pass, list | tuple) else _among_defaults(the_pass)
    reference, subject = copy.deepcopy(model), copy.deepcopy(model)
    originals = _state(subject)
    target = Target(device="cuda" if any(each.is_cuda for each in model.parameters()) else "cpu")
    program = compile(subject, passes, example=examples[0], loss=loss, loss_keys=loss_keys, target=target)
    compilation = program._compilation
    compilation.install()
    device, placement = program.ir.setting.device, compilation.placement
    ranks = AllRanks(placement.axes, placement.layouts, subject, device)
    environment = Environment(subject, device, program.ir.overrides, ranks=ranks)
    install_overrides(environment)
    # A replacement may hold the model's own tensors under other names.
    names = {id(tensor): name for name, tensor in _state(subject).items()}
    renamed = {name: names.get(id(tensor), name) for name, tensor in originals.items()}
    own_run = functools.partial(_own_run, reference, compilation.objective)
    alone: Any = _OneProcess(device, range(placement.stages))
    compiled_run = functools.partial(_compiled_run, Variants(compilation, alone, alone, environment))
    with_loss = program.ir.with_loss
    needs_grad = _needs_grad(copy.deepcopy(model).train(), compilation.objective, examples[0])
    for microbatch in examples:
        for training in (True, False):
            reference.train(training)
            subject.train(training)
            expected = _results(reference, own_run, microbatch, with_loss, needs_grad)
            actual = _results(subject, compiled_run, microbatch, with_loss, needs_grad)
            where = f"In {'train' if training else 'eval'} mode"
            for (kind, name), value in expected.items():
                found = actual.get((kind, renamed.get(name, name)))
                _compare(f"{where}, the pass changes the {kind} {name}".rstrip(), found, value, rtol, atol)
    return program


def _among_defaults(the_pass: Any) -> list[PassLike]:
    defaults: list[PassLike] = [LeafFusion(), BlockGrouping(), StageAssignment(1)]
    for position in (2, 3, 1):
        try:
            check_passes(passes := [*defaults[:position], the_pass, *defaults[position:]])
        except PassError:
            continue
        return passes
    return [the_pass, *defaults]


def _state(model: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _needs_grad(model: nn.Module, objective: Objective, microbatch: Any) -> bool:
    """As a forward does that always registers a hook. Any other error comes again in the real run."""
    try:
        with torch.no_grad(), _seeded(model):
            _own_run(model, objective, map_tensors(torch.clone, microbatch), with_loss=False)
    except RuntimeError:
        return True
    return False


def _seeded(model: nn.Module) -> AbstractContextManager[None]:
    return forked_rng(next((each.device for each in model.parameters() if each.is_cuda), None), seed=0)


def _results(
    model: nn.Module,
    run: Callable[..., list[torch.Tensor]],
    microbatch: Any,
    has_loss: bool,
    needs_grad: bool,
) -> dict[tuple[str, str], torch.Tensor | None]:
    def seeded(with_loss: bool) -> list[torch.Tensor]:
        with _seeded(model):
            return run(map_tensors(torch.clone, microbatch), with_loss)

    with torch.set_grad_enabled(needs_grad):
        results: dict[tuple[str, str], torch.Tensor | None] = {
            ("output", f"tensor {index}"): each for index, each in enumerate(seeded(False))
        }
    model.zero_grad()
    if has_loss:
        with torch.enable_grad():
            results["loss", ""] = seeded(True)[0]
    results |= {("gradient of", name): each.grad for name, each in model.named_parameters()}
    return results | {("buffer", name): each for name, each in model.named_buffers()}


def _own_run(model: nn.Module, objective: Objective, microbatch: Any, with_loss: bool) -> list[torch.Tensor]:
    args, kwargs = objective.forward_arguments(model, microbatch)
    output = model(*args, **kwargs)
    if not with_loss:
        return tensors_in(output)
    return _backward(
        tensors_in(own_loss(output) if objective.loss is None else objective.loss(output, microbatch))
    )


def _compiled_run(variants: Variants, batch: Any, with_loss: bool) -> list[torch.Tensor]:
    """Rehearsed as a step is, since the graph takes hooks and changing values from the model's Python."""
    microbatch = Microbatch(batch, 1.0)
    with Choice(variants, with_loss) as choice:
        (variant,) = choice.known([microbatch]) or choice.built([microbatch])
    values: dict[Any, Any] = {}
    for piece in variant.pieces:
        values |= {node: microbatch.tensors[position] for position, node in piece.batch.items()}
        given = [values[node].clone() if node in piece.overwrites else values[node] for node in piece.inputs]
        values.update(zip(piece.outputs, variant.interpreters[piece.index](*given), strict=True))
    results = [values[node] for node in variant.pieces[-1].results]
    with variant.in_backward():
        return _backward(results) if with_loss else results


def _backward(results: list[torch.Tensor]) -> list[torch.Tensor]:
    if results[0].requires_grad:
        results[0].backward()
    return results


@dataclass
class _OneProcess:
    """What programs ask of a mesh and of a store of weights, where one process has everything."""

    device: torch.device
    local_stages: range
    alone = True
    world_size = replicas = 1
    divides = UNSHARDED

    def call(self, unit: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)


def _compare(what: str, actual: Any, expected: Any, rtol: float, atol: float) -> None:
    if (actual is None) != (expected is None):
        raise AssertionError(f"{what}: only {'the model' if actual is None else 'the program'} has one.")
    if expected is not None:
        torch.testing.assert_close(
            actual, expected, rtol=rtol, atol=atol, equal_nan=True, msg=lambda text: f"{what}.\n{text}"
        )
