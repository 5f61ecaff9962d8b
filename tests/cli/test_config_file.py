import argparse
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagecut import StagecutError
from stagecut.cli.config_file import parse_with_config, read_text
from stagecut.cli.main import COMMANDS
from stagecut.cli.options import add_layout_arguments, layout_from
from stagecut.passes import BlockGrouping, ExpertPartition, LeafFusion, StageAssignment

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]
OWN_PASSES = """
import dataclasses, stagecut

@dataclasses.dataclass(frozen=True)
class Place(stagecut.Pass):
    first_block: int = 0
    gives = ("stages",)

    def run(self, ir): ...

def note(ir, text):
    ir.append(text)
"""


@pytest.fixture
def parse(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "passes_beside_the_file.py").write_text(OWN_PASSES)

    def parsed(text, *flags, encoding="utf-8"):
        parser = argparse.ArgumentParser()
        parser.add_argument("model")
        parser.add_argument("--data", required=True, action="append")
        parser.add_argument("--learning-rate", type=float, default=1.0)
        parser.add_argument("--pack", action=argparse.BooleanOptionalAction, default=True)
        parser.add_argument("--resume", action="store_true")
        add_layout_arguments(parser)
        (tmp_path / "job.toml").write_bytes(f'model = "é"\r\ndata = "a"\r\n{text}'.encode(encoding))
        return parse_with_config(parser, ["--config", str(tmp_path / "job.toml"), *flags], "train", COMMANDS)

    return parsed


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_file_gives_any_option_however_it_was_saved(parse, encoding):
    text = "stages = 2\r\nzero = 1\r\n[train]\r\nzero = 3\r\n"
    text += "learning_rate = 3e-4\r\npack = false\r\nresume = true"
    args = parse(f"{text}\r\n[verify]\r\nshrink = true", encoding=encoding)
    assert (args.model, args.data, args.stages, args.zero) == ("é", ["a"], 2, 3)
    assert (args.learning_rate, args.pack, args.resume) == (3e-4, False, True)


@given(
    st.text(st.characters(exclude_categories=["C"], include_characters="\n\t")), st.sampled_from(ENCODINGS)
)
def test_any_text_is_read_back(tmp_path_factory, text, encoding):
    file = tmp_path_factory.getbasetemp() / "any.toml"
    text = f'model = "a model"\ndata = "its data"\n# {text}'
    file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_text(file) == text


@pytest.mark.parametrize(
    "content",
    ["a\r\nb\ré\n".encode("cp1252"), f"{'a' * 4096}\n\u010a\n\ud800\n".encode("utf-16", "surrogatepass")],
    ids=["cp1252", "half a character"],
)
def test_bytes_that_are_not_text_are_named_by_line(tmp_path, content):
    (tmp_path / "job.toml").write_bytes(content)
    with pytest.raises(StagecutError, match=r"job\.toml, line 3, is not UTF-8"):
        read_text(tmp_path / "job.toml")


def test_flags_override_the_file_even_with_their_default(parse):
    flags = ["other", "--data", "b", "--learning-rate", "1", "--zero", "0", "--pack"]
    args = parse("learning-rate = 0.5\nzero = 3\npack = false", *flags)
    assert (args.model, args.data, args.learning_rate, args.zero, args.pack) == ("other", ["b"], 1.0, 0, True)


def test_the_pass_list(parse):
    text = """passes = [
        {name = "LeafFusion", leaves = ["*.mlp"]},
        {name = "passes_beside_the_file:note", text = "seen"},
        "BlockGrouping",
        {name = "StageAssignment", stages = 4, balance = "blocks"},
    ]"""
    assert layout_from(parse(text)).processes == 4
    leaves, note, *rest = layout_from(parse(text, "--stages", "2", "--experts", "2")).passes()
    assert leaves == LeafFusion(["*.mlp"])
    assert rest == [BlockGrouping(), ExpertPartition(2), StageAssignment(2, balance="blocks")]
    note(notes := [])
    assert notes == ["seen"]


def test_a_placement_pass_of_ones_own_replaces_the_built_in_one(parse):
    layout = layout_from(
        parse('stages = 2\n[[passes]]\nname = "passes_beside_the_file:Place"\nfirst-block = 3')
    )
    assert [(type(each).__name__, each.first_block) for each in layout.passes()] == [("Place", 3)]
    assert layout.processes == 2


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("stagse = 2", "nearest is 'stages'"),
        ("Stages = 2", "nearest is 'stages'"),
        ("[trian]\nzero = 1", "nearest is 'train'"),
        ("[train]\nlearning_rat = 1", "nearest is 'learning-rate'"),
        ("loss_keys = 1\nlearning_rate = 1\nlearning-rate = 2", "'learning_rate' twice"),
        ("stages = 2.5", "stages = 2.5, which is not valid"),
        ("stages = true", "stages = True, which is not valid"),
        ("zero = 4", "use one of 0, 1, 2, 3"),
        ("resume = 'yes'", "use true or false"),
        ("stages =", "not valid TOML.*(line 3|end of document)"),
        ("passes = ['LeafFuson']", "nearest is LeafFusion"),
        ("passes = [{name = 'LeafFusion', leafs = []}]", "nearest is 'leaves'"),
        ("passes = [{name = 'passes_beside_the_file:note', txt = 1}]", "nearest is 'text'"),
        ("passes = [{name = 'StageAssignment', stages = 'two'}]", "stages='two' is not valid"),
        ("passes = [{name = 'ExpertPartition', degree = 0}]", "degree=0 is not valid"),
        ("passes = ['ExpertPartition']", "degree"),
        ("passes = [{leaves = []}]", "a pass without a name"),
    ],
)
def test_mistakes_are_named(parse, text, said):
    with pytest.raises(StagecutError, match=said):
        layout_from(parse(text))
