"""Vision-language models with images, against the untouched model."""

import pytest
import torch

import stagecut as sc
from stagecut.compiler.program import Compilation
from tests.support.images import VIDEO_TOKEN, batch_for, tiny
from tests.support.layouts import Trial, passes_for
from tests.support.oracle import assert_same, gradients, reference_step

IMAGE = (2, 2)
ONE_EACH, TEXT, UNEVEN = [[IMAGE], [IMAGE]], [[], []], [[IMAGE, IMAGE], [IMAGE], [], [IMAGE]]


def on(ranks, world, check, *args):
    check(*args) if world == 1 else ranks.run(world, check, *args)


def microbatches(kind, *rows, seed=0):
    return sc.Microbatches(batch_for(kind, each, seed=seed + index) for index, each in enumerate(rows))


def cut_anywhere(stages):
    """One piece has only a part of the encoder, and so nothing to do for text."""
    kind, decoder = "qwen2_5_vl", "model.language_model.layers"
    cuts = ["model.visual.blocks.1", f"{decoder}.0", f"{decoder}.3"]
    trial = Trial(tiny(kind), passes_for(stages, cuts=cuts), batch_for(kind, ONE_EACH))
    trial.train(microbatches(kind, ONE_EACH, TEXT, [[(3, 4)], []], TEXT), steps=2)


@pytest.mark.parametrize(("world", "stages"), [(1, 4), (2, 2)])
def test_cuts_fall_anywhere_and_microbatches_may_lack_images(ranks, world, stages):
    on(ranks, world, cut_anywhere, stages)


def test_stages_share_the_work_of_an_example_with_images():
    example = batch_for("qwen2_5_vl", ONE_EACH)
    program = sc.compile(tiny("qwen2_5_vl", layers=8), passes_for(4), example=example)
    decoder = [each.piece for each in program.ir.groups() if "language_model.layers" in each.path]
    assert set(decoder) >= {1, 2, 3}
    assert "would be even" not in str(program.plan)


def images_after_a_text_example(kind, encoder_last):
    model = tiny(kind)
    if encoder_last:
        model.model._modules = dict(sorted(model.model._modules.items()))
        assert next(iter(model.model._modules)) == "language_model"
    trial = Trial(model, passes_for(2), batch_for(kind, TEXT))
    trial.train(microbatches(kind, TEXT, TEXT), steps=1)
    trial.train(microbatches(kind, ONE_EACH, TEXT), steps=1)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize(("kind", "encoder_last"), [("qwen2_5_vl", False), ("llava", True)])
def test_images_after_a_text_example(ranks, world, kind, encoder_last):
    on(ranks, world, images_after_a_text_example, kind, encoder_last)


def an_image_on_one_replica(kind, zero, example, stages=1):
    trial = Trial(tiny(kind, layers=2), passes_for(stages), batch_for(kind, example), zero=zero)
    for first, second in [
        ((ONE_EACH, ONE_EACH), (TEXT,)),
        ((TEXT, ONE_EACH), (ONE_EACH, TEXT)),
        [(TEXT,)] * 2,
    ]:
        trial.train(microbatches(kind, *first), microbatches(kind, *second, seed=2), steps=1)


@pytest.mark.parametrize(
    ("kind", "zero", "example"),
    [*(("llava", zero, ONE_EACH) for zero in range(4)), ("llava", 2, TEXT), ("qwen2_vl", 3, TEXT)],
)
def test_an_image_on_one_replica_and_text_on_the_other(ranks, kind, zero, example):
    ranks.run(2, an_image_on_one_replica, kind, zero, example)


def test_the_same_in_two_stages(ranks):
    ranks.run(4, an_image_on_one_replica, "qwen2_vl", 3, ONE_EACH, 2)


def a_processors_batch(kind, rows):
    trial = Trial(tiny(kind, layers=2), passes_for(2), batch_for(kind, ONE_EACH))
    batch = batch_for(kind, rows)
    trial.pipe.train_step(batch)
    reference_step(trial.reference, [batch])
    assert_same(trial.pipe.full_gradients(), gradients(trial.reference))


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize(("kind", "rows"), [("llava", UNEVEN), ("qwen2_vl", [[], [], [(1, 3), IMAGE]])])
def test_images_go_with_their_rows(ranks, world, kind, rows):
    on(ranks, world, a_processors_batch, kind, rows)


def test_images_that_cannot_be_matched_to_rows_are_refused():
    batch = batch_for("llava", UNEVEN)
    batch["input_ids"][0, 1] = 3
    pipe = sc.Pipeline(sc.compile(tiny("llava", layers=2), passes_for(2)), microbatches=2)
    with pytest.raises(sc.StagecutError, match=r"do not match(.|\n)*stagecut\.Microbatches"):
        pipe.train_step(batch)


def lowerings_of(trial, batch, monkeypatch):
    variant, made = Compilation.variant, []
    with monkeypatch.context() as patch:
        patch.setattr(Compilation, "variant", lambda *args: made.append(variant(*args)) or made[-1])
        trial.step(sc.Microbatches([batch]))
    return [ir.lowered for ir, _ in made]


def test_only_a_new_size_is_lowered_and_that_does_not_grow_with_depth_or_length(monkeypatch):
    kind, sizes = "qwen2_5_vl", []
    for depth, length in [(2, 24), (6, 96)]:
        trial = Trial(tiny(kind, 2, depth), passes_for(2), batch_for(kind, ONE_EACH))
        (lowered,) = lowerings_of(trial, batch_for(kind, [[(2, 3)], [IMAGE]], length), monkeypatch)
        sizes.append((len(lowered.guards), sum(line.kind == "torch" for line in lowered.script.lines)))
    assert sizes[0] == sizes[1]
    assert not lowerings_of(trial, batch_for(kind, [[], [(2, 3), IMAGE]], length, seed=1), monkeypatch)
    assert len(lowerings_of(trial, batch_for(kind, [[(3, 2)], [IMAGE]], length), monkeypatch)) == 1


def test_a_frozen_encoder_in_bf16_stays_close():
    model = tiny("qwen2_5_vl", layers=2)
    model.model.visual.requires_grad_(False)
    trial = Trial(model, passes_for(2), precision="bf16")
    batch = batch_for("qwen2_5_vl", UNEVEN)
    loss = trial.pipe.train_step(batch)
    torch.testing.assert_close(loss, reference_step(trial.reference, [batch]), rtol=1e-2, atol=0)
    found = trial.pipe.full_gradients()
    for name, expected in gradients(trial.reference).items():
        assert (found[name] is None) == (expected is None), name
        assert expected is None or (found[name] - expected).norm() < 0.1 * expected.norm(), name


def test_a_cut_encoder_runs_twice_only_if_it_did_in_the_example():
    kind = "qwen2_vl"
    images, both = batch_for(kind, ONE_EACH), batch_for(kind, ONE_EACH)
    is_video = both["mm_token_type_ids"][1].bool()
    both["input_ids"][1, is_video], both["mm_token_type_ids"][1, is_video] = VIDEO_TOKEN, 2
    both["pixel_values"], both["pixel_values_videos"] = both["pixel_values"].chunk(2)
    both["image_grid_thw"], both["video_grid_thw"] = both["image_grid_thw"].chunk(2)
    trial = Trial(tiny(kind, layers=2), passes_for(2, cuts=["model.visual.blocks.1"]), images)
    with pytest.raises(sc.StagecutError, match="Compile with an example= that has the same inputs"):
        trial.pipe.train_step(sc.Microbatches([both]))
    trial = Trial(tiny(kind, layers=2), passes_for(2, cuts=["model.visual.blocks.1"]), both)
    trial.step(sc.Microbatches([both, images]))
