"""Refuses a loss that reads what a call does not return: a weight, or a value that `forward` has kept."""

import contextlib
import functools
import math
import traceback
from collections.abc import Collection, Iterator, Sequence
from types import CodeType
from typing import Any, NoReturn

import torch
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.names import names_used, where_used
from stagecut.compiler.structure import tensors_in
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.programs.variants import Variant
from stagecut.runtime.step.call import Gradient
from stagecut.trainer.results import with_backward

_FIX = "Return it from the model's forward, and read it from the output."
#: The key under which an autograd node has the function that refuses it.
_REFUSAL = "stagecut"


class KeptValues:
    """Such a value is one microbatch's, on one stage, and has no way back into the pipeline."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        #: The names of the Python state that the user's forward code changes, and that code.
        self._names: set[str] = set()
        self._functions: set[CodeType] = set()

    def follow(self, variants: Sequence[Variant]) -> None:
        """After each run."""
        for script in {each.check.script for each in variants}:
            self._functions.update(code for code, _ in script.functions)
            self._names |= script.written if script.functions else set()

    def note(self, variants: Sequence[Variant], changes: list[Change]) -> None:
        """After a run with gradients, which has made these `changes`. A backward pass then refuses them."""
        if not self._functions:
            return
        names = {
            id(tensor): (tensor, change.names)
            for change in changes
            for tensor in tensors_in(change.holder.gained(change.old, change.new, change.key))
        }
        for tensor, known in names.values():
            if tensor.grad_fn:
                self._mark(tensor, known)
        # The glue's own have been detached.
        for variant in filter(lambda each: each.values, variants):
            for role, given in (each for line in variant.check.script.lines for each in line.kept):
                kept = variant.values.get(given)
                if role.requires_grad and kept is not None and not kept.requires_grad:
                    with_backward([kept], [True], lambda _: None)
                    self._mark(kept, names.get(id(kept), (kept, self._names))[1])

    def _mark(self, tensor: Any, names: Collection[str]) -> None:
        refuse = functools.partial(self._refuse, names, "no gradient would flow back through it")
        tensor.grad_fn.metadata[_REFUSAL] = refuse
        tensor.grad_fn.register_prehook(refuse)

    def _refuse(self, names: Collection[str], why: str, *_: Any) -> NoReturn:
        where = where_used(self._functions, names)
        raise StagecutError(
            f"The loss reads {' or '.join(sorted(names)) or 'a value'}, which the model has kept"
            f"{f' ({where})' if where else ''}, but {why}. {_FIX}"
        )

    @property
    def _may_differ(self) -> bool:
        return bool(self._names and self._mesh.pipeline_group)

    def size_of(self, gradients: Sequence[Gradient]) -> float:
        """A number for `require_same`."""
        given = (each for each in gradients if self._may_differ and isinstance(each, torch.Tensor))
        return sum(float(torch.linalg.vector_norm(each.detach())) for each in given)

    def require_same(self, sizes: Sequence[float]) -> None:
        """By rank. The pipeline would send back only the last stage's gradients."""
        for rank, size in enumerate(sizes):
            first = sizes[self._mesh.lead_of(rank)]
            if math.isfinite(size + first) and not math.isclose(size, first, rel_tol=1e-4):
                raise StagecutError(
                    "The ranks of one pipeline have computed different losses. Only the stage that sets it "
                    f"has what the model keeps in {' or '.join(sorted(self._names))}. {_FIX} "
                    "If the loss draws random numbers, seed them alike."
                )

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """On the other stages such a value is missing, or is a meta tensor."""
        try:
            yield
        except (AttributeError, LookupError, TypeError, RuntimeError) as error:
            codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
            if (
                self._may_differ
                and not isinstance(error, StagecutError)
                and self._functions.isdisjoint(codes)
            ):
                is_meta = "meta" in str(error).lower().split()
                named = set() if isinstance(error, RuntimeError) else self._names & names_used(codes[-1])
                if isinstance(error, AttributeError):
                    named |= self._names & {error.name}
                if named or is_meta:
                    self._refuse(named or self._names, "only the stage that computes it has it")
            raise


def refuse_direct_reads(loss: torch.Tensor, model: nn.Module) -> None:
    """A rank has only some weights, and nothing would sum such a gradient over the replicas."""
    names = {id(each): name for name, each in model.named_parameters()}
    seen: set[Any] = set()
    ahead: list[Any] = [loss.grad_fn]
    while ahead:
        if (node := ahead.pop()) is not None and node not in seen:
            seen.add(node)
            ahead += [following for following, _ in node.next_functions]
            if refuse := node.metadata.get(_REFUSAL):
                refuse()
            if name := names.get(id(getattr(node, "variable", None))):
                raise StagecutError(
                    f"The loss reads {name} outside a call of the model, where a rank may not have it. "
                    "Compute that term in the model's forward, and return it."
                )
