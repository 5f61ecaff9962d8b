"""Generation and metrics, on CUDA with NCCL."""

import copy

import torch

import stagecut as sc
from stagecut.passes import ExpertLoad
from stagecut.testing import count_step
from tests.support.generation import MODES, assert_generates_alike, prompts, sharpened
from tests.support.layouts import passes_for
from tests.support.models import batch_for, tiny


def generate(stages, options):
    model = sharpened(tiny("llama"))
    reference = copy.deepcopy(model).cuda()
    pipe = sc.Pipeline(sc.compile(model, passes_for(stages), example=batch_for("llama")), **options)
    on_gpu = {key: each.cuda() for key, each in prompts().items()}
    assert_generates_alike(pipe, reference, on_gpu, MODES if stages > 1 else ["greedy"])
    tokens = pipe.generate(**prompts(), max_new_tokens=3)
    assert tokens.equal(reference.eval().generate(**on_gpu, max_new_tokens=3))


def test_stages_and_gathered_weights_give_the_models_tokens(gpus):
    gpus.run(2, generate, 2, {})
    gpus.run(2, generate, 1, {"zero": 3, "offload_optimizer": True})


def count_syncs():
    batch, found = batch_for("deepseek_v3"), []
    reporting = {"metrics": lambda output, batch: {"largest": output.logits.amax(-1).mean()}}
    for extra, options in [([], {}), ([ExpertLoad(1e-3)], reporting)]:
        model = tiny("deepseek_v3", num_hidden_layers=2)
        pipe = sc.Pipeline(sc.compile(model, passes_for(2, extra=extra), example=batch, **options))
        pipe.train_step(batch)
        found.append(len(count_step(pipe, batch).sync_sources))
    assert [each.device for each in pipe.metrics.values()] == [torch.device(pipe.device)] * 2
    assert found[0] == found[1]


def test_metrics_cost_no_sync(gpus):
    gpus.run(2, count_syncs)
