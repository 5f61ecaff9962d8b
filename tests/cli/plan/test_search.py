"""From `calibrate` to a layout, the command that runs it, and `train --auto`."""

import json
import re
import shlex

import pytest
import transformers

import stagecut as sc
from stagecut.cli.calibrate import rates
from stagecut.cli.main import main
from tests.cli.data.test_tokens import cache  # noqa: F401
from tests.support.commands import command, on_rank
from tests.support.language import save_model, save_pairs
from tests.support.models import batch_for, tiny, tiny_config


def test_the_printed_flags_give_the_plan_that_was_predicted(capsys, tmp_path):
    folder = tmp_path / "a <b>"
    tiny_config("mixtral", hidden_size=64, head_dim=32, vocab_size=4096).save_pretrained(folder)
    job = [str(folder), "--cluster", "H100", "--nodes", "4", "--gpus-per-node", "2", "--length", "256"]
    fixed = "--global-batch 4 --tensor 2 --context 1 --experts 2 --stages 2 --zero 1 --fused-loss"
    outputs = ["--json", str(tmp_path / "best.json"), "--html", str(tmp_path / "best.html")]
    assert main(["plan", *job, *fixed.split(), "--chunks", "1", *outputs]) == 0
    printed, best = capsys.readouterr().out, json.loads((tmp_path / "best.json").read_text())
    assert re.search(rf"\n1 +{best['prediction']['tokens_per_second']:,.0f} .* stages 2, replicas 2", printed)
    words = shlex.split(re.search(r"(?s)first:\n(.*?)\n\n", printed)[1].replace("\\\n", ""))
    assert words[:3] == ["torchrun", "--nnodes", "4"]
    assert words[words.index("train") + 1] == str(folder)
    rows = str(best["microbatch"]["rows"])
    assert main(["plan", *job, "--rows", rows, *words[words.index("--stages") :], "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == best
    page = (tmp_path / "best.html").read_text()
    assert "a &lt;b&gt;" in page
    assert page.count('class="sc-layout"') == len(re.findall(r"(?m)^\d +[\d,]+ +[\d.]+%", printed)) > 1


def test_an_adapter_is_planned_without_optimizer_state_for_its_base(capsys, tmp_path):
    tiny_config("llama", hidden_size=256).save_pretrained(tmp_path)
    states = []
    for flags in ([], ["--lora-rank", "1"]):
        assert main(["plan", str(tmp_path), "--cluster", "H100", "--stages", "1", *flags, "--json"]) == 0
        plan = json.loads(capsys.readouterr().out)
        states.append(plan["stages"][0]["memory"]["optimizer"])
    assert plan["mesh"]["data"] == 8
    assert 0 < states[1] < states[0] / 5


def test_a_model_that_train_refuses_gets_python_that_gives_the_same_plan(capsys, tmp_path):
    model, cluster, best = tiny("vit", num_hidden_layers=1), tmp_path / "cluster.json", tmp_path / "best.json"
    model.config.save_pretrained(tmp_path)
    cluster.write_text(json.dumps(sc.Cluster("H100", gpus_per_node=1).to_dict() | {"name": "Ours"}))
    flags = f"--cluster {cluster} --global-batch 1 --precision fp32 --optimizer muon --memory 1GiB"
    assert (
        main(["plan", str(tmp_path), "--task", "image-classification", *flags.split(), "--json", str(best)])
        == 0
    )
    script = {"sc": sc, "model": model, "example": batch_for("vit", rows=1)}
    exec(re.search(r"(?s)first:\n(.*?)\n\n", capsys.readouterr().out)[1], script)
    assert script["program"].plan.to_dict() == json.loads(best.read_text())


def test_what_the_user_must_do_next_is_said(tmp_path):
    tiny_config("llama", num_hidden_layers=1, max_position_embeddings=8).save_pretrained(tmp_path)
    for flags, words in {
        "--global-batch 1": "Give --length",
        "--global-batch 1 --length 16": "# First raise the config's max_position_embeddings",
        "--length 200000 --attention eager": "Add --global-batch",
    }.items():
        assert (
            words in command("plan", tmp_path, "--cluster", "H100", "--gpus-per-node", 1, *flags.split())[1]
        )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("plan M --global-batch 8", "needs a cluster"),
        ("plan M --cluster H100 --device cpu", "Drop --device"),
        ("plan M --cluster H100 --stages 3", "The cluster has 8"),
        ("train M --data D --output O --time-layouts 2", "Add --auto"),
        ("train M --data D --output O --auto --cluster H100", "has 0 GPU"),
        ("calibrate --output absent/c.json", "Cannot write"),
    ],
)
def test_refusals(line, words):
    status, printed = command(*line.split())
    assert status == 2
    assert words in printed


def calibrate(path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rates, "_SECONDS", 0.0)
        patch.setattr(rates, "_ROUNDS", 1)
        patch.setattr(rates, "_LONG_ENOUGH", 0.0)
        patch.setattr(rates, "_LEAST_ELEMENTS", 1 << 16)
        return command("calibrate", "--output", path)


def test_two_ranks_calibrate_and_then_train_with_the_faster_of_two_layouts(ranks, tmp_path):
    path = tmp_path / "cluster.json"
    (status, printed), (_, silent) = ranks.run(2, calibrate, path)
    assert (status, silent) == (0, "")
    assert "preset's: network_bandwidth, network_latency, overhead" in printed
    cluster, preset = sc.Cluster(path), sc.Cluster("CPU")
    assert (cluster.device, cluster.world_size) == ("cpu", 2)
    assert cluster.machine.operation_seconds > preset.machine.operation_seconds

    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, n_positions=32, vocab_size=64)
    model, data = save_model(tmp_path / "model", config), save_pairs(tmp_path / "pairs.jsonl")
    flags = f"--data {data} --output {tmp_path / 'out'} --steps 2 --batch-size 4 --tensor 1 --context 1"
    argv = ["train", model, *flags.split(), "--auto", "--time-layouts", 2, "--cluster", path]
    (status, printed), _ = ranks.run(2, on_rank, tmp_path / "cache", argv)
    assert status == 0, printed
    times = [float(each) for each in re.search(r"each took (\S+) s, (\S+) s", printed).groups()]
    chosen = re.search(r"layout: (.*)", printed)[1]
    place = int(re.search(rf"(?m)^(\d) .*iB +{chosen}  ", printed)[1])
    assert times[place - 1] == min(times)
    assert ("in 2 stages" in printed) == ("stages 2" in chosen)
    assert (tmp_path / "out/model.safetensors").is_file()
