"""Start-up and export through the public interface, in several layouts."""

import pytest
import torch

import stagecut as sc
from stagecut.passes import BlockGrouping, ExpertPartition, LeafFusion, StageAssignment
from tests.runtime.weights.test_weights import assert_same, filled, on_meta, scrambled
from tests.support.models import batch_for, tiny

SEEDED = {"initializer_range": 0.5, "pad_token_id": 3}


def start(model, stages, degree, zero, **source):
    experts = [ExpertPartition(degree=degree)] if degree > 1 else []
    passes = [LeafFusion(), BlockGrouping(), *experts, StageAssignment(stages=stages)]
    return sc.Pipeline(sc.compile(model, passes=passes), microbatches=1, zero=zero, **source)


def train_and_export(name, layout, folder):
    pipe = start(on_meta(tiny, name), *layout, weights=folder / "start")
    pipe.train_step(batch_for(name))
    gradients = pipe.full_gradients()
    torch.optim.SGD(pipe.parameters(), lr=0.1).step()
    pipe.save_pretrained(folder / "end")
    return gradients


@pytest.mark.parametrize(
    ("name", "world", "layout"),
    [("gpt2", 2, (2, 1, 0)), ("gpt2", 2, (1, 1, 3)), ("t5", 4, (2, 1, 3)), ("mixtral", 4, (1, 2, 3))],
)
def test_from_a_folder_through_a_step_to_a_folder(name, world, layout, ranks, tmp_path):
    original = scrambled(tiny(name))
    original.save_pretrained(tmp_path / "start")
    original(**batch_for(name)).loss.backward()
    expected = {key: each.grad for key, each in original.named_parameters()}
    for gradients in ranks.run(world, train_and_export, name, layout, tmp_path):
        torch.testing.assert_close({key: gradients[key] for key in expected}, expected, rtol=1e-4, atol=1e-6)
    torch.optim.SGD(original.parameters(), lr=0.1).step()
    exported = type(original).from_pretrained(tmp_path / "end")
    torch.testing.assert_close(exported.state_dict(), original.state_dict(), rtol=1e-4, atol=1e-6)


def seeded_states(layouts):
    torch.manual_seed(torch.distributed.get_rank())
    return [start(on_meta(tiny, "mixtral", **SEEDED), *each, seed=7).full_state_dict() for each in layouts]


def test_one_seed_gives_the_same_weights_in_every_layout(ranks):
    expected = filled(on_meta(tiny, "mixtral", **SEEDED), seed=7)
    for states in ranks.run(2, seeded_states, [(2, 1, 0), (1, 2, 0), (1, 1, 3)]):
        for state in states:
            assert_same(dict(state), {name: expected[name] for name in tiny("mixtral").state_dict()})


def start_with_a_head_in_memory():
    model = on_meta(tiny, "llama")
    torch.manual_seed(torch.distributed.get_rank())
    model.lm_head = torch.nn.Linear(16, 64, bias=False)
    before = model.lm_head.weight.detach().clone()
    return before, dict(start(model, 1, 1, 0, seed=0).named_parameters())["lm_head.weight"].detach()


def test_replicas_agree_on_the_real_tensors_of_a_partly_meta_model(ranks):
    (first, kept), (second, replaced) = ranks.run(2, start_with_a_head_in_memory)
    assert not torch.equal(first, second)
    assert_same([kept, replaced], [first, first])


def start_where_one_rank_lacks_the_folder(folder):
    with pytest.raises(sc.StagecutError, match=r"absent.* does not exist"):
        start(tiny("llama"), 1, 1, 0, weights=folder / "absent" if torch.distributed.get_rank() else folder)


def test_a_folder_that_one_rank_lacks_is_refused_on_all(ranks, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    ranks.run(2, start_where_one_rank_lacks_the_folder, tmp_path, timeout=120)
