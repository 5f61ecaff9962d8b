"""`pipe.generate` on stages and replicas."""

import copy
import functools

import pytest
import torch
from torch import nn

import stagecut as sc
from stagecut.compiler.structure import tensors_in
from stagecut.runtime.generation import weights
from stagecut.runtime.generation.channel import Channel
from tests.support import images
from tests.support.generation import MODES, assert_generates_alike, prompts, sharpened
from tests.support.layouts import Trial, passes_for
from tests.support.models import batch_for, tiny


def on_unequal_stages():
    model, batch = sharpened(tiny("llama", num_hidden_layers=5)), batch_for("llama")
    trial = Trial(model, passes_for(2, cuts=["model.layers.4"]), batch)
    pipe, reference = trial.pipe, trial.reference
    assert_generates_alike(pipe, reference, prompts(), MODES)
    assert_generates_alike(pipe, reference, prompts(), cache_implementation="static")
    assert_generates_alike(pipe, reference, prompts(), use_cache=False)
    trial.train(batch, steps=1)

    repeating = {"input_ids": torch.tensor([[5, 6, 7, 5, 6, 7, 5, 6]])}
    draft = sharpened(tiny("llama", num_hidden_layers=1)).eval()
    for assisted in ({"assistant_model": draft}, {"prompt_lookup_num_tokens": 3}):
        assert_generates_alike(pipe, reference, repeating, **assisted)

    actual, expected = assert_generates_alike(pipe, reference, prompts(), output_hidden_states=True)
    torch.testing.assert_close(tensors_in(actual), tensors_in(expected), rtol=1e-4, atol=1e-5)
    assert all(each.training for each in model.modules())

    # The ranks were seeded differently, and only one has a streamer.
    torch.manual_seed(pipe.rank)
    streamer = Collected() if pipe.rank == 0 else None
    sample = lambda: pipe.generate(**prompts(), do_sample=True, max_new_tokens=8, streamer=streamer).tolist()  # noqa: E731
    first, second = sample(), sample()
    assert first != second
    assert pipe.gather(first) == [first] * len(pipe.gather(0))
    assert streamer is None or streamer.ends == 2
    return trial


class Collected:
    ends = 0

    def put(self, tokens):
        pass

    def end(self):
        self.ends += 1


def on_two_ranks():
    trial = on_unequal_stages()
    pipe = trial.pipe
    refused = {
        "different arguments": prompts(seed=pipe.rank),
        "output_attentions": {**prompts(), "output_attentions": True},
        "own clock": {**prompts(), "max_time": 1.0},
        "offloaded": {**prompts(), "cache_implementation": "offloaded"},
        "misspelt": {**prompts(), "misspelt": 1},
    }
    for cause, arguments in refused.items():
        with pytest.raises(sc.StagecutError, match=cause):
            pipe.generate(**arguments, max_new_tokens=2)
    trial.step(batch_for("llama"))

    # Each stage's blocks, and the head.
    assert messages_a_token(lambda n: pipe.generate(**prompts(), max_new_tokens=n, min_new_tokens=n)) == 3


def messages_a_token(generate):
    def messages(tokens):
        with pytest.MonkeyPatch.context() as patch:
            sent, share = [], Channel.share
            patch.setattr(Channel, "share", lambda *args, **kwargs: sent.append(0) or share(*args, **kwargs))
            generate(tokens)
        return len(sent)

    return messages(4) - messages(3)


def test_stages_give_the_models_tokens_and_train_on(ranks):
    on_unequal_stages()
    ranks.run(2, on_two_ranks)


def with_images():
    model, batch = sharpened(images.tiny("qwen2_vl", 1)), images.batch_for("qwen2_vl", [[(2, 2)], [(1, 2)]])
    trial = Trial(model, passes_for(2, cuts=["model.visual.blocks.1"]), batch)
    inputs = {key: each for key, each in batch.items() if key not in ("labels", "attention_mask")}
    assert_generates_alike(trial.pipe, trial.reference, inputs, ("greedy", "beams"))


def test_a_model_that_reads_images_may_be_cut_inside_its_encoder(ranks):
    ranks.run(2, with_images)


def stop_at_different_lengths(has_room):
    model = sharpened(tiny("llama", num_hidden_layers=2))
    batches = [batch_for("llama", seed=seed) for seed in range(2)]
    trial = Trial(model, passes_for(1), batches[0], zero=3)
    pipe, length = trial.pipe, (2, 5)[trial.pipe.data_rank]
    prompt = batches[pipe.data_rank]["input_ids"][:1]
    free = trial.reference.generate(prompt, max_new_tokens=8, min_new_tokens=8)[0]
    ending = {"sequence_bias": [[free[: prompt.shape[1] + length - 1].tolist()[-4:] + [2], 100.0]]}
    with pytest.MonkeyPatch.context() as patch:
        if not has_room:
            patch.setattr(weights, "room_for_weights", lambda device: 8000 * pipe.rank)
        tokens = pipe.generate(prompt, max_new_tokens=8, **ending)
        assert tokens[0].tolist() == free[: prompt.shape[1] + length - 1].tolist() + [2]

        torch.manual_seed(0)
        before = torch.get_rng_state()
        pipe.generate(prompt, max_new_tokens=2)
        assert torch.get_rng_state().equal(before)
        sample = pipe.generate(batches[0]["input_ids"], do_sample=True, max_new_tokens=length)
    first, second = pipe.gather((sample[:, :10].tolist(), float(torch.rand(()))))
    assert first[0] != second[0], "replicas draw their own samples"
    assert first[1] == second[1], "and their callers' generators stay alike"
    trial.train(*batches, steps=1)


@pytest.mark.parametrize("has_room", [True, False])
def test_one_replica_stops_first(ranks, has_room):
    ranks.run(2, stop_at_different_lengths, has_room)


class Meddling(nn.Module):
    """Writes to its arguments, and draws numbers."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(8, 8)

    def forward(self, x, notes, total):
        notes["seen"] = [*notes.get("seen", ()), x.mean()]
        total += x.sum()
        return self.inner(x).tanh() + sum(notes["seen"]) + (0 if self.training else torch.rand(()))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(8, 8)

    def forward(self, x):
        return self.inner(x).tanh()


class Handmade(nn.Module):
    """Its glue reads weights, and skips from the middle of one stage to the middle of the next."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.shift = nn.Embedding(16, 8), nn.Parameter(torch.randn(8))
        self.blocks = nn.ModuleList(Plain() for _ in range(6))
        self.meddling = nn.ModuleList(Meddling() for _ in range(2))

    def forward(self, tokens):
        x, kept = self.embed(tokens) + self.shift, []
        for index, block in enumerate(self.blocks):
            kept.append(x := block(x + kept[0] if index == 4 else x))
        notes, total = {}, torch.zeros(())
        for block in self.meddling if not self.training else ():
            x = block(x, notes, total)
        return (x + total + len(notes.get("seen", ()))) @ self.embed.weight.T

    def generate(self, tokens, count):
        scores = []
        for _ in range(count):
            scores.append(self(tokens)[:, -1])
            tokens = torch.cat([tokens, torch.multinomial(scores[-1].softmax(-1), 1)], 1)
        return tokens, scores


def generate_by_hand():
    model, tokens = Handmade(), torch.arange(6).view(2, 3)
    reference = copy.deepcopy(model).eval()
    passes = passes_for(2, cuts=["blocks.3"])
    pipe = sc.Pipeline(sc.compile(model, passes, example=(tokens,), loss=lambda out, batch: out.mean()))
    torch.manual_seed(3)
    with torch.no_grad():
        expected = reference.generate(tokens, 4), torch.rand(())
    torch.manual_seed(3)
    torch.testing.assert_close((pipe.generate(tokens, 4), torch.rand(())), expected)


def test_any_modules_generate_runs_whatever_its_glue_does(ranks):
    ranks.run(2, generate_by_hand)


class Embedded(Handmade):
    """Adds up two embeddings, and reads both again after the blocks."""

    def __init__(self, glue):
        super().__init__()
        self.places, self.head, self.glue = nn.Embedding(3, 8), nn.Linear(8, 16), glue

    def forward(self, tokens):
        words, places = self.embed(tokens[:, -3:]), self.places(torch.arange(3))
        x = self.glue(words, places.to(words.device))
        for block in self.blocks:
            x = block(x)
        return self.head(x + words + places)


def overwritten(words, places):
    x = nn.functional.dropout(words, 0.5, training=False)
    x *= 2
    return x + places


GLUES = [
    (lambda words, places: nn.functional.dropout(words * 2 + places, 0.5, training=False), 3),
    (lambda words, places: nn.functional.dropout(words + places, 0.5) * torch.rand(()), 4),
    (lambda words, places: (words.to(torch.float64) + places).float(), 4),
    (overwritten, 4),
]


def generate_after_embeddings():
    tokens = torch.arange(6).view(2, 3)
    for glue, messages in GLUES:
        model = Embedded(glue)
        reference = copy.deepcopy(model).eval()
        passes = passes_for(2, cuts=["blocks.3"])
        pipe = sc.Pipeline(sc.compile(model, passes, example=(tokens,), loss=lambda out, batch: out.mean()))
        torch.manual_seed(3)
        with torch.no_grad():
            expected = reference.generate(tokens, 4)
        torch.manual_seed(3)
        torch.testing.assert_close(pipe.generate(tokens, 4), expected)
        assert messages_a_token(functools.partial(pipe.generate, tokens)) == messages


def test_embeddings_need_no_message_until_the_glue_needs_their_values(ranks):
    ranks.run(2, generate_after_embeddings)


def test_a_model_without_generate_is_refused():
    program = sc.compile(Plain(), example=(torch.ones(2, 8),), loss=lambda out, batch: out.mean())
    with pytest.raises(sc.StagecutError, match="Plain has no generate"):
        sc.Pipeline(program).generate(torch.ones(2, 8))


def test_a_users_pass_is_said_not_to_apply():
    def edit(ir):
        pass

    tokens = torch.arange(6).view(2, 3)
    passes = passes_for(1, extra=[edit])
    program = sc.compile(Handmade(), passes, example=(tokens,), loss=lambda out, batch: out.mean())
    with pytest.warns(UserWarning, match="what edit changed in the graph"):
        sc.Pipeline(program).generate(tokens, 1)
