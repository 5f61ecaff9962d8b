"""The IR holds the attention call that the untouched model makes, and a pass that edits it keeps it."""

import pytest
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import stagecut as sc
from tests.support.layouts import Trial, passes_for
from tests.support.models import batch_for, tiny
from tests.support.oracle import split


class AttentionCalls(TorchFunctionMode):
    """Collects (has a mask, is_causal, enable_gqa) of the calls on real tensors."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is functional.scaled_dot_product_attention and type(args[0]) is torch.Tensor:
            self.seen.add(options(kwargs))
        return func(*args, **(kwargs or {}))


def options(kwargs):
    return kwargs.get("attn_mask") is not None, bool(kwargs.get("is_causal")), bool(kwargs.get("enable_gqa"))


def batch_of(kind):
    batch = batch_for("llama", padded=kind == "left padded")
    if kind == "left padded":
        return {name: value.flip(1) for name, value in batch.items()}
    if kind == "full mask":
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    if kind in ("positions", "packed"):
        batch["position_ids"] = (torch.arange(8) % (5 if kind == "packed" else 8)).expand(4, 8)
    return batch


def sharpen(ir):
    """Changes every attention call, and not its result."""
    with ir.opened("*.self_attn"):
        for node in ir.find(functional.scaled_dot_product_attention):
            with ir.graph.inserting_before(node):
                node.update_arg(0, ir.graph.call_function(torch.mul, (node.args[0], 2.0)))
            node.update_kwarg("scale", node.kwargs["scale"] / 2)


KINDS = ["plain", "full mask", "positions", "left padded", "packed"]


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_edited_attention_gets_the_options_of_the_untouched_model(name):
    trial = Trial(tiny(name, use_cache=False), passes_for(2, extra=[sharpen]))
    for kind in KINDS * 2:
        batch = batch_of(kind)
        with AttentionCalls() as expected:
            trial.reference(**split(batch, 2)[0])
        trial.step(batch)
        with AttentionCalls() as actual:
            trial.pipe.train_step(batch, scale=0)
        assert (
            actual.seen
            == expected.seen
            == {(True, False, False) if kind in KINDS[3:] else (False, True, True)}
        )


@pytest.mark.parametrize("kind", KINDS)
def test_the_ir_has_a_mask_only_where_the_real_run_has_one(kind):
    ir = sc.compile(tiny("llama", num_hidden_layers=2), [], example=batch_of(kind)).ir
    ir.open_where(lambda node: True)
    calls = {options(node.kwargs) for node in ir.find(functional.scaled_dot_product_attention)}
    assert calls == {(True, False, False) if kind in KINDS[3:] else (False, True, True)}


def test_only_a_branch_on_the_batch_leaves_a_guard():
    batch = batch_for("llama")
    tokens = {"input_ids": batch["input_ids"], "labels": batch["labels"]}
    masked = {**tokens, "attention_mask": torch.ones_like(tokens["input_ids"])}
    assert not sc.compile(tiny("llama"), example=tokens).ir.lowered.guards
    assert sc.compile(tiny("llama"), example=masked).ir.lowered.guards
