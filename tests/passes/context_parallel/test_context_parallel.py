"""What the pass inserts, what it refuses, and models that are not transformers."""

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import stagecut as sc
from stagecut.passes import CompileBlocks, ContextParallel, FusedLoss, KernelRule, Recompute, TensorParallel
from stagecut.testing import check_pass, count_step
from tests.passes.context_parallel.cases import notes, passes
from tests.passes.tensor_parallel.cases import batch, build, operations
from tests.support.layouts import Trial
from tests.support.models import IGNORED, batch_for, tiny


def llama(layers=2, **options):
    return tiny("llama", num_hidden_layers=layers, num_key_value_heads=2, **options)


def exchanges_of_a_step(layers):
    example = batch_for("llama", rows=2)
    pipe = sc.Pipeline(sc.compile(llama(layers), passes(), example=example), microbatches=1)
    pipe.train_step(example)
    rows = pipe.plan.to_dict()["collectives"]
    planned = [sum(row[way] for row in rows) for way in ("forward", "backward")]
    return torch.tensor([*planned, count_step(pipe, example).collectives["all_to_all"]])


def a_block_adds_eight_exchanges():
    assert (exchanges_of_a_step(3) - exchanges_of_a_step(2)).tolist() == [4, 4, 8]


def test_a_llama_block_makes_four_all_to_alls_each_way(ranks):
    ranks.run(2, a_block_adds_eight_exchanges)


def one_label_matches():
    example = batch_for("llama", rows=1)
    example["labels"] = example["labels"].masked_fill(torch.arange(8) != 4, IGNORED)
    trial = Trial(llama(), passes(), example, microbatches=1)
    trial.step(example)
    inputs = {"input_ids": example["input_ids"][:, :7]}
    torch.testing.assert_close(trial.pipe(inputs).logits, trial.reference(**inputs).logits)


def test_a_label_at_the_edge_of_a_ranks_tokens_counts_and_outputs_are_whole(ranks):
    ranks.run(2, one_label_matches)


def test_adapters_add_no_exchange():
    ir = sc.compile(build("adapters"), passes(), example=batch("adapters")).ir
    assert [name for name in operations(ir) if str(name).startswith("all_")] == ["all_to_all"] * 4


def test_tokens_are_divided_from_the_embedding_to_the_head_though_rows_are_more():
    ir = sc.compile(llama(), passes(), example=batch_for("llama", rows=5, length=3)).ir
    calls = [ir.find(role="embedding")[0], *ir.find(role="block"), *ir.find("lm_head")]
    assert [ir.info(node).value.shape[:2] for node in calls] == [(5, 2)] * 4
    assert len({ir.info(node).call.body for node in ir.find(role="block")}) == 1


class Mixer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.up, self.down, self.inner = nn.Linear(4, 6), nn.Linear(6, 4), inner

    def forward(self, x):
        return x + self.down(self.inner(self.up(x)).cumsum(1).tanh())


class Net(nn.Module):
    def __init__(self, inner=torch.sin):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.blocks = nn.ModuleList([Mixer(inner), Mixer(inner)])

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def ids(rows=2, length=5):
    return {"ids": torch.randint(5, (rows, length), generator=torch.Generator().manual_seed(length))}


def shifted(logits, batch):
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1), batch["ids"][:, 1:].flatten())


def weighted(logits, batch):
    options = {"weight": torch.arange(1.0, 6), "ignore_index": 2, "label_smoothing": 0.1}
    return functional.cross_entropy(logits.transpose(1, 2), batch["ids"], **options)


def by_row(logits, batch):
    chosen = logits.log_softmax(-1).gather(-1, batch["ids"][..., None])
    return chosen.sum(1).square().mean() + logits.square().mean()


def last_token(logits, batch):
    return logits[:, -1].square().sum()


@settings(max_examples=6)
@given(st.sampled_from([shifted, weighted, by_row]), st.integers(2, 4), st.integers(1, 2), st.integers(1, 4))
def test_a_users_loss_is_computed_by_tokens_at_any_degree_and_length(loss, degree, rows, more):
    program = check_pass(Net(), passes(degree), ids(rows, degree + more), loss=loss)
    assert "all-gather" not in [row["kind"] for row in program.plan.to_dict()["collectives"]]


def test_a_loss_without_a_rule_gets_all_tokens_and_is_named():
    program = check_pass(Net(), passes(), ids(), loss=last_token)
    assert [note.split()[1] for note in notes(program.plan)] == ["getitem"]


class Normalised(torch.autograd.Function):
    """The sum of its results for two terms of a gradient is not its result for the whole."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm()


def own_backward_matches():
    Trial(Net(Normalised.apply), passes(), ids(), loss=by_row, microbatches=1).step(ids())


def test_a_backward_of_the_users_own_gets_the_whole_gradient(ranks):
    ranks.run(2, own_backward_matches)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@pytest.mark.parametrize("rules", [{}, {Doubled: KernelRule({0: "..."}, "...")}])
def test_a_kernel_is_named_unless_it_has_a_rule(rules):
    program = check_pass(Net(Doubled.apply), passes(rules=rules), ids(), loss=by_row)
    assert ["Doubled" in note for note in notes(program.plan)] == [True] * (not rules)
    assert ("all_gather" in operations(program.ir)) == (not rules)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(6))

    def forward(self, x):
        return x * Doubled.apply(self.weight.masked_fill(torch.arange(6) < 2, -torch.inf)).softmax(0)


def test_an_infinity_reaches_a_backward_of_the_users_own():
    Trial(Net(Masked()), passes(), ids(), loss=by_row, microbatches=1).step(ids())


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(6))

    def forward(self, x):
        return Normalised.apply(x * self.weight)


def test_a_closed_module_with_weights_and_its_own_backward_is_refused():
    with pytest.raises(sc.StagecutError, match=r"blocks.0 cannot be opened.*KernelRule"):
        sc.compile(Net(Scaled()), passes(leaves=[Mixer]), example=ids(), loss=by_row)


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(3, 64, bias=False), nn.Dropout(0.5))
        nn.init.ones_(self.block[0].weight)

    def forward(self, x):
        return self.block(x)


def masks():
    """Token t reads column t of the weight, whose gradient is then its mask."""
    tokens = (torch.eye(3)[None],)
    program = sc.compile(Dropping(), passes(blocks=["block"]), example=tokens, loss=lambda out, _: out.sum())
    pipe = sc.Pipeline(program, microbatches=1)
    loss = pipe.train_step(tokens)
    gradient = pipe.full_gradients()["block.0.weight"]
    # The ranks share the middle token, and only one's mask may count.
    assert loss == gradient.sum()
    assert gradient.unique().tolist() == [0, 2]
    return gradient.T.tolist()


def test_each_token_gets_a_dropout_mask_of_its_own(ranks):
    first, second = ranks.run(2, masks)
    assert first == second
    assert len(set(map(tuple, first))) == 3


def compiled_blocks_match():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    Trial(Net(), passes(after=[CompileBlocks(backend=backend)]), ids(), loss=by_row, microbatches=1).step(
        ids()
    )
    return len(graphs)


def test_divided_blocks_are_compiled_as_one_graph(ranks):
    assert ranks.run(2, compiled_blocks_match) == [1, 1]


def test_a_degree_that_divides_nothing_is_refused():
    with pytest.raises(sc.StagecutError, match=r"divides nothing\. Mixer cannot be opened"):
        sc.compile(Net(), passes(leaves=[Mixer]), example=ids(), loss=by_row)
    with pytest.raises(sc.StagecutError, match="Move it before CompileBlocks"):
        sc.compile(Net(), passes(before=[CompileBlocks()]), example=ids(), loss=by_row)


@pytest.mark.parametrize(
    "options", [{"degree": 0}, {"degree": "2"}, {"degree": 2, "rules": {Doubled: "..."}}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(sc.StagecutError, match=r"degree|rules="):
        ContextParallel(**options)


def test_heads_that_the_tensor_degree_does_not_divide_get_all_tokens_and_are_named():
    case = "three heads with biases"
    trial = Trial(build(case), passes(after=[TensorParallel(2)]), batch(case), microbatches=1)
    trial.step(batch(case))
    [note] = notes(trial.pipe.plan)
    assert "divides unevenly" in note


def plan_for(config, length, chosen, **target):
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    tokens = torch.zeros(1, length, dtype=torch.long)
    options = sc.Target(device="cuda", precision="bf16", **target)
    return sc.compile(
        model, chosen, example={"input_ids": tokens, "labels": tokens}, target=options
    ).plan.to_dict()


def test_degree_two_halves_the_planned_activations():
    config = transformers.LlamaConfig(
        hidden_size=512, intermediate_size=1408, num_hidden_layers=2, num_attention_heads=8
    )
    whole, half = (
        plan_for(config, 4096, passes(degree), world_size=degree)["stages"][0]["memory"]["activations"]
        for degree in (1, 2)
    )
    assert 0.4 * whole <= half <= 0.6 * whole


def test_llama_70b_with_128k_tokens_plans_into_64_ranks_of_72_gib():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8)
    chosen = passes(8, after=[TensorParallel(8, sequence=True), FusedLoss(), Recompute()])
    plan = plan_for(config, 131072, chosen, world_size=64, zero=3)
    assert plan["stages"][0]["memory"]["peak"] <= 72 * 2**30
