import json

import pytest
import transformers

from stagecut.cli.main import main
from tests.support.models import tiny_config

PLAIN = ["tests.support.plain:Stack", "--example", "tests.support.plain:rows"]


@pytest.fixture
def llama(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    return str(tmp_path)


def planned(capsys, *argv):
    assert main(["plan", *argv, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_huge_model_is_planned_from_its_config_alone(capsys, tmp_path):
    transformers.MixtralConfig().save_pretrained(tmp_path)
    flags = "--stages 2 --replicas 4 --experts 2 --zero 1 --schedule 1f1b --balance blocks"
    assert main(["plan", str(tmp_path / "config.json"), *flags.split()]) == 0
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    words = " ".join(printed.split())
    assert "MixtralForCausalLM: 46.7B parameters in 2 stages" in words
    assert "model.layers.16-31 MixtralDecoderLayer x16" in words
    assert "float32[1, 512, 4096] from model.layers.15, 8.0 MiB" in words
    assert "1 experts 4-7 5, 7 shards of optimizer state" in words
    assert "--rows and --length set it" in words
    assert "memory per rank" in words
    assert "% idle" in words


def test_options_reach_the_plan(capsys, llama):
    flags = "--cuts model.layers.3 --rows 3 --length 5 --microbatches 6 --schedule gpipe --optimizer sgd"
    plan = planned(capsys, llama, *flags.split())
    assert plan["stages"][1]["modules"][0] == "model.layers.3"
    assert plan["transfers"][0]["tensors"][0]["shape"] == [3, 5, 16]
    assert (plan["microbatches"], plan["schedule"], plan["optimizer"]) == (6, "gpipe", "sgd")


def test_a_plan_gives_its_tensor_degree_back_and_names_the_experts_ranks(capsys, tmp_path):
    tiny_config("mixtral").save_pretrained(tmp_path)
    job, file = [str(tmp_path), "--length", "8"], str(tmp_path / "plan.json")
    assert main(["plan", *job, "--tensor", "2", "--experts", "2", "--replicas", "4", "--json", file]) == 0
    words = " ".join(capsys.readouterr().out.split())
    assert "ranks at tensor 0" in words
    assert "1 experts 2-3 10, 14 a copy on each" in words
    assert planned(capsys, *job, "--plan", file)["mesh"] == {"stage": 2, "data": 4, "context": 1, "tensor": 2}


def test_a_plan_gives_its_context_degree_back(capsys, llama, tmp_path):
    job, file = [llama, "--length", "8"], tmp_path / "plan.json"
    plan = planned(capsys, *job, "--context", "2")
    assert plan["transfers"][0]["tensors"][0]["shape"] == [1, 4, 16]
    file.write_text(json.dumps(plan))
    assert planned(capsys, *job, "--plan", str(file))["mesh"] == {
        "stage": 2,
        "data": 1,
        "context": 2,
        "tensor": 1,
    }


def test_an_edited_plan_pins_the_placement(capsys, tmp_path):
    plan = planned(capsys, *PLAIN, "--cuts", "blocks.1", "blocks.2", "--replicas", "2", "--zero", "2")
    first, second, third = (stage["modules"] for stage in plan["stages"])
    second.append(third.pop(0))
    (tmp_path / "plan.json").write_text(json.dumps(plan), "utf-8-sig")
    again = planned(capsys, *PLAIN, "--plan", str(tmp_path / "plan.json"))
    assert [stage["modules"] for stage in again["stages"]] == [first, ["blocks.1", "blocks.2"], third]
    assert (again["world_size"], again["zero"]) == (6, 2)


def test_a_terminal_gets_colour_and_bars(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert main(["plan", *PLAIN]) == 0
    printed = capsys.readouterr().out
    assert "\x1b[1mstage 1" in printed
    assert "█" in printed


def test_a_length_past_the_models_positions_is_pointed_out(capsys, tmp_path):
    tiny_config("gpt2").save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path), "--length", "65"]) == 0
    assert "--length 65 is over the model's 64 positions" in capsys.readouterr().err


def test_refusals(capsys, llama, tmp_path):
    assert main(["plan", llama, "--memory", "1GiB"]) == 2
    assert "Give --rows and --length" in capsys.readouterr().err
    assert main(["plan", *PLAIN, "--html", str(tmp_path / "absent" / "plan.html")]) == 2
    assert "Cannot write" in capsys.readouterr().err


def test_cuda_is_planned_in_bf16_unless_a_flag_a_file_or_a_plan_says_fp32(capsys, llama, tmp_path):
    assert main(["plan", llama, "--device", "cuda", "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["precision"] == "bf16"
    assert "bf16, the default on CUDA" in printed.err
    plan = planned(capsys, llama, "--device", "cuda", "--precision", "fp32")
    assert plan["precision"] is None
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    (tmp_path / "job.toml").write_text('precision = "fp32"')
    for flag, file in [("--plan", "plan.json"), ("--config", "job.toml")]:
        assert planned(capsys, llama, "--device", "cuda", flag, str(tmp_path / file))["precision"] is None


def test_flash_attention_is_planned_without_a_gpu_and_keeps_no_scores(capsys, llama):
    def activations(attention):
        plan = planned(capsys, llama, "--device", "cuda", "--length", "2048", "--attention", attention)
        return plan["stages"][0]["memory"]["activations"]

    assert activations("flash_attention_2") < 2048**2 * 2 < activations("eager") / 4
    assert main(["plan", llama, "--device=cuda", "--attention=flash_attention_2", "--precision=fp32"]) == 2
    assert "has no fp32 kernel" in capsys.readouterr().err
