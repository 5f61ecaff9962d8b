"""What a step must give, worked out on the untouched model with no stagecut code."""

from collections.abc import Mapping

import torch

RTOL, ATOL = 1e-4, 1e-6


def split(batch, n):
    """`n` microbatches: tensors split as `tensor_split` does, one-row tensors and other values repeat."""

    def part(value, index):
        splits = torch.is_tensor(value) and value.dim() > 0 and len(value) > 1
        return value.tensor_split(n)[index].clone() if splits else value

    if isinstance(batch, Mapping):
        return [{key: part(value, index) for key, value in batch.items()} for index in range(n)]
    return [type(batch)(part(value, index) for value in batch) for index in range(n)]


def target_count(model, microbatch):
    """The labels that a transformers loss counts after any shift, and otherwise rows."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    values = microbatch.values() if isinstance(microbatch, Mapping) else microbatch
    if not (hasattr(base, "config") and isinstance(microbatch, Mapping) and "labels" in microbatch):
        sizes = [len(value) for value in values if torch.is_tensor(value) and value.dim() > 0]
        return next((size for size in sizes if size != 1), 1)
    labels = microbatch["labels"]
    if labels.is_floating_point():
        return len(labels)
    if "shift_labels" in microbatch:
        labels = microbatch["shift_labels"]
    elif any(
        each.__name__.endswith(("ForCausalLM", "LMHeadModel")) for each in type(base).__mro__
    ) or hasattr(base.config, "image_token_id"):
        labels = labels[..., 1:]
    return int((labels != -100).sum())


def reference_step(model, microbatches, weights=None, loss=None, loss_keys=()):
    """Adds the gradient of the weighted mean loss to `model` and returns that loss.

    `loss(output, microbatch)` replaces the model's own. `loss_keys` are withheld from `forward`.
    """
    if weights is None:
        weights = [target_count(model, microbatch) for microbatch in microbatches]
    total = torch.zeros(())
    for microbatch, weight in zip(microbatches, weights, strict=True):
        if weight:
            output = _forward(model, microbatch, loss_keys)
            share = (loss or _own_loss)(output, microbatch) * (weight / sum(weights))
            if share.requires_grad:
                share.backward()
            total = total + share.detach()
    return total


def _forward(model, microbatch, withheld):
    if isinstance(microbatch, Mapping):
        return model(**{key: value for key, value in microbatch.items() if key not in withheld})
    return model(*(value for position, value in enumerate(microbatch) if position not in withheld))


def _own_loss(output, microbatch):
    return output if torch.is_tensor(output) else output["loss"]


def gradients(model):
    return {name: None if each.grad is None else each.grad.clone() for name, each in model.named_parameters()}


def assert_same(actual, expected):
    """Both have the same names, the same missing tensors, and values within the fp32 tolerance."""
    assert actual.keys() == expected.keys(), f"in only one of them: {sorted(actual.keys() ^ expected.keys())}"
    one_sided = [name for name in expected if (actual[name] is None) != (expected[name] is None)]
    assert not one_sided, f"None in only one of them: {one_sided}"
    excess = {name: _excess(name, actual[name], each) for name, each in expected.items() if each is not None}
    wrong = sorted((name for name in excess if excess[name] > 1), key=excess.get, reverse=True)
    assert not wrong, (
        f"{len(wrong)} of {len(excess)} tensors differ. "
        f"The worst is {wrong[0]}, at {excess[wrong[0]]:.3g} times the tolerance. Next: {wrong[1:6]}"
    )


def _excess(name, actual, expected):
    assert actual.shape == expected.shape, f"{name} has shape {actual.shape}, not {expected.shape}"
    assert actual.dtype == expected.dtype, f"{name} is {actual.dtype}, not {expected.dtype}"
    if expected.numel() == 0:
        return 0.0
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    ratio = (actual - expected).abs() / (ATOL + RTOL * expected.abs())
    return ratio.nan_to_num(nan=float("inf")).max().item()
