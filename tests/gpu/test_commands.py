"""`stagecut train` and `verify` on GPUs. Only the pretrained model needs a network."""

import json
import math
import re
import shlex
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from stagecut.cli.main import main
from stagecut.cli.verify import command as verify_command
from tests import emulated_cuda
from tests.support.commands import command, on_rank
from tests.support.flash import flash_package
from tests.support.language import (
    RELEASED_LOSSES,
    loss_on_all_pairs,
    released_run,
    save_model,
    save_pairs,
)
from tests.support.models import tiny_config

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
LINES = [
    "A stage holds some of the layers.",
    "Each replica reads other rows.",
    "Gradients flow from the last stage.",
    "The optimizer updates its own shard.",
]


@pytest.fixture
def verify(gpus, monkeypatch):
    def on_the_pool(*job, device, timeout):
        assert device == "cuda"
        return gpus.run(*job, timeout=timeout)

    monkeypatch.setattr(verify_command, "run_on_ranks", on_the_pool)
    return lambda model, flags: command("verify", model, "--device", "cuda", *shlex.split(flags))


def train_on_rank(cache, argv):
    return on_rank(cache, ["train", *argv, "--log-every", 1])


@pytest.fixture
def train(gpus, tmp_path, monkeypatch):
    """Runs the command as under torchrun, or with 0 ranks in this process. Returns what it printed."""
    for package in ("datasets", "tensorboard"):
        pytest.importorskip(package, reason=f"`stagecut train` needs {package}")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))

    def run(ranks, model, data, flags):
        argv = [model, "--data", data, "--output", tmp_path / "out", *flags.split()]
        job = tmp_path / "cache", argv
        results = gpus.run(ranks, train_on_rank, *job, timeout=550) if ranks else [train_on_rank(*job)]
        assert not any(status for status, _ in results), results
        return results[0][1]

    return run


def losses(printed, kind="loss"):
    return [float(each) for each in re.findall(rf"\d  {kind} (\S+)", printed)]


@pytest.fixture
def llama(tmp_path):
    """A model's folder, and data for it."""
    folder = save_model(tmp_path / "model", tiny_config("llama", vocab_size=64))
    return folder, save_pairs(tmp_path / "pairs.jsonl")


def test_verify_matches_experts_under_zero_in_bf16_and_fp32(verify, tmp_path):
    tiny_config("mixtral").save_pretrained(tmp_path)
    status, printed = verify(tmp_path, "--stages 2 --experts 2 --zero 3 --steps 2")
    assert status == 0, printed
    assert "bf16, the default on CUDA" in printed
    assert re.search(r"fp32 gradients .* ok.*bf16 gradients .* ok", printed, re.DOTALL)


def test_verify_matches_with_offload(verify, tmp_path):
    tiny_config("llama", num_hidden_layers=2).save_pretrained(tmp_path)
    status, printed = verify(tmp_path, "--stages 1 --offload-activations --offload-optimizer --steps 1")
    assert status == 0, printed
    assert "offloaded activations, offloaded optimizer" in printed


def test_train_gives_the_same_losses_with_offload(train, llama, tmp_path):
    flags = "--replicas 2 --zero 3 --precision fp32 --steps 3 --batch-size 4 --lr 1e-2"
    plain = train(2, *llama, flags)
    shutil.rmtree(tmp_path / "out")
    offloaded = train(2, *llama, f"{flags} --offload-activations --offload-optimizer")
    assert "The optimizer steps on the host" in offloaded
    assert len(losses(plain)) == 3
    assert losses(offloaded) == pytest.approx(losses(plain), abs=2e-4)


def lose_a_hundredth_of_the_gradient_on_gpus(ir):
    def leak(call, x):
        output = call(x)
        return 0.99 * output + 0.01 * output.detach() if x.is_cuda else output

    ir.wrap(ir.find("blocks.1")[0], leak)


def test_verify_finds_a_fault_that_only_gpus_have(verify, tmp_path):
    wrong, file = f"{__name__}:lose_a_hundredth_of_the_gradient_on_gpus", tmp_path / "job.toml"
    file.write_text(f'passes = ["LeafFusion", "BlockGrouping", "{wrong}"]')
    flags = f"--example tests.support.plain:rows --config {shlex.quote(str(file))} --steps 1 --precision fp32"
    status, printed = verify("tests.support.plain:Stack", flags)
    assert status == 1, printed
    assert "10 gradient(s) differ in step 1 in fp32" in printed
    assert "bf16" not in printed


def test_verify_shares_a_gpu_among_its_own_ranks(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    model = ["tests.support.plain:Fp32Loss", "--example", "tests.support.plain:rows"]
    status, printed = command("verify", *model, "--device", "cuda", "--steps", 1)
    assert status == 0, printed
    assert "2 rank(s) share 1 x" in printed


def test_train_defaults_to_bf16_and_resumes_in_fp32_if_asked(train, llama, tmp_path):
    flags = f"--stages 2 --zero 2 --lr 1e-2 --eval-data {llama[1]}"
    printed = train(4, *llama, f"{flags} --steps 3")
    assert "precision: bf16, the default on CUDA" in printed
    load = transformers.AutoModelForCausalLM.from_pretrained
    exact = [loss_on_all_pairs(load(each)).item() for each in (llama[0], tmp_path / "out")]
    assert losses(printed, "eval loss") == pytest.approx(exact, rel=2e-3)
    assert exact[1] < exact[0] - 0.1
    assert {each.dtype for each in load_file(tmp_path / "out/model.safetensors").values()} == {torch.float32}

    printed = train(4, *llama, f"{flags} --steps 4 --precision fp32")
    assert "--precision was bf16 and is now fp32" in printed
    exact = loss_on_all_pairs(load(tmp_path / "out")).item()
    assert losses(printed, "eval loss") == pytest.approx([exact], abs=1e-4)


def test_train_starts_a_rank_on_each_gpu(train, llama, tmp_path, capfd):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    argv = ["train", llama[0], "--data", llama[1], "--output", tmp_path / "out", "--stages", 2, "--steps", 1]
    assert main(list(map(str, argv))) == 0
    printed = capfd.readouterr().out
    assert "precision: bf16, the default on CUDA" in printed
    assert losses(printed) == pytest.approx([math.log(64)], abs=0.1)


def test_a_run_of_format_1_stays_in_fp32(train, tmp_path):
    run = released_run(tmp_path)
    flags = "--stages 2 --in-process --steps 4 --batch-size 4 --lr 1e-2"
    printed = train(0, run["model"], run["data"], flags)
    assert "precision: fp32, as in this run so far" in printed
    assert losses(printed) == pytest.approx(list(RELEASED_LOSSES.values()), abs=1e-4)


def train_with_attention(attention, cache, argv):
    # The emulated device runs no generated kernel, so flex attention runs unfused.
    stance = torch.compiler.set_stance(force_backend="eager" if emulated_cuda.is_active() else None)
    with flash_package(), stance:
        return train_on_rank(cache, [*argv, "--attention", attention])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("packing", [[], ["--pack", "--max-length", 16]], ids=["padded", "packed"])
@pytest.mark.parametrize("attention", ["flash_attention_2", "flex_attention"])
@pytest.mark.usefixtures("train")
def test_train_learns_the_same_with_each_attention(gpus, tmp_path, attention, packing):
    config = tiny_config("llama", vocab_size=64, num_hidden_layers=2, head_dim=16, initializer_range=0.3)
    argv = [save_model(tmp_path / "model", config), "--data", save_pairs(tmp_path / "pairs.jsonl"), *packing]
    argv += shlex.split("--stages 2 --zero 1 --steps 3 --batch-size 4 --microbatches 4 --lr 1e-2")
    seen = []
    for each in ("sdpa", attention):
        job = each, tmp_path / "cache", [*argv, "--output", tmp_path / each]
        status, printed = gpus.run(2, train_with_attention, *job, timeout=550)[0]
        assert status == 0, printed
        assert ("Mirrored on the host" in printed) == (each == "flash_attention_2"), printed
        seen.append(losses(printed))
    assert len(seen[0]) == 3
    assert seen[1] == pytest.approx(seen[0], rel=1e-2)


@pytest.mark.download
def test_a_pretrained_model_learns_in_bf16_under_zero_3_with_w_actions(train, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    rows = [torch.tensor([[*tokenizer(line).input_ids, tokenizer.eos_token_id]]) for line in LINES]
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    with torch.no_grad():
        total = sum(model(input_ids=row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    (tmp_path / "lines.txt").write_text("\n".join(LINES))

    # Each step has all four lines.
    flags = "--stages 2 --replicas 2 --zero 3 --schedule zb1p --batch-size 4 --pad-multiple 16 --lr 2e-4"
    printed = train(4, PRETRAINED, tmp_path / "lines.txt", f"{flags} --steps 2 --trace-step 2 --save-every 0")
    print(printed)
    assert "precision: bf16, the default on CUDA" in printed
    first, second = losses(printed)
    assert first == pytest.approx(total / sum(row.numel() - 1 for row in rows), rel=0.02)
    assert second < first - 0.3
    events = json.loads((tmp_path / "out/logs/trace-step-2.json").read_text())["traceEvents"]
    actions = sorted((each["pid"], each["name"]) for each in events if "W" in each["name"])
    assert actions == [(rank, f"{rank // 2}W{microbatch}") for rank in range(4) for microbatch in range(2)]
