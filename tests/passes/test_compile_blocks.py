import pytest
import torch
from torch import nn

import stagecut as sc
from stagecut.passes import BlockGrouping, CompileBlocks, LeafFusion, StageAssignment
from tests.support.layouts import Trial
from tests.support.models import batch_for, tiny


def counting_passes():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    return [LeafFusion(), BlockGrouping(), CompileBlocks(backend=backend), StageAssignment(2)], graphs


def test_alike_blocks_share_one_compilation():
    passes, graphs = counting_passes()
    Trial(tiny("llama"), passes, batch_for("llama")).train(batch_for("llama"), steps=2)
    assert len(graphs) == 1


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zb1p", "interleaved", "zbv", "dualpipev"])
def test_every_schedule_with_weights_large_enough_to_defer(schedule):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(384, 384), nn.Tanh()) for _ in range(4)))
    batch, (passes, graphs) = (torch.randn(4, 384),), counting_passes()
    loss = lambda output, _: output.square().mean()  # noqa: E731
    Trial(model, passes, batch, loss=loss, microbatches=4, schedule=schedule).step(batch)
    assert len(graphs) == 2  # The first block's input needs no gradient.


@pytest.mark.parametrize(
    ("options", "message"),
    [({"backend": "inducter"}, "Nearest: inductor"), ({"mode": "reduce-overhead"}, "CUDA graphs")],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(sc.StagecutError, match=message):
        CompileBlocks(**options)
