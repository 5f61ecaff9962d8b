"""What the take-over keeps of the user's model, and what it refuses."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import stagecut as sc
from tests.support.layouts import Trial, passes_for
from tests.support.models import batch_for, tiny
from tests.support.oracle import assert_same, gradients, reference_step, split
from tests.support.plain import WIDTH, Block, Stack, rows
from tests.support.research import net


class Distilled(Stack):
    def __init__(self):
        super().__init__(2)
        self.teacher = nn.Sequential(Block(0.5), Block(0.5)).requires_grad_(False).eval()
        self.statistics = nn.BatchNorm1d(WIDTH).eval()

    def forward(self, x, y):
        return F.mse_loss(self.statistics(self.head(self.run(self.embed(x)))), self.teacher(y))


def distil():
    model, reference = Distilled(), Distilled()
    pipe = sc.Pipeline(sc.compile(model, passes_for(2), example=rows()), microbatches=2)
    for _ in range(2):
        pipe.train_step(rows())
        pipe.eval_step(rows())
        reference_step(reference, split(rows(), 2))
    assert_same(pipe.full_gradients(), gradients(reference))
    assert [each.training for each in model.modules()] == [each.training for each in reference.modules()]


def test_a_frozen_part_and_a_single_layer_stay_in_eval_mode(ranks):
    distil()
    ranks.run(2, distil)


def test_a_teacher_that_is_not_frozen_stays_in_eval_mode():
    def forward(self, x, y):
        with torch.no_grad():
            taught = self.teacher(input_ids=torch.ones(1, 2, dtype=torch.long)).logits.mean()
        return Stack.forward(self, x, y) * taught + self.tuned(y).mean()

    model = net(forward=forward, teacher=tiny("llama", num_hidden_layers=1).eval(), tuned=Block(0.5).eval())
    sc.Pipeline(sc.compile(model, passes_for(1), example=rows()))
    assert not any(each.training for part in (model.teacher, model.tuned) for each in part.modules())


def test_a_pretrained_model_under_an_adapter_still_begins_in_train_mode():
    model = peft.get_peft_model(tiny("llama", num_hidden_layers=1).eval(), peft.LoraConfig(r=2))
    sc.Pipeline(sc.compile(model, example=batch_for("llama")))
    assert all(each.training for each in model.modules() if not isinstance(each, nn.Linear))


def call_the_model_itself(stages, zero, adapted, folder):
    model, batch = tiny("llama", num_hidden_layers=2), batch_for("llama")
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False)) if adapted else model
    trial = Trial(model, passes_for(stages), batch, zero=zero)
    calls = {
        r"pipe\(batch\)": lambda: model(**batch),
        "generate needs": lambda: model.generate(input_ids=batch["input_ids"], max_new_tokens=1),
        "save_pretrained needs": lambda: model.save_pretrained(folder / "refused"),
    }
    calls |= {"merge_and_unload needs": model.merge_and_unload} if adapted else {}
    for cause, call in calls.items():
        with pytest.raises(sc.StagecutError, match=cause):
            call()
    assert not (folder / "refused").exists()
    trial.pipe.eval_step(batch_for("llama", length=4))
    trial.pipe.save_pretrained(folder / "saved")
    assert trial.pipe.train_step(batch) > 0


@pytest.mark.parametrize("layout", [(2, 0, False), (1, 3, True)])
def test_a_part_of_a_model_refuses_its_own_methods(ranks, tmp_path, layout):
    ranks.run(2, call_the_model_itself, *layout, tmp_path)


def test_a_whole_model_keeps_its_own_methods(tmp_path):
    trial = Trial(tiny("llama", num_hidden_layers=2), passes_for(2), batch_for("llama"))
    prompt = {"input_ids": batch_for("llama")["input_ids"], "max_new_tokens": 2}
    assert trial.model.generate(**prompt).equal(trial.reference.generate(**prompt))
    trial.model.save_pretrained(tmp_path)
    assert_same(type(trial.model).from_pretrained(tmp_path).state_dict(), trial.reference.state_dict())


def sharing(how):
    model = Stack(2)
    if how == "buffer":
        model.head.register_buffer("view", model.embed.weight.detach()[2:])
    elif how == "columns":
        both = torch.cat([model.embed.weight, model.head.weight], 1).detach()
        model.embed.weight.data, model.head.weight.data = both.chunk(2, 1)
    elif how == "hook":
        nn.utils.spectral_norm(model.head)
    else:
        model.head.weight.data = (
            model.embed.weight.data.t() if how == "transposed" else model.embed.weight.data
        )
    return model


def train_on_shared_memory(how, stages, zero=0):
    pipe = sc.Pipeline(
        sc.compile(sharing(how), passes_for(stages), example=rows()), microbatches=1, zero=zero
    )
    reference = sharing(how)
    for _ in range(2):
        pipe.train_step(rows())
        reference_step(reference, [rows()])
        assert_same(pipe.full_gradients(), gradients(reference))
        for model in (pipe, reference):
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            model.zero_grad()


def share_memory_on_ranks():
    for case in [("data", 2), ("transposed", 2), ("buffer", 2), ("data", 1, 3)]:
        with pytest.raises(sc.StagecutError, match=r"embed\.weight and head\.\w+ are two tensors"):
            train_on_shared_memory(*case)
    for case in [("data", 1), ("columns", 2), ("hook", 1, 1)]:
        train_on_shared_memory(*case)
    model = sharing("data")
    model.embed.weight.requires_grad = model.head.weight.requires_grad = False
    trial = Trial(model, passes_for(2), rows())
    trial.step(rows())
    model.head.weight.requires_grad = True
    with pytest.raises(sc.StagecutError, match="two tensors on the same memory"):
        trial.pipe.train_step(rows())


def test_tensors_on_one_memory_stay_so_or_are_refused(ranks):
    ranks.run(2, share_memory_on_ranks)
    train_on_shared_memory("transposed", 2)
    model = Stack(2).bfloat16()
    model.head.weight.data = model.embed.weight.data
    program = sc.compile(model, example=[each.bfloat16() for each in rows()])
    with pytest.raises(sc.StagecutError, match="two tensors on the same memory"):
        sc.Pipeline(program, precision="bf16")


class Half(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.half_of_it = nn.Linear(WIDTH, WIDTH // 2)
        nn.init.trunc_normal_(self.half_of_it.bias, a=-0.5, b=0.5)
        with torch.no_grad():
            self.half_of_it.weight.copy_(weight)

    def forward(self, x):
        return self.half_of_it(x).repeat(1, 2)


SLICES = [
    lambda weight, index: weight.chunk(2)[index],
    lambda weight, index: (2 * weight.t()).contiguous().t()[4 * index : 4 * index + 4].clone(),
    lambda weight, index: weight[torch.arange(4) + 4 * index],
    lambda weight, index: weight.roll(index, 0)[:4],
]


def slice_in_a_pass():
    rank = dist.get_rank()

    def start(cut, index, seed):
        def halve(ir):
            ir.replace_modules("head", lambda old: Half(cut(old.weight, index)))

        model = Stack(1)
        torch.manual_seed(seed)
        nn.init.normal_(model.head.weight)
        reference = copy.deepcopy(model)
        reference.head = Half(cut(reference.head.weight, index))
        return sc.Pipeline(sc.compile(model, passes_for(1, extra=[halve]), example=rows())), reference

    for cut in SLICES:
        with pytest.raises(sc.StagecutError, match=r"makes head\.half_of_it\.weight from other values"):
            start(cut, rank, seed=0)
        # Ranks that only drew other values start from the first one's.
        pipe, reference = start(cut, 1, seed=rank)
        name = "head.half_of_it.weight"
        assert pipe.full_state_dict()[name].equal(pipe.gather(reference.state_dict()[name])[0])


def test_a_pass_cannot_give_each_rank_its_own_slice(ranks):
    ranks.run(2, slice_in_a_pass)
