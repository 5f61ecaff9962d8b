import pytest
import torch
from transformers import AutoConfig, AutoTokenizer, T5ForConditionalGeneration
from transformers.models.t5.modeling_t5 import T5Block

import stagecut as sc
from tests.support.layouts import passes_for

NAME = "google-t5/t5-small"


def fine_tune(batch):
    with torch.device("meta"):
        model = T5ForConditionalGeneration(AutoConfig.from_pretrained(NAME, dropout_rate=0.0))
    pipe = sc.Pipeline(sc.compile(model, passes_for(2, leaves=[T5Block]), example=batch), weights=NAME)
    optimizer, losses = torch.optim.SGD(pipe.parameters(), lr=0.01), []
    for _ in range(3):
        losses.append(pipe.train_step(batch).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, pipe.plan.to_dict()["groups"]


@pytest.mark.download
def test_t5_small_trains_with_whole_blocks(ranks):
    sources = ["translate English to German: The house is small.", "summarize: it rained all day"]
    batch = dict(
        AutoTokenizer.from_pretrained(NAME)(
            sources, text_target=["Ein Haus.", "rain"], padding=True, return_tensors="pt"
        )
    )
    batch["labels"][batch["labels"] == 0] = -100
    expected = T5ForConditionalGeneration.from_pretrained(NAME)(**batch).loss.item()
    losses, groups = ranks.run(2, fine_tune, batch)[0]
    assert losses[0] == pytest.approx(expected, rel=1e-4)
    assert losses[2] < losses[1] < losses[0]
    blocks = [group["path"] for group in groups if group["class"] == "T5Block"]
    assert blocks == [f"{side}.block.{index}" for side in ("encoder", "decoder") for index in range(6)]
    assert [group["path"] for group in groups if ".block." in group["path"]] == blocks
