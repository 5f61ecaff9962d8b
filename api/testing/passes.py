"""Checks that a pass leaves a model's results as they were."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from stagecut.compiler.errors import PassError, StagecutError
from stagecut.compiler.execution.environment import Environment
from stagecut.compiler.execution.interpreter import Interpreter
from stagecut.compiler.execution.lockstep import AllRanks
from stagecut.compiler.model.objective import Objective, own_loss, plain_batch
from stagecut.compiler.model.overrides import install_overrides
from stagecut.compiler.program import Compilation, Program
from stagecut.compiler.rewrite.pass_manager import PassLike, check_passes
from stagecut.compiler.rng import forked_rng
from stagecut.compiler.structure import map_tensors, tensors_in
from stagecut.compiler.target import Target
from stagecut.compiling import compile
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment
from stagecut.runtime.batches import Microbatches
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
    compiled_run, with_loss = functools.partial(_compiled_run, compilation, environment), program.ir.with_loss
    for microbatch in examples:
        for training in (True, False):
            reference.train(training)
            subject.train(training)
            expected = _results(reference, own_run, microbatch, with_loss)
            actual = _results(subject, compiled_run, microbatch, with_loss)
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


def _results(
    model: nn.Module, run: Callable[..., list[torch.Tensor]], microbatch: Any, has_loss: bool
) -> dict[tuple[str, str], torch.Tensor | None]:
    def seeded(with_loss: bool) -> list[torch.Tensor]:
        with forked_rng(next((each.device for each in model.parameters() if each.is_cuda), None), seed=0):
            return run(map_tensors(torch.clone, microbatch), with_loss)

    with torch.no_grad():
        results: dict[tuple[str, str], torch.Tensor | None] = {
            ("output", f"tensor {index}"): each for index, each in enumerate(seeded(False))
        }
    model.zero_grad()
    if has_loss:
        with torch.enable_grad():
            results["loss", ""] = loss = seeded(True)[0]
            if loss.requires_grad:
                loss.backward()
    results |= {("gradient of", name): each.grad for name, each in model.named_parameters()}
    return results | {("buffer", name): each for name, each in model.named_buffers()}


def _own_run(model: nn.Module, objective: Objective, microbatch: Any, with_loss: bool) -> list[torch.Tensor]:
    args, kwargs = objective.forward_arguments(model, microbatch)
    output = model(*args, **kwargs)
    if not with_loss:
        return tensors_in(output)
    return tensors_in(own_loss(output) if objective.loss is None else objective.loss(output, microbatch))


def _compiled_run(
    compilation: Compilation, environment: Environment, microbatch: Any, with_loss: bool
) -> list[Any]:
    ir, pieces = compilation.variant(microbatch, with_loss)
    values = dict(zip(ir.graph.find_nodes(op="placeholder"), tensors_in(microbatch), strict=True))
    for piece in pieces:
        inputs, outputs = piece.inputs, piece.outputs
        run = Interpreter(piece.nodes, inputs, outputs, environment, ir.lowered.context)
        given = [values[node].clone() if node in piece.overwrites else values[node] for node in inputs]
        values.update(zip(outputs, run(*given), strict=True))
    return [values[node] for node in pieces[-1].results]


def _compare(what: str, actual: Any, expected: Any, rtol: float, atol: float) -> None:
    if (actual is None) != (expected is None):
        raise AssertionError(f"{what}: only {'the model' if actual is None else 'the program'} has one.")
    if expected is not None:
        torch.testing.assert_close(
            actual, expected, rtol=rtol, atol=atol, equal_nan=True, msg=lambda text: f"{what}.\n{text}"
        )
