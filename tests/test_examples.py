"""The scripts in examples/. The trainers' run on two ranks, with a tiny model in place of their default."""

import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from tests.support.language import save_model
from tests.support.models import tiny_config
from tests.trainer.jobs import launched

EXAMPLES = Path(__file__).parents[1] / "examples"


@launched()
def run_script(name, *arguments):
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]):
        trainer = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")["trainer"]
    assert trainer.pipeline.mesh["stage"].size() == 2


@pytest.mark.parametrize("name", ["trainer", "sft", "dpo", "grpo"])
def test_a_script_saves_a_model_that_it_has_changed(ranks, tmp_path, name):
    config = tiny_config("gpt2", n_layer=2, vocab_size=33, pad_token_id=0, bos_token_id=1, eos_token_id=1)
    model, output = save_model(tmp_path / "model", config), tmp_path / "output"
    ranks.run(2, run_script, name, "--model", model, "--steps", 1, "--output", output)
    ids = transformers.AutoTokenizer.from_pretrained(output)("abc", return_tensors="pt").input_ids
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(each)(ids).logits for each in (model, output)
    )
    assert after.isfinite().all()
    assert not after.equal(before)


def test_the_generating_script_writes_what_it_has_learnt(capsys):
    with torch.random.fork_rng(devices=[]):
        sentence = runpy.run_path(str(EXAMPLES / "generate.py"))["SENTENCE"]
    assert capsys.readouterr().out.splitlines() == ["accuracy 1.00", sentence.decode()]
