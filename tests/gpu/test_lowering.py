"""Padded and packed rows: no wait for the device, and one program for all lengths inside a shape."""

import pytest
import torch
import transformers
from transformers.modeling_flash_attention_utils import _flash_attention_forward

import stagecut as sc
from stagecut.passes import CompileBlocks, Recompute
from tests.runtime.programs.test_quiet_writes import table_that_is_moved_to_where_it_is
from tests.runtime.programs.test_shared_caches import QUICK, InDict, before_blocks
from tests.support.flash import flash_model
from tests.support.layouts import passes_for
from tests.support.models import batch_for, tiny
from tests.support.on_gpu import GpuTrial
from tests.support.plain import rows

LENGTH = 8
PACKINGS = [(3, 5), (2, 2, 4), (6, 2), (2, 2, 2, 2), (4, 4)]


def microbatch(kind, seed, name="llama"):
    """Seeds give other lengths inside the same shape."""
    if kind in ("packed", "bounds"):
        tokens = batch_for(name, 1, LENGTH, seed)["input_ids"][0].split(PACKINGS[seed])
        collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=kind == "bounds")
        return collate([{"input_ids": each.tolist()} for each in tokens])
    batch = batch_for(name, 1 if kind == "single" else 2, LENGTH, seed, padded=kind in ("left", "right"))
    if kind == "full":
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    return {key: value.flip(1) for key, value in batch.items()} if kind == "left" else batch


def later_step(trial, kind, name="llama"):
    """The counts of a step whose lengths are all new."""
    trial.step(microbatch(kind, 0, name))
    counts = trial.step(*(microbatch(kind, seed, name) for seed in range(1, 5)))
    assert counts.lowerings == 0
    return counts


def never_waits(name, kinds):
    trial = GpuTrial(tiny(name, use_cache=False), microbatch(kinds[0], 0, name))
    for kind in kinds:
        assert later_step(trial, kind, name).sync_sources == (), kind


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt2"])
def test_no_stage_of_a_decoder_waits(gpus, name):
    gpus.run(2, never_waits, name, ["plain", "full", "left", "right", "packed"])


@pytest.mark.parametrize("name", ["opt", "bert", "t5"])
def test_no_stage_of_other_dense_models_waits(gpus, name):
    gpus.run(2, never_waits, name, ["full", "right"])


def with_flash(name, kind, extra=()):
    with flash_model(name) as model:
        trial = GpuTrial(model, microbatch(kind, 0), passes_for(2, extra=extra))
        assert len(trial.pipe.plan.to_dict()["transfers"][0]["tensors"]) == 1
        assert later_step(trial, kind).sync_sources == ()


@pytest.mark.parametrize("kind", ["single", "left", "right", "packed", "bounds"])
@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_flash_attention_never_waits_and_is_lowered_once_for_a_shape(gpus, name, kind):
    gpus.run(2, with_flash, name, kind)


def negate_twice(ir):
    """Changes what goes into every attention kernel, and not its value."""
    with ir.opened("*.self_attn"):
        for node in ir.find("*.q_proj"):
            with ir.graph.inserting_before(node):
                negated = ir.graph.call_function(torch.neg, (node.args[0],))
                node.update_arg(0, ir.graph.call_function(torch.neg, (negated,)))
        for node in ir.graph.find_nodes(op="call_function", target=_flash_attention_forward):
            node.update_kwarg("dropout", 0)
    assert "neg(" in str(ir)


@pytest.mark.parametrize("kind", ["single", "right", "packed", "bounds"])
def test_so_is_flash_attention_that_a_pass_edited(kind):
    with_flash("llama", kind, [negate_twice])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("how", ["pass", "reentrant", "checkpoint", "one stage"])
def test_flash_attention_never_waits_when_it_is_recomputed_or_uncut(how):
    with flash_model("llama", num_hidden_layers=2) as model:
        passes = passes_for(1 if how == "one stage" else 2)
        if how == "pass":
            passes.insert(-1, Recompute())
        elif how != "one stage":
            model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
        trial = GpuTrial(model, microbatch("right", 0), passes)
        for kind in ("right", "single", "packed"):
            assert later_step(trial, kind).sync_sources == (), kind


@pytest.mark.parametrize("kind", ["right", "packed"])
def test_nor_does_it_wait_in_compiled_blocks(kind):
    passes = passes_for(2)
    passes.insert(-1, CompileBlocks(backend="aot_eager"))
    with flash_model("llama", num_hidden_layers=2) as model:
        trial = GpuTrial(model, microbatch(kind, 0), passes)
        assert later_step(trial, kind).sync_sources == ()


@pytest.mark.parametrize(("kind", "name"), [("right", "attention_mask"), ("single", "arange")])
def test_the_ir_and_the_plan_show_what_is_mirrored(kind, name):
    with flash_model("llama") as model:
        program = sc.compile(model, example=microbatch(kind, 0))
    lines = [line for line in str(program.ir).splitlines() if "mirrored on the host" in line]
    assert [line.partition(":")[0] for line in lines] == [name]
    assert f"do not wait for the GPU: {name}." in " ".join(str(program.plan).split())
    assert "mirrored" not in str(sc.compile(tiny("llama"), example=microbatch(kind, 0)).ir)


def test_code_that_reads_the_bounds_gets_each_microbatchs_own():
    class Reads(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels, **packing):
            loss = super().forward(input_ids, labels=labels, **packing).loss
            return loss * len(packing["cu_seq_lens_q"]) / max(3, packing["max_length_q"])

    with flash_model("llama") as model:
        model.__class__ = Reads
        trial = GpuTrial(model, microbatch("bounds", 0))
        trial.step(*(microbatch("bounds", seed) for seed in range(5)))


def test_bounds_are_never_split_as_rows():
    with flash_model("llama") as model:
        trial, batch = GpuTrial(model, microbatch("bounds", 0)), microbatch("bounds", 3)
        expected = trial.pipe.train_step(sc.Microbatches([batch]))
        torch.testing.assert_close(trial.pipe.train_step(batch), expected)
        folded = {key: batch[key].view(2, -1) for key in ("input_ids", "labels", "position_ids")}
        with pytest.raises(sc.StagecutError, match="Pack each microbatch by itself"):
            trial.pipe.train_step(batch | folded)


def with_tables():
    for kind, place in [*QUICK, (InDict, before_blocks)]:
        trial = GpuTrial(place(kind()), rows(2), reference=place(kind()))
        for count in (2, 3, 2):
            trial.step(rows(count), rows(count + 1))
    builds = [table_that_is_moved_to_where_it_is().model for _ in range(2)]
    trial = GpuTrial(builds[0], rows(2), reference=builds[1])
    for _ in range(3):
        counts = trial.step(rows(2), rows(2))
    assert (counts.lowerings, counts.sync_sources) == (0, ())


def test_tables_that_forward_makes_or_moves(gpus):
    gpus.run(2, with_tables)
