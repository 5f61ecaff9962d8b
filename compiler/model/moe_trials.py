"""Finds out whether two ways to run a layer's experts give the same, on small copies and made-up tokens."""

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from stagecut.compiler.model.moe import whole_numbers
from stagecut.compiler.model.moe_copies import Shapes, SmallCopies
from stagecut.compiler.model.moe_settings import TORCH_TABLES, Stamp, entries, journal_of
from stagecut.compiler.private.dispatch import TorchDispatchMode
from stagecut.compiler.private.modules import buffers_of
from stagecut.compiler.python_state.contents import Cache, Draws
from stagecut.compiler.rng import forked_rng
from stagecut.compiler.structure import tensors_in

T = TypeVar("T")
RESULT = "their results or gradients"
#: Experts with no more weights than the first are copied as they are. Up to the second that is the fallback.
_SMALL, _AFFORDABLE = 1 << 18, 1 << 24
#: Of the tokens and of the gradients, so that a threshold or a clamp acts.
_SCALES = (1.0, 16.0, 1 / 16)
#: The choices in a sample that fills a few experts up.
_MOST_CHOICES = 1 << 13
_DRAWS = {"bernoulli": 1.0} | dict.fromkeys(["rand", "randn", "uniform", "normal", "exponential"], 0.5)


class Batch(NamedTuple):
    tokens: Tensor
    choices: Tensor
    weights: Tensor


class Calls(NamedTuple):
    """What the real calls are like."""

    #: The tokens in each batch.
    rows: tuple[int, ...]
    width: int
    experts: int
    top_k: int = 1
    #: 1 if the router drops choices, and 2 if it leaves those a weight.
    drops: int = 0
    #: Each expert gets equally many rows.
    is_even: bool = False


@dataclass
class Outcome:
    #: The result for all batches, and then gradients.
    tensors: list[Tensor]
    #: For each replica, what its call has changed.
    left: list[dict[str, Any]] = field(default_factory=list)


#: Runs the batches in some way, and gives the result for all of them.
Way = Callable[[Sequence[Batch]], Outcome]


class _Watch(TorchDispatchMode):
    """Finds the coarsest dtype. Random numbers become constants, since they follow the order of the rows."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.epsilon, self.has_drawn = 0.0, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.removesuffix("_like").removesuffix("_")
        result = func(*args, **(kwargs or {}))
        self.has_drawn |= name in _DRAWS or name == "native_dropout"
        if name == "native_dropout":
            return args[0].clone(), result[1].fill_(True)
        for each in tensors_in(result):
            if each.is_floating_point():
                # A GPU may multiply fp32 matrices with the digits of fp16.
                least = 0.0 if each.is_cpu else torch.finfo(torch.float16).eps
                self.epsilon = max(self.epsilon, least, torch.finfo(each.dtype).eps)
        return result.fill_(_DRAWS[name]) if name in _DRAWS else result


class Trial:
    def __init__(self, module: nn.Module, copies: SmallCopies, arguments: Any) -> None:
        self.copies, self._watch, self._is_watching = copies, _Watch(), True
        self._journal = journal_of(module)
        self._journal.watch(arguments, "root")
        self._largest_number = max(
            (each for part in copies.make().modules() for each in whole_numbers(part).values()), default=0
        )

    def call(self, module: nn.Module, function: Callable[[], T]) -> tuple[T, dict[str, Any]]:
        """Also gives what the function leaves in that copy, and elsewhere. The latter is undone."""
        before = {name: Stamp(each) if isinstance(each, Tensor) else each for name, each in _state(module)}
        random.seed(0)
        np.random.seed(0)
        try:
            with self._watch if self._is_watching else contextlib.nullcontext():
                result = function()
            left = {
                name: each
                for name, each in _state(module)
                if name not in before or before[name] != (Stamp(each) if isinstance(each, Tensor) else each)
            }
            for change in self._journal.changes():
                if not isinstance(change.holder, Cache | Draws):
                    gained = change.holder.gained(change.old, change.new, change.key)
                    left.update(entries(min(change.names, default="an object"), list(gained)))
        finally:
            self._journal.undo()
        return result, left

    def batches(self, calls: Calls, scale: float | None) -> list[Batch]:
        """Without a scale, as many tokens as the real calls have all choose the same, to reach any limit."""
        count, top_k, copies = calls.experts, calls.top_k, self.copies
        crowd = max(_MOST_CHOICES // top_k // len(calls.rows), 2 * self._largest_number)
        most = max(24, -(-count // top_k)) if scale else crowd
        made = []
        for index, real in enumerate(calls.rows):
            rows = min(real, most + 5 * index)
            if calls.is_even:
                choices = torch.arange(count).repeat_interleave(max(1, rows // count))[:, None]
            elif scale:
                choices = torch.rand(rows, max(count, top_k)).argsort()[:, :top_k] % count
            else:
                choices = (torch.arange(top_k) % count).repeat(rows, 1)
            if calls.drops and scale:
                choices[::3, -1] = count
            sizes = len(choices), copies.widths.get(calls.width, calls.width)
            tokens = torch.randn(sizes, dtype=torch.float32) * (scale or 1) * (1 + index % 2)
            scores = (2 * torch.randn(len(choices), top_k + 1, dtype=torch.float32)).softmax(1)
            weights = scores[:, :top_k].sort(descending=True).values
            if calls.drops == 1:
                weights = weights.masked_fill(choices == count, 0)
            floats = [each.to(copies.device, copies.dtype) for each in (tokens, weights)]
            made.append(Batch(floats[0], choices.to(copies.device), floats[1]))
        return made

    def outcome(self, way: Way, batches: Sequence[Batch], scale: float | None) -> Outcome:
        """With a scale, also the gradients for a result's gradient of that size."""
        given = [Batch(*(_leaf(each) for each in batch)) for batch in batches]
        inputs = [each for batch in given for each in batch if each.requires_grad]
        # The weights' gradients take the longest.
        inputs += self.copies.weights.values() if scale == 1 else ()
        with torch.set_grad_enabled(scale is not None):
            outcome = way([_copied(batch) for batch in given])
        result = outcome.tensors[0]
        if scale and result.requires_grad:
            gradient = scale * torch.arange(result.numel(), device=result.device).sin().view(result.shape)
            outcome.tensors += self.gradients(result, inputs, gradient)
        return outcome

    def gradients(self, result: Tensor, inputs: Sequence[Tensor], gradient: Tensor) -> Sequence[Tensor]:
        def run() -> Sequence[Tensor]:
            return torch.autograd.grad(result, inputs, gradient.to(result.dtype), materialize_grads=True)

        return self.call(nn.Module(), run)[0]

    def warm_up(self, run: Callable[[], Any]) -> None:
        """Raises whatever the experts' code does if the copies do not suit it."""
        run()
        self._is_watching = self._watch.has_drawn

    def difference(self, calls: Calls, untouched: Way, other: Way) -> str | None:
        """`RESULT`, or the name of what they leave otherwise. Two samples must show it."""
        for scale in (*_SCALES, None):
            first, wanted = self._compare(calls, untouched, other, scale, seed=0)
            if not first:
                continue
            second, again = self._compare(calls, untouched, other, scale, seed=1)
            for name in (each for each in first if each in second):
                if name == RESULT or not self._is_cache(name, wanted, again):
                    return name
        return None

    def _compare(
        self, calls: Calls, untouched: Way, other: Way, scale: float | None, seed: int
    ) -> tuple[list[str], Outcome]:
        torch.default_generator.manual_seed(seed)
        batches = self.batches(calls, scale)
        try:
            wanted = self.outcome(untouched, batches, scale)
        except Exception:  # They refuse such a sample, so no real call is like it.
            return [], Outcome([])
        try:
            found = self.outcome(other, batches, scale)
        except Exception:
            return [RESULT], wanted
        names = []
        if len(found.tensors) != len(wanted.tensors):
            names.append(RESULT)
        elif not all(map(self.is_close, found.tensors, wanted.tensors)):
            # What the last digits of the tokens decide, rounding may too.
            nudged = [
                each._replace(
                    tokens=each.tokens * (1 + 4 * self._watch.epsilon * torch.randn_like(each.tokens))
                )
                for each in batches
            ]
            noisy = self.outcome(untouched, nudged, scale).tensors
            names += [RESULT] * (not all(map(self.is_close, found.tensors, wanted.tensors, noisy)))
        if left := self._left_otherwise(found, wanted):
            # Such as a time, which no two calls agree on.
            restless = self._left_otherwise(self.outcome(untouched, batches, scale), wanted)
            names += [name for name in left if name not in restless]
        return names, wanted

    def _left_otherwise(self, found: Outcome, wanted: Outcome) -> list[str]:
        return [name for pair in zip(found.left, wanted.left, strict=False) for name in self.unlike(*pair)]

    def unlike(self, found: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
        return [
            name
            for name in found | wanted
            if name not in found or name not in wanted or not self.is_close(found[name], wanted[name])
        ]

    def _is_cache(self, name: str, one: Outcome, other: Outcome) -> bool:
        """Whether it is a plain tensor that does not depend on what the tokens are."""
        pairs = [(own.get(name), theirs.get(name)) for own, theirs in zip(one.left, other.left, strict=True)]
        return not name.startswith("the buffer") and all(
            isinstance(own, Tensor) and self.is_close(own, theirs) for own, theirs in pairs
        )

    def is_close(self, found: Any, wanted: Any, noisy: Tensor | None = None) -> bool:
        if isinstance(found, float) and isinstance(wanted, float):
            found, wanted = torch.tensor(found), torch.tensor(wanted)
        if not isinstance(found, Tensor) or not isinstance(wanted, Tensor):
            return type(found) is type(wanted) and (callable(found) or bool(found == wanted))
        if found.shape != wanted.shape or not wanted.is_floating_point():
            return torch.equal(found, wanted)
        found, wanted = found.detach().double(), wanted.detach().double()
        allowed = max(1e-4, 4 * self._watch.epsilon) * wanted.norm()
        if noisy is not None:
            allowed += 4 * (noisy.detach() - wanted).norm()
        return not allowed.isfinite() or bool((found - wanted).norm() <= allowed)


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())


def _copied(batch: Batch) -> Batch:
    """The experts may write into their arguments. A weight of zero is a mask's, so it takes no gradient."""
    return Batch(batch.tokens.clone(), batch.choices.clone(), batch.weights * (batch.weights != 0))


def _state(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, each in module.named_modules():
        prefix = f"{path}." * bool(path)
        for name, value in vars(each).items():
            if name not in TORCH_TABLES:
                yield from entries(f"the attribute {prefix}{name}", value)
        # Running statistics follow all the rows that a rank serves, and training does not read them.
        if not hasattr(each, "track_running_stats"):
            yield from ((f"the buffer {prefix}{name}", value) for name, value in buffers_of(each).items())


def tried(
    module: nn.Module, shapes: Shapes, like: Tensor, arguments: Any, judge: Callable[[Trial], T]
) -> T | None:
    """What `judge` finds on the first copies for which it raises no error, if there are any.

    They are in fp32 on the host, or else, for kernels that need it, `like` the tokens.
    """
    host, is_small = torch.device("cpu"), shapes.elements <= _SMALL
    attempts = [({} if is_small else shapes.narrower(8), host, torch.float32)]
    attempts += [({}, host, torch.float32)] * (_SMALL < shapes.elements <= _AFFORDABLE)
    if not like.is_meta and like.is_floating_point():
        attempts.append(({} if is_small else shapes.narrower(64), like.device, like.dtype))

    def run() -> T | None:
        for widths, device, dtype in attempts:
            # The model's code raises whatever it likes for copies that do not suit it.
            with contextlib.suppress(Exception), _without_trace(device):
                return judge(Trial(module, SmallCopies(module, shapes, widths, device, dtype), arguments))
        return None

    # Another thread has none of the caller's modes: autocast, no_grad, a checkpoint's hooks, fake tensors.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


@contextlib.contextmanager
def _without_trace(device: torch.device) -> Iterator[None]:
    on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with forked_rng(device, seed=0), on_device, warnings.catch_warnings(action="ignore"):
        yield
