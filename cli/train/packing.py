"""Tries on a small model of the same structure whether the records of a packed row stay apart."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from stagecut import StagecutError
from stagecut.adapter.shrink import shrink_config, special_tokens
from stagecut.cli.models import build_model
from stagecut.cli.train.options import TrainOptions

#: Longer than the small model's windows and chunks, and not in step with them.
_LENGTHS = (5, 11)


def require_records_apart(
    options: TrainOptions, config: Any, task: str, commit: str | None, is_flash: bool
) -> None:
    """Attention may not go by `position_ids`, and a convolution or a recurrence does not."""
    spec, fix = str(options.model), "Drop --pack."
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            small = build_model(
                spec,
                task=task,
                config=shrink_config(config, layers=2, expert_degree=1),
                trust_remote_code=options.trust_remote_code,
                device="cpu",
                attention="sdpa" if is_flash else "eager",
                commit=commit,
            )
            with _attention_calls() as calls:
                fault = _fault(small.eval())
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise StagecutError(
            f"--pack must keep records apart, and trying that on a small {spec} failed: {cause}. {fix}"
        ) from error
    if is_flash and not fault and not (calls and all(calls)):
        fault, fix = (
            "its flash attention is not told where they begin",
            "Use --attention sdpa, or drop --pack.",
        )
    if fault:
        raise StagecutError(f"{spec} cannot keep the records of a packed row apart: {fault}. {fix}")


def _fault(model: Any) -> str | None:
    (first, second), embedded = _LENGTHS, []
    table = model.get_input_embeddings()
    plain = sorted(set(range(table.weight.shape[0])) - special_tokens(model.config))
    ids = torch.tensor(plain)[torch.randint(len(plain), (1, first + second))]
    positions = torch.cat([torch.arange(first), torch.arange(second)])[None]
    alone = model(input_ids=ids[:, first:], use_cache=False, position_ids=positions[:, first:]).logits
    unnumbered = model(input_ids=ids[:, first:], use_cache=False).logits

    def keep(module: Any, args: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output)
        return output.clone()

    with table.register_forward_hook(keep):
        packed = model(input_ids=ids, position_ids=positions, use_cache=False).logits[:, first:]
    # However weak a path is in random weights, its gradient is not 0.
    [gradient] = torch.autograd.grad(packed, embedded[0], torch.randn_like(packed))
    if gradient[:, :first].any():
        return "a record's tokens reach the next one, although its positions start again"
    if not all(torch.allclose(packed, each, rtol=1e-3, atol=1e-4) for each in (alone, unnumbered)):
        return "a record's result depends on its place in the row"
    return None


@contextmanager
def _attention_calls() -> Iterator[list[bool]]:
    """For each call of sdpa, whether it got the positions. A flash kernel would get the same arguments."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    calls, sdpa = [], ALL_ATTENTION_FUNCTIONS["sdpa"]

    def watched(*args: Any, **kwargs: Any) -> Any:
        calls.append(kwargs.get("position_ids") is not None)
        return sdpa(*args, **kwargs)

    ALL_ATTENTION_FUNCTIONS["sdpa"] = watched
    try:
        yield calls
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]
