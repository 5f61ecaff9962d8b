"""The embedding, head and loss of a divided vocabulary, against the untouched model."""

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

import stagecut as sc
from stagecut.passes import (
    BlockGrouping,
    ContextParallel,
    FusedLoss,
    LeafFusion,
    StageAssignment,
    TensorParallel,
)
from stagecut.testing import check_pass
from tests.passes.tensor_parallel.cases import passes
from tests.support.layouts import Trial
from tests.support.models import batch_for, tiny

CLASSES = 37
WEIGHTS = torch.linspace(0.1, 2, CLASSES)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 8), nn.Linear(8, 6)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Words(nn.Module):
    def __init__(self, tied=True, **options):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(CLASSES, 6, **options), nn.Linear(6, CLASSES)
        self.blocks = nn.ModuleList([Block(), Block()])
        nn.init.normal_(self.embed.weight)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens) * 0.5
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def words(rows=4, length=10, seed=0):
    """Every token occurs, and some labels are ignored."""
    tokens = torch.randperm(rows * length, generator=torch.Generator().manual_seed(seed)) % CLASSES
    labels = tokens.roll(3).masked_fill(torch.arange(rows * length) % length == 2, -100)
    return tokens.view(rows, length), labels.view(rows, length)


def flat(logits, labels, **options):
    return cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def of_batch(loss):
    return {"loss": lambda logits, batch: loss(logits, batch[1]), "loss_keys": [1]}


def notes(program):
    return " ".join(program.plan.to_dict()["notes"])


DIVIDED = {
    "smoothing": lambda z, y: flat(z, y, label_smoothing=0.1),
    "weights and smoothing": lambda z, y: flat(z, y, weight=WEIGHTS, label_smoothing=0.2),
    "weights": lambda z, y: flat(z, y, weight=WEIGHTS, reduction="sum"),
    "an ignored class": lambda z, y: flat(z[:, :-1], y[:, 1:].clamp(min=0), ignore_index=20),
    "classes second": lambda z, y: cross_entropy(z.transpose(1, 2), y, reduction="none").square().mean(),
    "a module, and a cap": lambda z, y: nn.CrossEntropyLoss()((z / 2).tanh().view(-1, CLASSES), y.view(-1)),
    "one rank's all masked": lambda z, y: flat(z.masked_fill(torch.arange(CLASSES) > 9, -torch.inf), y % 9),
}
GATHERED = {
    "logsumexp": lambda z, y: flat(z, y) + z.logsumexp(-1).square().mean(),
    "cross_entropy": lambda z, y: cross_entropy(z.flatten(0, 1), WEIGHTS.softmax(0).expand(y.numel(), -1)),
    "<lambda>": lambda z, y: flat(z, y) * y.sum().item(),
}


@pytest.mark.parametrize("case", DIVIDED)
def test_a_cross_entropy_needs_no_whole_logits(case):
    program = check_pass(Words(padding_idx=20), passes(3), words(), **of_batch(DIVIDED[case]))
    assert program.ir.layout("embed.weight").slice_shape({}) == (13, 6)
    assert program.ir.layout("head.bias").slice_shape({}) == (13,)
    assert "logits whole" not in notes(program)


@pytest.mark.parametrize("reader", GATHERED)
def test_other_losses_gather_the_logits_and_the_plan_says_so(reader):
    program = check_pass(Words(), passes(), words(), **of_batch(GATHERED[reader]))
    assert f"TensorParallel: {reader} (" in notes(program)
    assert "needs the logits whole, so each rank gathers and holds 5.8" in notes(program)


class Selecting(Words):
    """Its loss takes the tokens that a mask selects, and reads how many those are."""

    def forward(self, tokens, labels):
        chosen = super().forward(tokens)[:, :-1][labels[:, 1:] >= 0]
        return cross_entropy(chosen.view(-1, chosen.size(-1)), labels[:, 1:][labels[:, 1:] >= 0])


@pytest.mark.parametrize("others", [[], [ContextParallel(2)]])
def test_a_loss_may_select_its_tokens_by_a_mask(others):
    Trial(Selecting(), passes(after=others), words(), microbatches=1).step(words())


class Widest(TorchDispatchMode):
    """The most tokens for which any tensor has all the classes."""

    tokens = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and CLASSES in result.shape:
            self.tokens = max(self.tokens, result.numel() // CLASSES)
        return result


def odd_vocabulary_matches():
    batch = words()
    for smoothing, factor, options in [
        (0.0, 1, {}),
        (0.1, 1, {"sequence": True}),
        (0.0, 1000, {}),
        (0.1, 1000, {}),
        (0.0, 1000, {"after": [FusedLoss(3)]}),
        (0.0, 1, {"before": [FusedLoss(3)], "sequence": True}),
        (0.0, 1, {"before": [FusedLoss(100)]}),
    ]:
        loss = of_batch(lambda z, y, s=smoothing, f=factor: flat(z * f, y, label_smoothing=s))
        trial = Trial(Words(padding_idx=20), passes(**options), words(2), **loss)
        trial.step(batch)
        expected = trial.reference(batch[0])
        torch.testing.assert_close(trial.pipe(batch), expected)
        with Widest() as widest:
            assert trial.pipe.train_step(batch).isfinite()
        assert widest.tokens == 0
    shapes = {
        name: tuple(each.to_local().shape if hasattr(each, "to_local") else each.shape)
        for name, each in trial.pipe.named_parameters()
    }
    assert shapes["embed.weight"] == (19 - dist.get_rank(), 6)


def test_an_odd_vocabulary_leaves_the_loss_as_it_is_and_no_rank_has_whole_logits(ranks):
    ranks.run(2, odd_vocabulary_matches)


def with_adapters(model):
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["embed", "head", "up"]))
    for name, weight in model.named_parameters():
        if "lora" in name:
            nn.init.normal_(weight, std=0.3)
    return model


def frozen_head():
    model = Words(tied=False)
    model.head.requires_grad_(False)
    return model


def layouts_match():
    loss = of_batch(flat)
    for model, options, running in [
        (Words(), {"stages": 2, "sequence": True}, {"schedule": "zb1p"}),
        (Words(), {"stages": 2, "after": [FusedLoss(3)]}, {}),
        (Words(), {"sequence": True}, {"zero": 3}),
        (Words(), {"after": [FusedLoss(3)]}, {"zero": 3}),
        (frozen_head(), {"after": [FusedLoss(3)]}, {"zero": 2}),
        (with_adapters(Words(tied=False)), {}, {"zero": 1}),
    ]:
        trial = Trial(model, passes(**options), words(2), **loss, **running)
        trial.train(*(words(seed=seed) for seed in range(trial.pipe.data_size)), steps=2)
        assert "the vocabulary is divided" in notes(trial.pipe)


def test_with_stages_zero_and_the_split_backward(ranks):
    ranks.run(4, layouts_match)


@pytest.mark.parametrize(("degree", "is_uneven"), [(2, True), (1, False)])
def test_no_cut_falls_where_uneven_logits_would_cross(degree, is_uneven):
    ir = sc.compile(with_adapters(Words(tied=False)), passes(degree), example=words(), **of_batch(flat)).ir
    reasons = [group.no_cut for group in ir.groups() if ".head.lora" in group.path]
    assert ["differs between ranks" in str(each) for each in reasons] == [is_uneven] * 2


@pytest.mark.parametrize(
    ("name", "config", "options"),
    [
        ("gemma3_text", {"final_logit_softcapping": 0.1}, {"sequence": True}),
        ("gemma3_text", {"final_logit_softcapping": 0.1}, {"after": [FusedLoss(5)]}),
        ("gpt2", {}, {"sequence": True}),
        ("bert", {}, {}),
        ("t5", {}, {"sequence": True}),
    ],
)
def test_transformers_models(name, config, options):
    batch = batch_for(name, padded=True)
    batch |= {"num_items_in_batch": torch.tensor(50)} if name == "gemma3_text" else {}
    program = check_pass(tiny(name, **config), passes(**options), batch)
    assert "the vocabulary is divided" in notes(program)
    assert "whole" not in notes(program)
    if options.get("sequence"):
        assert not sum(
            row["forward"] for row in program.plan.to_dict()["collectives"] if row["kind"] == "all-reduce"
        )


@pytest.mark.parametrize(("sequence", "expected"), [(False, [2, 1]), (True, [3, 2])])
def test_the_embedding_the_head_and_the_loss_make_one_collective_each(sequence, expected):
    def transfers(layers):
        model = Words()
        model.blocks.extend(Block() for _ in range(layers - 2))
        program = sc.compile(model, passes(sequence=sequence), example=words(), **of_batch(flat))
        rows = program.plan.to_dict()["collectives"]
        return torch.tensor([sum(row[way] for row in rows) for way in ("forward", "backward")])

    outside = 2 * transfers(2) - transfers(4)
    assert outside.tolist() == expected


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("value", [-1, CLASSES])
def test_a_token_or_label_outside_the_vocabulary_is_an_error(place, value):
    batch = words()
    pipe = sc.Pipeline(sc.compile(Words(), passes(), example=batch, **of_batch(flat)), microbatches=1)
    batch[place][0, 1] = value
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        pipe.train_step(batch)


def test_a_microbatch_without_labels_adds_nothing():
    batch = batch_for("llama")
    batch["labels"] = batch["labels"].index_fill(0, torch.arange(2), -100)
    Trial(tiny("llama", num_hidden_layers=1), passes(), batch_for("llama", rows=2)).step(batch)


@pytest.mark.parametrize(
    ("model", "leaves", "reason"),
    [
        (Words(), ["head"], "head cannot be opened"),
        (Words(scale_grad_by_freq=True), [], "another reader needs all"),
    ],
)
def test_a_weight_that_is_needed_whole_stays_so(model, leaves, reason):
    chosen = [LeafFusion(leaves), BlockGrouping(), TensorParallel(2), StageAssignment()]
    program = check_pass(model, chosen, words(), **of_batch(flat))
    assert not program.ir.layout("embed.weight").shardings
    assert f"each rank holds embed.weight whole: {reason}" in notes(program)


def test_the_plan_counts_a_ranks_part_of_the_weights_and_logits():
    def planned(chosen, ranks):
        model = tiny("llama", num_hidden_layers=1, vocab_size=4001)
        program = sc.compile(model, chosen, example=batch_for("llama"), target=sc.Target(world_size=ranks))
        return program.plan.to_dict()["stages"][0]["memory"]

    whole, divided, fused = map(planned, (passes(1), passes(2), passes(2, after=[FusedLoss(4)])), (1, 2, 2))
    assert 0.45 < divided["activations"] / whole["activations"] < 0.6
    assert fused["activations"] < 0.3 * divided["activations"]
    assert 0.45 < sum(divided.values()) / sum(whole.values()) < 0.55


def test_hooks_see_whole_embeddings_and_logits():
    model, seen = Words(), []
    trial = Trial(model, passes(sequence=True), words(), microbatches=1, **of_batch(flat))
    for module in (model.embed, model.head, trial.reference.embed, trial.reference.head):
        module.register_forward_hook(lambda _, args, output: seen.append(output.square().sum().item()))
    trial.step(words())
    assert seen[:2] == pytest.approx(seen[2:], rel=1e-5)


@pytest.mark.parametrize(("sequence", "fused"), [(False, []), (True, []), (False, [FusedLoss(5)])])
def test_with_divided_tokens(sequence, fused):
    model = tiny("llama", num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=4, vocab_size=67)
    chosen = passes(sequence=sequence, before=[ContextParallel(2)], after=fused)
    program = check_pass(model, chosen, batch_for("llama", length=8 if sequence else 7))
    assert "the vocabulary is divided" in notes(program)
    assert fused or "whole" not in notes(program)
