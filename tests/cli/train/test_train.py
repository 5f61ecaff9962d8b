import contextlib
import errno
import json
import math
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import peft
import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file, save_file

from stagecut import Pipeline, StagecutError
from stagecut.cli.main import main
from stagecut.cli.train.folder import RunFolder
from stagecut.cli.train.model import load_trainee
from stagecut.cli.train.optimizer import learning_rate
from stagecut.cli.train.progress import Reporter, scalars_of
from stagecut.cli.training import TrainOptions, train
from stagecut.runtime.checkpoint import parts, read_choices
from tests.cli.data.test_tokens import cache  # noqa: F401
from tests.support.language import (
    RELEASED_LOSSES,
    loss_on_all_pairs,
    released_run,
    save_model,
    save_pairs,
)
from tests.support.sockets import counted


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    shared = {"vocab_size": 64, "eos_token_id": 1, "bos_token_id": 1, "pad_token_id": 0}
    gpt2 = {"n_layer": 2, "n_embd": 16, "n_head": 2, "n_positions": 32, **shared}
    t5 = {
        "num_layers": 1,
        "d_model": 16,
        "d_ff": 16,
        "d_kv": 8,
        "num_heads": 2,
        "dropout_rate": 0.0,
        **shared,
    }
    configs = {
        "plain": transformers.GPT2Config(**gpt2, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0),
        "dropout": transformers.GPT2Config(**gpt2),
        "t5": transformers.T5Config(**t5, decoder_start_token_id=0),
    }
    return {name: save_model(root / name, config) for name, config in configs.items()} | {
        "data": save_pairs(root / "pairs.jsonl")
    }


@pytest.fixture
def settings(models, tmp_path):
    def make(model="plain", output="out", **more):
        usual = {"data": models["data"], "steps": 3, "batch_size": 4, "lr": 1e-2}
        return TrainOptions(model=models.get(model, model), output=tmp_path / output, **usual | more)

    return make


def weights(options):
    return load_file(f"{options.output}/model.safetensors")


def assert_identical(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def plain_training(model, rates):
    matrices = [each for each in model.parameters() if each.ndim > 1]
    vectors = [each for each in model.parameters() if each.ndim == 1]
    optimizer = torch.optim.AdamW(
        [{"params": matrices, "weight_decay": 0.5}, {"params": vectors, "weight_decay": 0}]
    )
    losses = []
    for rate in rates:
        loss = loss_on_all_pairs(model)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, loss_on_all_pairs(model).item()


def train_here(options, layout, datasets_cache, signal_at=None):
    """`signal_at` is the rank that gets SIGTERM, and the step during which it does."""
    import datasets

    trained = Reporter.trained

    def signalling(self, record, print_line):
        if (int(os.environ.get("RANK", 0)), record.step + 1) == signal_at:
            os.kill(os.getpid(), signal.SIGTERM)
        trained(self, record, print_line)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", datasets_cache)
        patch.setattr(Reporter, "trained", signalling)
        return train(options, **layout)


@pytest.mark.parametrize(
    ("name", "loader"), [("plain", "AutoModelForCausalLM"), ("t5", "AutoModelForSeq2SeqLM")]
)
def test_matches_a_plain_loop_and_loads_in_transformers(models, settings, capsys, name, loader):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = settings(
        name,
        batch_size=10,
        warmup=1,
        decay="linear",
        weight_decay=0.5,
        eval_data=models["data"],
        in_process=True,
    )
    result = train(options, stages=2, microbatches=2)
    load = getattr(transformers, loader).from_pretrained
    losses, final = plain_training(load(models[name]), [1e-2, 1e-2, 5e-3])
    assert list(result.losses.values()) == pytest.approx(losses, rel=1e-4)
    assert result.eval_losses == pytest.approx({0: losses[0], 3: final}, rel=1e-4)
    assert loss_on_all_pairs(load(options.output)).item() == pytest.approx(final, rel=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(options.output)("ab").input_ids == [3, 4]
    events = EventAccumulator(f"{options.output}/logs").Reload()
    assert [each.value for each in events.Scalars("train/loss")] == pytest.approx(losses, rel=1e-4)
    printed = capsys.readouterr().out
    assert "step 3/3" in printed
    assert re.search(r"gradient norm .* tokens/s", printed)
    assert "\x1b" not in printed


def test_replicas_with_uneven_and_empty_batches_match_one_process(models, settings, ranks, cache):  # noqa: F811
    more = {"steps": None, "batch_size": 3, "eval_data": models["data"]}
    alone = train(settings(output="alone", **more))
    assert alone.steps == 4
    for result in ranks.run(2, train_here, settings(**more), {"replicas": 2, "zero": 3}, cache):
        assert result.losses == pytest.approx(alone.losses, rel=1e-4)
        assert result.eval_losses == pytest.approx(alone.eval_losses, rel=1e-4)


@pytest.mark.parametrize("layout", [{"tensor": 2, "sequence_parallel": True}, {"context": 2, "zero": 3}])
def test_divided_blocks_train_and_export_as_one_process_does(settings, ranks, cache, layout):  # noqa: F811
    alone, divided = settings(output="alone"), settings()
    losses = train(alone).losses
    for result in ranks.run(2, train_here, divided, layout, cache):
        assert result.losses == pytest.approx(losses, rel=1e-4)
    # Adam turns the rounding of a gradient near zero into a part of its step of 1e-2.
    torch.testing.assert_close(weights(divided), weights(alone), rtol=0, atol=1e-3)


def train_and_count(*arguments):
    return counted(lambda _: train_here(*arguments))[1]


def test_a_host_connects_to_its_neighbours_and_not_to_all(settings, ranks, cache):  # noqa: F811
    layout = {"stages": 2, "replicas": 2}
    # To each of two neighbours, one socket for training and one for saves in the background.
    assert ranks.run(4, train_and_count, settings(steps=2, save_every=1), layout, cache) == [2 * 2] * 4


def test_a_signal_to_one_rank_stops_all_and_resumes_to_the_same_weights(settings, ranks, cache):  # noqa: F811
    whole, broken = (settings("dropout", name, steps=4, optimizer="muon") for name in ("whole", "broken"))
    expected = ranks.run(2, train_here, whole, {"stages": 2}, cache)[0]
    stopped = ranks.run(2, train_here, broken, {"stages": 2}, cache, (1, 2))
    assert [(each.step, each.signal) for each in stopped] == [(2, signal.SIGTERM)] * 2
    assert not os.path.exists(f"{broken.output}/model.safetensors")
    resumed = ranks.run(2, train_here, broken, {"stages": 2}, cache)[0]
    assert stopped[0].losses | resumed.losses == expected.losses
    assert_identical(broken, whole)


def test_the_command_starts_ranks_and_saves_on_ctrl_c(models, tmp_path, cache):  # noqa: F811
    arguments = ["train", models["dropout"], "--data", models["data"], "--output", tmp_path, "--pack"]
    command = [sys.executable, "-m", "stagecut.cli", *arguments, "--stages", "2", "--steps", "1000000"]
    environment = os.environ | {"HF_DATASETS_CACHE": str(cache)}
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=environment,
        start_new_session=True,
        # A background job inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert any("gradient norm" in line for line in process.stdout)
            os.killpg(process.pid, signal.SIGINT)
            process.stdout.close()  # Ctrl-C also ends a `tee` that reads the output.
            assert "Finishing this step and saving" in process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode == 128 + signal.SIGINT
    [step] = RunFolder(tmp_path).read().checkpoints
    assert main([*map(str, arguments), "--steps", str(step + 1)]) == 0
    assert RunFolder(tmp_path).read().finished == step + 1


def test_a_run_whose_reader_has_gone_saves_and_stops(settings):
    options, (reader, writer) = settings(), os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert train(options).signal == signal.SIGPIPE
    assert RunFolder(options.output).read().checkpoints == [1]


@pytest.mark.filterwarnings("ignore:.* under another plan")
def test_a_resumed_run_follows_its_plan_file_as_it_is_now(models, settings, tmp_path):
    file = str(tmp_path / "plan.json")
    for steps, cut in enumerate(["transformer.h.0", "transformer.h.1"], 1):
        assert main(["plan", str(models["plain"]), "--cuts", cut, "--json", file]) == 0
        train(settings(steps=steps, in_process=True), plan=file)
        groups = read_choices(RunFolder(tmp_path / "out").checkpoint(steps))["groups"]
        assert next(each["path"] for each in groups if each["piece"]) == cut


def test_a_run_of_format_1_resumes_as_it_began(tmp_path, capsys):
    assert train(TrainOptions(**released_run(tmp_path)), stages=2).losses == pytest.approx(RELEASED_LOSSES)
    printed = capsys.readouterr().out
    assert "placed as in the checkpoint" in printed
    assert "Resuming after step 2.\n" in printed


def test_a_run_keeps_its_precision_until_another_is_asked_for(settings, capsys):
    train(settings(steps=1), precision="bf16")
    train(settings(steps=2))
    assert "precision: bf16, as in this run so far" in capsys.readouterr().out
    train(settings(steps=3), precision="fp32")
    assert "--precision was bf16 and is now fp32" in capsys.readouterr().out


def test_a_traced_step_trains_as_any_other_and_eager_attention_as_sdpa(settings, capsys):
    options = settings(trace_step=2, attention="eager", in_process=True)
    assert load_trainee(options, None).model.config._attn_implementation == "eager"
    expected = train(settings(output="plain")).losses
    assert train(options, stages=2, schedule="gpipe").losses == pytest.approx(expected, rel=1e-4)
    events = json.loads(Path(options.output, "logs", "trace-step-2.json").read_text())["traceEvents"]
    assert {"0F0", "1F1", "1B0", "0B1"} <= {each["name"] for each in events}


def test_lora_folder_loads_in_transformers(models, settings):
    options = settings(lora_rank=2, eval_data=models["data"], in_process=True, gradient_checkpointing=True)
    result = train(options, stages=2)
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert result.eval_losses[0] == pytest.approx(loss_on_all_pairs(load(models["plain"])).item(), rel=1e-4)
    assert result.eval_losses[3] < result.eval_losses[0] - 0.01
    # Older transformers drop the weights of a GPT-2 adapter, even one that peft itself saved.
    is_recent = Version(transformers.__version__) >= Version("5.27")
    for loader in [peft.AutoPeftModelForCausalLM.from_pretrained, *[load] * is_recent]:
        loss = loss_on_all_pairs(loader(options.output)).item()
        assert loss == pytest.approx(result.eval_losses[3], rel=1e-4)


def test_lora_in_bf16_exports_an_fp32_adapter_for_the_unrounded_base(models, settings):
    def assert_exported(options, result):
        adapter = load_file(f"{options.output}/adapter_model.safetensors").values()
        assert all(each.dtype == torch.float32 and (each != each.bfloat16()).any() for each in adapter)
        model = peft.AutoPeftModelForCausalLM.from_pretrained(options.output)
        loss = loss_on_all_pairs(model).item()
        assert loss == pytest.approx(result.eval_losses[result.step], abs=2e-3)
        base = transformers.AutoModelForCausalLM.from_pretrained(models["plain"])
        assert loss < loss_on_all_pairs(base).item() - 0.01
        torch.testing.assert_close(model.unload().state_dict(), base.state_dict(), rtol=0, atol=0)

    # Each resumes from the checkpoint before, whose run held the base in the other dtype.
    for steps, precision in [(3, "bf16"), (5, "fp32"), (7, "bf16")]:
        options = settings(lora_rank=2, eval_data=models["data"], in_process=True, steps=steps)
        assert_exported(options, train(options, stages=2, precision=precision))


def test_bf16_from_scratch_learns_and_exports_fp32(models, settings):
    options = settings(models["plain"] / "config.json", from_scratch=True, steps=8, eval_fraction=0.2)
    result = train(options, precision="bf16")
    assert result.eval_losses[0] == pytest.approx(math.log(64), abs=0.2)
    assert result.eval_losses[8] < result.eval_losses[0] - 0.2
    assert {each.dtype for each in weights(options).values()} == {torch.float32}


def test_a_non_finite_loss_stops_every_rank(models, settings, tmp_path, ranks, cache):  # noqa: F811
    folder = save_model(tmp_path / "model", transformers.AutoConfig.from_pretrained(models["plain"]))
    tensors = load_file(folder / "model.safetensors")
    tensors["transformer.ln_f.bias"][0] = math.nan
    save_file(tensors, folder / "model.safetensors")
    options = settings(folder, save_every=1)
    messages = ranks.run(2, refusal_here, options, {"stages": 2}, cache)
    assert all("The loss is nan at step 1" in message for message in messages)
    assert not os.path.exists(f"{options.output}/checkpoints")


def refusal_here(*arguments):
    with pytest.raises(StagecutError) as caught:
        train_here(*arguments)
    return str(caught.value)


def test_a_non_finite_gradient_reaches_no_checkpoint(settings, monkeypatch):
    whole, broken = (settings("dropout", name, steps=4, save_every=1) for name in ("whole", "broken"))
    train(whole)
    assert sorted(os.listdir(f"{whole.output}/checkpoints")) == ["step-3", "step-4"]
    train_step, calls = Pipeline.train_step, []

    def overflowing(pipe, batch):
        calls.append(train_step(pipe, batch))
        if len(calls) == 3:
            next(pipe.parameters()).grad[0] = math.inf
        return calls[-1]

    monkeypatch.setattr(Pipeline, "train_step", overflowing)
    with pytest.raises(StagecutError, match=r"gradient norm is inf at step 3.*from step 2"):
        train(broken)
    assert list(train(broken).losses) == [3, 4]
    assert_identical(broken, whole)


def test_a_run_trains_while_it_saves_and_lists_only_whole_checkpoints(settings, monkeypatch):
    options, trained, write_file = settings(steps=4, save_every=2), Reporter.trained, parts.write_file
    third_step, listed = threading.Event(), []

    def noting(self, record, print_line):
        trained(self, record, print_line)
        if record.step == 3:
            listed.append(RunFolder(options.output).read().checkpoints)
            third_step.set()

    def late_and_then_full(contents, data, rank):
        assert third_step.wait(60)
        if data.parent.name == "step-4":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_file(contents, data, rank)

    monkeypatch.setattr(Reporter, "trained", noting)
    monkeypatch.setattr(parts, "write_file", late_and_then_full)
    with pytest.raises(StagecutError, match=r"step-4 failed.*No space left"):
        train(options)
    assert [*listed, RunFolder(options.output).read().checkpoints] == [[], [2]]


def test_an_output_folder_belongs_to_one_run(models, settings, tmp_path):
    with pytest.raises(StagecutError, match=r"holds \d+ item"):
        train(settings(output=models["plain"]))
    train(settings(steps=2))
    before = weights(settings())
    (tmp_path / "other.txt").write_text("other data\n")
    for change, message in [
        ({"seed": 1}, "another run: --seed was 0 and is now 1"),
        ({"data": tmp_path / "other.txt"}, "another run: the checksum"),
        ({"lr": 0.5}, "finished run: --lr was 0.01"),
        ({"steps": 1}, "finished run: --steps was 2"),
    ]:
        with pytest.raises(StagecutError, match=message):
            train(settings(**{"steps": 2} | change))
    with RunFolder(tmp_path / "out").locked(), pytest.raises(StagecutError, match="Another job"):
        train(settings(steps=3))
    assert train(settings(steps=2)).losses == {}
    torch.testing.assert_close(weights(settings()), before, rtol=0, atol=0)
    assert list(train(settings(steps=3)).losses) == [3]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lr nan", "--lr nan is out of range"),
        ("--steps 0", "at least 1"),
        ("--batch-size 9999999", "at most 1048576"),
        ("--steps 2 --epochs 1", "exclude each other"),
        ("--lora-alpha 4", "Add --lora-rank"),
        ("--lora-rank 2 --lora-targets q_proj", "matches no module. The model has: wte"),
        ("--eval-every 2", "nothing to evaluate"),
        ("--eval-split test", "is a file"),
        ("--encoding nonsense", "unknown"),
        ("--max-length 33", "over the model's 32 positions"),
        ("--microbatches 8 --replicas 2", "Use at least 16"),
        ("--warmup 9", "longer than the run's 2 steps"),
        ("--trace-step 3", "past the run's 2 steps"),
        ("--attention flex_attention", "trains only on CUDA"),
        ("--revision main", "is for a model on the hub"),
        ("--text-column body", "line 1: the columns are 'prompt', 'completion'"),
    ],
)
def test_refusals_leave_no_folder(models, tmp_path, capsys, flags, message):
    arguments = ["train", models["plain"], "--data", models["data"], "--output", tmp_path / "out"]
    assert main([*map(str, arguments), *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_models_that_cannot_be_trained_are_refused(models, settings, tmp_path):
    transformers.BertConfig(architectures=["BertForMaskedLM"]).save_pretrained(tmp_path / "bert")
    transformers.GPT2Config().save_pretrained(tmp_path / "bare")
    for options, message in [
        (settings(tmp_path / "bert"), "is a masked model"),
        (settings(tmp_path / "bare"), "--tokenizer"),
        (settings(models["plain"] / "config.json"), "--from-scratch"),
        (settings("t5", pack=True), "--pack is for causal models"),
    ]:
        with pytest.raises(StagecutError, match=message):
            train(options)


def test_rates(settings):
    def rates(decay):
        return [learning_rate(settings(lr=1, warmup=2, decay=decay), step, 5) for step in range(1, 6)]

    assert rates("cosine") == pytest.approx([0.5, 1, 1, 0.75, 0.25])
    assert rates("linear") == pytest.approx([0.5, 1, 1, 2 / 3, 1 / 3])
    assert rates("constant") == [0.5, 1, 1, 1, 1]


@pytest.mark.parametrize("model", ["dropout", "t5"])
def test_samples_are_the_tuned_models_and_change_no_step(settings, capsys, model):
    sampling = {"sample_prompts": ["ab is "], "sample_tokens": 6, "eval_every": 2}
    plain, sampled = settings(model, "plain"), settings(model, "sampled", **sampling)
    result = train(sampled)
    assert result.losses == train(plain).losses
    assert list(result.samples) == [0, 2, 3]
    kind = transformers.AutoModelForSeq2SeqLM if model == "t5" else transformers.AutoModelForCausalLM
    tokenizer = transformers.AutoTokenizer.from_pretrained(sampled.output)
    prompt = torch.tensor([tokenizer("ab is ").input_ids])
    tokens = kind.from_pretrained(sampled.output).generate(prompt, max_new_tokens=6)[0]
    expected = tokenizer.decode(tokens if model == "t5" else tokens[6:], skip_special_tokens=True)
    assert result.samples[3] == {"ab is ": expected}
    assert f"step 3/3  sample  'ab is ' -> {expected!r}" in capsys.readouterr().out
    with pytest.raises(StagecutError, match="--sample-prompts has one of 0 tokens"):
        train(settings(model, "empty", sample_prompts=[""]))


def test_a_load_is_logged_as_its_largest_count_over_the_mean():
    metrics = {"load": torch.tensor([6, 1, 1, 0]), "balance_loss": torch.tensor(0.5)}
    assert scalars_of(metrics) == {"load": 3.0, "balance_loss": 0.5}
