import json
import sys

import pytest

from stagecut.cli.main import main
from stagecut.cli.models import build_model, load_config
from tests.support.models import tiny_config


def refusal(capsys, *argv):
    assert main(list(argv)) == 2
    printed = capsys.readouterr()
    assert not printed.out
    assert printed.err.startswith("error: ")
    assert printed.err.count("\n") == 1
    return printed.err


@pytest.mark.parametrize(("argv", "option"), [([], "verify"), (["plan"], "--html"), (["verify"], "--shrink")])
def test_help(capsys, argv, option):
    with pytest.raises(SystemExit, match="0"):
        main([*argv, "--help"])
    assert option in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        ("plna", "The nearest is plan"),
        ("plan", "required: MODEL"),
        ("plan m:f --stagse 2", "The nearest option is --stages"),
        ("train m --learning_rate 1e-3", "The nearest option is --lr"),
        ("train m --bf16", "The nearest option is --precision"),
        ("plan --json m:f", "Put it before the options"),
        ("plan m:f --stages 0", "at least 1"),
        ("plan m:f --stages 99999999999", "at most 1024"),
        ("plan m:f --microbatches 5000", "at most 4096"),
        ("plan m:f --schedule 1b1f", "'1f1b'"),
        ("plan ./absent/config.json", "does not exist"),
        ("plan absent_module:build", "No module named 'absent_module'"),
        ("plan tests.support.plain:Stak", "The nearest is 'Stack'"),
        ("plan tests.support.plain:rows", "returned a tuple"),
        ("plan tests.support.plain:Stack", "Pass --example"),
        ("plan m:f --example m:g --rows 2", "Drop --rows"),
        ("verify m:f --stages 65", "at most 64"),
        ("verify tests.support.plain:Stack --shrink", "needs a config"),
    ],
)
def test_a_refusal_is_one_paragraph(capsys, argv, said):
    assert said in refusal(capsys, *argv.split())


def no_such_block(ir):
    return ir.find(role="block")[99]


def test_a_fault_in_the_users_code_names_its_line(capsys, tmp_path):
    (tmp_path / "job.toml").write_text(
        f'passes = ["LeafFusion", "BlockGrouping", "{__name__}:no_such_block"]'
    )
    model = ["tests.support.plain:Stack", "--example", "tests.support.plain:rows"]
    said = refusal(capsys, "plan", *model, "--config", str(tmp_path / "job.toml"))
    assert said.endswith(f"(at {__file__}, line {no_such_block.__code__.co_firstlineno + 1})\n")
    assert "(at " not in refusal(capsys, "plan", "absent_module:build")


def test_an_adapters_folder_is_not_taken_for_a_model(capsys, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "Name its base model" in refusal(capsys, "plan", str(tmp_path))


def test_what_the_user_typed_stays_text(capsys):
    assert "[bold]:smile:[/red]\\x1b[2J.json" in refusal(capsys, "plan", "[bold]:smile:[/red]\x1b[2J.json")


def test_a_missing_package_names_its_extra(capsys, monkeypatch, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'stagecut[transformers]'" in refusal(capsys, "plan", str(tmp_path))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("{", "not a valid config"),
        ("[1]", "has no model_type"),
        ('{"model_type": "lama"}', "The nearest is 'llama'"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
    ],
)
def test_a_bad_config(capsys, tmp_path, text, said):
    (tmp_path / "config.json").write_text(text)
    assert said in refusal(capsys, "plan", str(tmp_path))


def test_a_models_own_code_is_not_run_unasked(capsys, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", **code}))
    assert "--trust-remote-code" in refusal(capsys, "plan", str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps(tiny_config("llama").to_dict() | code))
    assert type(build_model(str(tmp_path))).__name__ == "LlamaForCausalLM"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "named", "task", "built"),
    [
        ("t5", None, None, "T5ForConditionalGeneration"),
        ("bert", ["BertModel"], None, "BertForMaskedLM"),
        ("bert", ["BertForTokenClassification"], None, "BertForTokenClassification"),
        ("bart", ["BartForConditionalGeneration"], "causal", "BartForCausalLM"),
    ],
)
def test_the_head_is_the_one_asked_for_or_named(tmp_path, name, named, task, built):
    file = tmp_path / "any-name.json"
    file.write_text(tiny_config(name, architectures=named, dtype="bfloat16").to_json_string(), "utf-16")
    model = build_model(str(file), task=task)
    assert type(model).__name__ == built
    assert {(each.device.type, str(each.dtype)) for each in model.parameters()} == {("meta", "torch.float32")}
    assert load_config(str(file)).name_or_path == str(tmp_path)
