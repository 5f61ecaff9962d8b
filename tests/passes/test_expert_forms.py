"""Each form that experts take in transformers or research code, from lowering to gradients on two ranks."""

import re

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import stagecut as sc
from stagecut.compiler import all_reduce, replicate
from stagecut.passes import Recompute
from stagecut.testing import example_batch, shrink_config, turn_off_dropout
from tests.support.layouts import Trial, passes_for

WIDTH, COUNT = 6, 4
#: A model type, its config's options, and the experts of its first MoE layer.
LIBRARY = {
    "llama4_text": ({}, "model.layers.0.feed_forward.experts"),
    "jetmoe": ({}, "model.layers.0.self_attention.experts.input_linear"),
    "dbrx": (
        {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"moe_top_k": 2}},
        "transformer.blocks.0.ffn.experts",
    ),
    "doge": ({"is_moe": True, "num_experts": 4}, "model.layers.0.mlp.up_embed"),
}


def library_model_matches(kind):
    options, path = LIBRARY[kind]
    torch.manual_seed(0)
    config = shrink_config(transformers.AutoConfig.for_model(kind, **options), layers=1)
    model = transformers.AutoModelForCausalLM.from_config(config)
    turn_off_dropout(model)
    batches = [example_batch(model, length=6 + rank, seed=rank) for rank in range(2)]
    trial = Trial(model, passes_for(1, 2), batches[0], microbatches=1)
    trial.train(*batches, steps=1)
    for name, weight in trial.reference.get_submodule(path).named_parameters(path):
        assert trial.pipe.parameter_info()[name].role == "expert"
        assert len(dict(trial.pipe.named_parameters())[name].to_local()) == len(weight) // 2


@pytest.mark.parametrize("kind", LIBRARY)
def test_the_rarer_forms_of_transformers_match(ranks, kind):
    ranks.run(2, library_model_matches, kind)


class Stack(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.num_experts, self.activation = style, COUNT, nn.GELU()
        self.weight = nn.Parameter(torch.randn(COUNT, WIDTH, WIDTH) / 2)
        self.bias = nn.Parameter(torch.randn(COUNT, WIDTH))


class Shares(Stack):
    def forward(self, rows):
        if self.style == "einsum":
            return self.activation(torch.einsum("ech,ehf->ecf", rows, self.weight) + self.bias[:, None])
        if self.style == "interleaved":
            return (rows.view(-1, self.num_experts, WIDTH).transpose(0, 1) @ self.weight).flatten(0, 1)
        rows = rows.view(self.num_experts, -1, WIDTH)
        rows = torch.baddbmm(self.bias.unsqueeze(1), rows, self.weight.transpose(1, 2))
        mixed = {"centred": rows - rows.mean(1, keepdim=True)} if self.style == "centred" else {}
        rows = rows[[1, 0, 3, 2]] if self.style == "shuffled" else mixed.get(self.style, rows)
        return rows.tanh().flatten(0, 1)


class Counted(Stack):
    def forward(self, rows, counts):
        parts = rows.split(counts.tolist() if torch.is_tensor(counts) else counts)
        return torch.cat([parts[e] @ self.weight[e] + self.bias[e] for e in range(self.num_experts)])


class Normed(Stack):
    """One norm that all experts share, and a scale for each in a child."""

    def __init__(self, style):
        super().__init__(style)
        self.norm, self.scales = nn.LayerNorm(WIDTH), nn.ParameterList([torch.rand(COUNT, WIDTH)])

    def forward(self, tokens, indices, weights):
        each = torch.einsum("th,tkhf->tkf", tokens, self.weight[indices]) + self.bias[indices]
        if self.style == "norm of the sum":
            return self.norm((each * weights[..., None]).sum(1))
        if self.style == "weighted inside":
            return (self.norm(each) * weights[..., None]).tanh().sum(1)
        return (self.norm(each) * self.scales[0][indices] * weights[..., None]).sum(1)


class Listed(nn.ModuleDict):
    def __init__(self, style):
        super().__init__({str(index): nn.Linear(WIDTH, WIDTH) for index in range(COUNT)})
        self.style, self.dropout = style, nn.Dropout(0.0)

    def forward(self, tokens, indices, weights):
        total = tokens.clone() if self.style == "residual" else torch.zeros_like(tokens)
        for index in range(COUNT):
            rows, slots = torch.where(indices == index)
            total.index_add_(
                0, rows, self.dropout(self[str(index)](tokens[rows])) * weights[rows, slots, None]
            )
        return total


class Told(nn.ModuleList):
    """The batch names each row's expert."""

    def __init__(self, style):
        super().__init__(nn.Linear(WIDTH, WIDTH) for _ in range(COUNT))

    def forward(self, tokens, kinds):
        return sum(expert(tokens) * (kinds == index) for index, expert in enumerate(self))


class Block(nn.Module):
    def __init__(self, form, style):
        super().__init__()
        self.style, self.experts = style, form(style)
        self.router = None if form is Told else nn.Linear(WIDTH, COUNT)

    def forward(self, tokens, kinds):
        if self.router is None:
            return self.experts(tokens, kinds)
        scores = self.router(tokens).softmax(-1)
        if isinstance(self.experts, Shares):
            rows = tokens * scores.T[..., None]
            return (
                self.experts(rows if self.style == "einsum" else rows.flatten(0, 1))
                .view(COUNT, -1, WIDTH)
                .sum(0)
            )
        weights, indices = (scores[:, :2] if self.style == "crowded" else scores).topk(2)
        if not isinstance(self.experts, Counted):
            return self.experts(tokens, indices, weights)
        order = indices.flatten().argsort()
        counts = nn.functional.one_hot(indices.flatten(), COUNT).sum(0)
        rows = self.experts(tokens[order // 2], counts=counts if self.style == "tensor" else counts.tolist())
        return torch.zeros_like(tokens).index_add(0, order // 2, rows * weights.flatten()[order, None])


class Net(nn.Module):
    def __init__(self, form, style):
        super().__init__()
        torch.manual_seed(0)
        self.style, self.blocks = style, nn.ModuleList(Block(form, style) for _ in range(2))

    def forward(self, tokens, kinds):
        for block in self.blocks:
            tokens = tokens + block(tokens, kinds)
        penalty = self.blocks[1].experts.weight.norm() if self.style == "penalised" else 0
        return tokens.square().mean() + penalty


def batch(rank):
    generator = torch.Generator().manual_seed(rank)
    rows = 6 + 4 * rank
    return {
        "tokens": torch.randn(rows, WIDTH, generator=generator),
        "kinds": torch.randint(COUNT, (rows, 1), generator=generator),
    }


def matches(form, style, zero=0):
    trial = Trial(Net(form, style), passes_for(1, 2), batch(0), zero=zero)
    assert [each["degree"] for each in trial.pipe.plan.to_dict()["experts"]] == [2, 2]
    trial.train(*map(batch, range(dist.get_world_size())), steps=2)


@pytest.mark.parametrize(
    ("form", "style"),
    [
        (Shares, "flat"),
        (Shares, "einsum"),
        (Counted, "list"),
        (Counted, "tensor"),
        (Counted, "crowded"),
        (Normed, "plain"),
        (Normed, "crowded"),
        (Normed, "weighted inside"),
        (Listed, "plain"),
        (Told, "plain"),
    ],
)
def test_each_form_matches(ranks, form, style):
    ranks.run(2, matches, form, style)


@pytest.mark.parametrize("form", [Shares, Counted, Normed])
def test_each_form_matches_under_zero(ranks, form):
    ranks.run(4, matches, form, "plain", 3)


@pytest.mark.parametrize("style", ["interleaved", "centred", "shuffled"])
def test_a_stack_that_mixes_or_reorders_rows_is_not_taken_for_experts(style):
    with pytest.raises(sc.StagecutError, match="no MoE layer"):
        sc.compile(Net(Shares, style), passes_for(1, 2), example=batch(0))


def test_experts_weights_that_other_code_reads_are_refused():
    with pytest.raises(
        sc.StagecutError, match=r"blocks\.1\.experts\.weight is read outside .*test_expert_forms"
    ):
        sc.compile(Net(Normed, "penalised"), passes_for(1, 2), example=batch(0))


def is_refused(form, style):
    with pytest.raises(sc.StagecutError, match="do more than add up"):
        matches(form, style)


@pytest.mark.parametrize(("form", "style"), [(Normed, "norm of the sum"), (Listed, "residual")])
def test_experts_that_do_more_than_add_up_are_refused(ranks, form, style):
    ranks.run(2, is_refused, form, style)


class ByModality(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.vision = Block(Normed, "plain"), Block(Normed, "plain")

    def forward(self, tokens, kinds):
        result = torch.zeros_like(tokens)
        for layer, chosen in ((self.text, kinds[:, 0] == 0), (self.vision, kinds[:, 0] == 1)):
            if chosen.any():
                result[chosen] = layer(tokens[chosen], kinds)
        return result


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.moe = nn.LayerNorm(WIDTH), ByModality()

    def forward(self, tokens, kinds):
        return self.moe(self.norm(tokens), kinds)


def with_kinds(rank, *kinds):
    inputs = batch(rank)
    return inputs | {"kinds": torch.tensor(kinds).repeat(len(inputs["kinds"]) // len(kinds))[:, None]}


def modalities_match(recompute):
    model = Net(Normed, "plain")
    model.blocks = nn.ModuleList(Mixer() for _ in range(2))
    *passes, assignment = passes_for(1, 2)
    trial = Trial(model, [*passes, *[Recompute()] * recompute, assignment], with_kinds(0, 0), microbatches=1)
    assert len(trial.pipe.plan.to_dict()["experts"]) == 4
    for first, second in [((0,), (0,)), ((0, 1), (0,)), ((1,), (0,)), ((0, 1), (1, 0))]:
        trial.train(with_kinds(0, *first), with_kinds(1, *second), steps=1)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_replica_serves_the_experts_of_a_modality_that_it_lacks(ranks, recompute):
    ranks.run(2, modalities_match, recompute, timeout=90)


def other_layers_are_refused():
    model = Net(Normed, "plain")
    model.blocks = nn.ModuleList(ByModality() for _ in range(2))
    trial = Trial(model, passes_for(1, 2, blocks=[ByModality]), with_kinds(0, 0, 1), microbatches=1)
    with pytest.raises(sc.StagecutError, match=r"0\.text\.experts' and .*'blocks\.0\.vision\.experts"):
        trial.step(with_kinds(0, 0), with_kinds(1, 1))


def test_replicas_that_call_different_layers_are_told_both(ranks):
    ranks.run(2, other_layers_are_refused)


class Again(nn.Module):
    """Calls its layer once more if the batch says so, or if the activations do."""

    def __init__(self, by):
        super().__init__()
        self.by, self.layer = by, Block(Normed, "plain")

    def forward(self, tokens, kinds):
        result = self.layer(tokens, kinds)
        signal = kinds.sum() if self.by == "batch" else kinds.sum() + 0 * result.sum()
        return self.layer(result, kinds) if signal > 0 else result


def extra_calls_are_refused(by, message):
    model = Net(Normed, "plain")
    model.blocks[1] = Again(by)
    trial = Trial(model, passes_for(1, 2), with_kinds(0, 0), microbatches=1)
    trial.train(with_kinds(0, 1), with_kinds(1, 1), steps=1)
    with pytest.raises(sc.StagecutError, match=message):
        trial.step(with_kinds(0, 0), with_kinds(1, 1))


@pytest.mark.parametrize(
    ("by", "message"),
    [
        ("batch", "rank 0 to no more collectives and rank 1 to the MoE layer 'blocks.1.layer.experts'"),
        ("activations", "'blocks.1.layer.experts' unequally often"),
    ],
)
def test_a_replica_that_calls_the_last_layer_once_more_is_told(ranks, by, message):
    ranks.run(2, extra_calls_are_refused, by, message, timeout=120)


def test_the_exchange_is_in_the_graph_and_in_the_predicted_step():
    def compiled(degree):
        target = sc.Target(world_size=2, microbatches=1)
        return sc.compile(Net(Normed, "plain"), passes_for(1, degree), example=batch(0), target=target)

    whole, divided = compiled(1), compiled(2)
    steps = re.findall(r"= (dispatch|combine)\(|(local experts)$", str(divided.ir), re.MULTILINE)
    assert ["".join(each) for each in steps] == ["dispatch", "local experts", "combine"] * 2
    assert "dispatch" not in str(whole.ir)
    # The first layer's tokens need no gradient. Three tokens in four have an expert on the other rank.
    tokens, indices, weights = 6 * WIDTH * 4, 6 * 2 * 8, 6 * 2 * 4
    nbytes = 0.75 * (7 * tokens + 2 * indices + 4 * weights)
    row = {"axis": "expert", "kind": "all-to-all", "forward": 10, "backward": 5, "bytes": nbytes}
    assert divided.plan.to_dict()["collectives"] == [row]
    seconds = [each.plan.to_dict()["prediction"]["step_seconds"] for each in (whole, divided)]
    assert seconds[1] - seconds[0] == pytest.approx(15 * divided.ir.machine.overhead, rel=0.05)


def divide_hidden_units(ir):
    """Each rank of a second axis has half of every expert's hidden units."""
    axis = ir.add_axis("tensor", 2)
    with ir.opened(Block):
        for node in ir.find(Columns):
            ir.shard(f"{node.target}.weight", axis, 2)
            with ir.graph.inserting_before(node):
                node.args = tuple(ir.graph.call_function(replicate, (each, axis)) for each in node.args)
            with ir.graph.inserting_after(node):
                total = ir.graph.call_function(all_reduce, (node, axis))
            node.replace_all_uses_with(total, lambda user, total=total: user is not total)


class Columns(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(COUNT, WIDTH, 10) / 2)

    def forward(self, tokens, indices, weights):
        hidden = torch.einsum("th,tkhf->tkf", tokens, self.weight[indices]).tanh()
        return torch.einsum("tkf,tkhf,tk->th", hidden, self.weight[indices], weights)


def experts_on_two_axes_match():
    *passes, assignment = passes_for(1, 2)
    trial = Trial(Net(Columns, "plain"), [*passes, divide_hidden_units, assignment], batch(0))
    assert str(trial.pipe.plan.format("ops")).count("= dispatch(expert") == 2
    trial.train(*map(batch, range(trial.pipe.data_size)), steps=2)


def test_partitioned_experts_can_be_sharded_on_another_axis(ranks):
    experts_on_two_axes_match()
    ranks.run(4, experts_on_two_axes_match)
