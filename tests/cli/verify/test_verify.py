import json
import math
import re

import pytest
import torch
import transformers

import stagecut as sc
from stagecut.cli.main import main
from stagecut.cli.verify import command as verify_command
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment
from stagecut.testing import shrink_config
from stagecut.testing.compare import measure
from tests.passes.test_guide import MISTAKES, PAGE, PASSES, SETUP
from tests.support import plain

PLAIN = ["tests.support.plain:Stack", "--example", "tests.support.plain:rows"]


@pytest.fixture
def verify(ranks, monkeypatch, capsys):
    """Runs the command on the ranks that the tests share."""
    monkeypatch.setattr(verify_command, "run_on_ranks", lambda *job, device, **more: ranks.run(*job, **more))

    def run(*argv):
        status = main(["verify", *map(str, argv)])
        printed = capsys.readouterr()
        return status, " ".join((printed.out + printed.err).split())

    return run


def lose_a_hundredth_of_the_gradient(ir):
    """Wrong on purpose, and only backwards: the loss is still right."""

    def leak(call, x):
        output = call(x)
        return 0.99 * output + 0.01 * output.detach()

    ir.wrap(ir.find("blocks.1")[0], leak)


def lose_a_tenth_of_the_gradient_in_bf16(ir):
    def leak(call, x):
        output = call(x)
        return output.detach() + 0.9 * (output - output.detach()) if output.itemsize == 2 else output

    ir.wrap(ir.find("blocks.1")[0], leak)


def fail_on_the_second_rank(output, microbatch):
    if (
        torch.distributed.is_initialized()
        and torch.distributed.get_rank() == 1
        and type(output) is torch.Tensor
    ):
        raise ValueError("no such label")
    return output


class Noisy(plain.Stack):
    def run(self, x):
        return super().run(x + torch.randn_like(x))


class WithoutLoss(plain.Stack):
    def forward(self, x):
        return self.head(self.run(self.embed(x)))


class PartlyFrozen(plain.Stack):
    def __init__(self):
        super().__init__()
        self.blocks[1].requires_grad_(False)


def distance(output, microbatch):
    return (output - microbatch[1]).abs().mean()


def test_a_huge_mixture_of_experts_is_refused_whole_and_matches_shrunk(verify, tmp_path):
    config = transformers.MixtralConfig(
        num_hidden_layers=3200, attention_dropout=0.5, router_jitter_noise=0.1
    )
    config.save_pretrained(tmp_path)
    status, printed = verify(tmp_path, "--shrink", "--experts", 2, "--zero", 3, "--steps", 2)
    assert status == 0, printed
    assert "2 stage(s) x 2 replica(s), expert degree 2" in printed
    assert " MATCH" in printed
    transformers.MixtralConfig(num_hidden_layers=2, vocab_size=2**30).save_pretrained(tmp_path)
    status, printed = verify(tmp_path)
    assert status == 2
    assert "Pass --shrink" in printed


def test_shrinking_keeps_every_kind_of_layer_and_leaves_the_original():
    config = transformers.Gemma3Config()
    before = config.to_dict()
    text = shrink_config(config).text_config
    assert config.to_dict() == before
    assert set(text.layer_types) == {"sliding_attention", "full_attention"}
    assert len(text.layer_types) == text.num_hidden_layers < config.text_config.num_hidden_layers
    assert text.num_key_value_heads < text.num_attention_heads
    assert shrink_config(config, layers=16).text_config.num_hidden_layers == 16
    assert shrink_config(transformers.Qwen3MoeConfig(), expert_degree=16).num_experts == 16


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_loss_of_ones_own(verify, precision):
    loss = ["--loss", f"{__name__}:distance", "--loss-keys", 1]
    status, printed = verify(f"{__name__}:WithoutLoss", *PLAIN[1:], *loss, "--precision", precision)
    assert status == 0, printed


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_pass_that_is_wrong_on_purpose_is_caught(verify, tmp_path, precision):
    wrong = f"{__name__}:lose_a_hundredth_of_the_gradient"
    (tmp_path / "job.toml").write_text(f'passes = ["LeafFusion", "BlockGrouping", "{wrong}"]')
    status, printed = verify(
        *PLAIN, "--config", tmp_path / "job.toml", "--steps", 1, "--precision", precision
    )
    assert status == 1, printed
    table, _, listed = printed.partition("MISMATCH")
    assert " ok gradients 20 " in table.replace("fp32 ", "")
    # The embedding and the first two blocks lie before the leak, and nothing else does.
    assert "10 gradient(s) differ in step 1 in fp32" in listed
    assert "blocks.1.linear.weight" in listed
    assert "blocks.2" not in listed


def test_a_pass_that_is_wrong_only_in_bf16_is_caught(verify, tmp_path):
    wrong = f"{__name__}:lose_a_tenth_of_the_gradient_in_bf16"
    (tmp_path / "job.toml").write_text(f'passes = ["LeafFusion", "BlockGrouping", "{wrong}"]')
    status, printed = verify(*PLAIN, "--config", tmp_path / "job.toml", "--steps", 1, "--precision", "bf16")
    assert status == 1, printed
    assert "10 gradient(s) differ in step 1 in bf16" in printed


def test_the_ranks_of_an_axis_that_a_pass_adds_are_counted(verify, tmp_path, capsys):
    where, config = "tests.support.sharded", tmp_path / "job.toml"
    config.write_text(f'passes = ["LeafFusion", "BlockGrouping", "{where}:divide_heads"]')
    job = [f"{where}:model", "--example", f"{where}:batch", "--config", str(config)]
    status, printed = verify(*job, "--steps", 1)
    assert status == 0, printed
    assert "2 stage(s) x 1 replica(s) x tensor 2" in printed
    assert main(["plan", *job, "--replicas", "3"]) == 0
    assert "12 processes (3 replicas x tensor 2)" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["--tensor 2 --sequence-parallel", "--context 2"])
def test_the_flags_of_the_axes(verify, tmp_path, flags):
    transformers.Qwen3Config().save_pretrained(tmp_path)
    status, printed = verify(tmp_path, "--shrink", "--stages", 1, "--steps", 1, *flags.split())
    assert status == 0, printed
    assert f"1 stage(s) x 1 replica(s) x {flags.split()[0][2:]} 2" in printed


def test_frozen_weights_match_in_bf16_although_they_are_rounded(verify):
    status, printed = verify(f"{__name__}:PartlyFrozen", *PLAIN[1:], "--precision", "bf16", "--steps", 2)
    assert status == 0, printed


class Classifier(plain.Stack):
    def forward(self, x, y):
        chances = self.head(self.run(self.embed(x))).float().sigmoid()
        return torch.nn.functional.binary_cross_entropy(chances, y.sigmoid())


def test_a_loss_in_fp32_on_float_targets_matches_in_bf16(verify):
    status, printed = verify(f"{__name__}:Classifier", *PLAIN[1:], "--precision", "bf16", "--steps", 1)
    assert status == 0, printed


def test_a_checkpoints_placement_is_the_one_checked(verify, tmp_path):
    passes = [LeafFusion(), BlockGrouping(), StageAssignment(cuts=["blocks.1", "blocks.2"])]
    saved = tmp_path / "checkpoints" / "step-1"
    sc.Pipeline(sc.compile(plain.Stack(), passes, example=plain.rows()), microbatches=4).save(saved)
    status, printed = verify(*PLAIN, "--plan", saved, "--steps", 1)
    assert status == 0, printed
    assert "3 stage(s) x 1 replica(s), 4 microbatch(es)" in printed
    assert "placed as in the checkpoint" in printed
    status, printed = verify(*PLAIN, "--plan", saved, "--steps", 1, "--stages", 2)
    assert status == 0, printed
    assert "planned afresh" in printed
    assert verify(*PLAIN, "--plan", tmp_path)[1].endswith(f"such as {saved}.")


def test_a_random_model_is_refused_and_not_blamed_on_the_layout(verify):
    status, printed = verify(f"{__name__}:Noisy", *PLAIN[1:])
    assert status == 2
    assert "for the same inputs" in printed


def test_a_failed_rank_is_reported_without_its_traceback(verify):
    status, printed = verify(*PLAIN, "--loss", f"{__name__}:fail_on_the_second_rank")
    assert status == 2
    assert "no such label" in printed
    assert "Traceback" not in printed


def test_nothing_odd_counts_as_a_match():
    ones, nans = torch.ones(4), torch.full((4,), math.nan)
    for actual, expected in [(None, ones), (ones, None), (nans, ones), (nans, nans), (ones[:1], ones)]:
        assert measure(actual, expected)[1] == math.inf
    assert measure(None, None) == (0, 0)
    assert measure(ones * 1.00009, ones)[1] < 1 < measure(ones * 1.00011, ones)[1]
    rounded = (ones * 1.001).bfloat16()
    assert measure(ones * 1.005, ones, rounded)[1] < 1 < measure(ones * 1.01, ones, rounded)[1]
    assert measure(ones * 1.03, ones, rounded, 0.01)[1] < 1 < measure(ones * 1.04, ones, rounded, 0.01)[1]
    assert measure(ones, ones, nans)[1] == math.inf


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device cuda", "torch sees none"),
        ("--attention flash_attention_2 --precision bf16", "trains only on CUDA"),
        ("--attention eager", "builds its own model"),
        ("--revision main", "is for a model on the hub"),
    ],
)
def test_what_cannot_run_is_refused(verify, flags, message):
    status, printed = verify(*PLAIN, *flags.split())
    assert status == 2
    assert message in printed


@pytest.mark.parametrize(
    ("mistake", "status", "printed"),
    [
        (("", ""), 0, "x tensor 2"),
        (MISTAKES[0][:2], 2, "nothing would sum"),
        (MISTAKES[2][:2], 1, "MISMATCH"),
    ],
    ids=["right", "no all-reduce", "other columns"],
)
def test_the_guides_split_mlps_match_and_mistakes_in_them_do_not(verify, tmp_path, mistake, status, printed):
    exec(SETUP, setup := {"__name__": "guide"})
    config = setup["config"].to_dict() | {"num_hidden_layers": 2, "architectures": ["LlamaForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    name = f"mine_{status}"
    (tmp_path / f"{name}.py").write_text(PASSES[-1].rpartition("print(")[0].replace(*mistake))
    (tmp_path / "job.toml").write_text(re.search(r"`(passes = .*?)`", PAGE)[1].replace("mine", name))
    flags = ["--config", tmp_path / "job.toml", "--stages", 1, "--steps", 1]
    found, text = verify(tmp_path / "config.json", *flags)
    assert (found, printed in text) == (status, True), text
