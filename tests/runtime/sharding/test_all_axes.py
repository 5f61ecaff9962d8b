"""Stages, tensor ranks, experts and ZeRO-3 in one job."""

from stagecut.passes import ExpertPartition
from tests.passes.tensor_parallel.cases import passes
from tests.runtime.sharding.test_zero import BALANCED, local_part
from tests.support.layouts import Trial
from tests.support.models import batch_for, tiny


def trains():
    model = tiny("mixtral", **BALANCED, num_key_value_heads=2)
    batches = [batch_for("mixtral", rows=2, seed=seed, padded=True) for seed in range(2)]
    chosen = passes(sequence=True, stages=2, after=[ExpertPartition(2)])
    trial = Trial(model, chosen, batch_for("mixtral", rows=1, padded=True), zero=3).train(*batches, steps=2)
    assert trial.pipe.mesh.shape == (2, 2, 1, 2)
    return {
        name.split(".", 3)[3]: local_part(each).numel() / trial.reference.get_parameter(name).numel()
        for name, each in trial.pipe.named_parameters()
        if name.startswith("model.layers.")
    }


def test_eight_ranks_match_and_each_keeps_its_part_of_a_block(ranks):
    for shares in ranks.run(8, trains):
        assert shares["self_attn.q_proj.weight"] == shares["mlp.experts.down_proj"] == 1 / 4
        assert shares["input_layernorm.weight"] == shares["mlp.gate.weight"] == 1 / 2
