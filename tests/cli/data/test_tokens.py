import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing

from stagecut import StagecutError
from stagecut.cli.data.batches import Collator
from stagecut.cli.data.corpus import load_corpus
from stagecut.cli.data.feeds import Order
from stagecut.cli.data.format_1 import Format1Encoder
from stagecut.cli.data.reading import Reading
from stagecut.cli.data.records import Chat, Pair, Text
from stagecut.cli.data.remarks import Remarks
from stagecut.cli.data.rows import Example
from stagecut.cli.data.sources import open_sources
from stagecut.cli.data.tokens import Encoder
from tests.support.language import letter_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}${% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
TURNS = [("system", "be"), ("user", "hi"), ("assistant", "yo"), ("user", "so"), ("assistant", "ok")]
CHAT = Chat([{"role": role, "content": content} for role, content in TURNS], [2, 4], where="f, line 7")


@pytest.fixture(autouse=True, scope="module")
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
        yield datasets.config.HF_DATASETS_CACHE


def shown(records, length=64, template=None, tokenizer=None, remarks=None, encoder=Encoder, **options):
    """Each row's tokens, and its labels with `_` where there is none."""
    tokenizer = tokenizer or letter_tokenizer(template)
    rows = encoder(tokenizer, length, len(tokenizer), **options).rows(records, remarks or Remarks())
    return [
        (tokenizer.decode(row.input_ids), tokenizer.decode([max(0, i) for i in row.labels])) for row in rows
    ]


def test_only_the_completion_is_learnt():
    assert shown([Pair("ab ", "cd")]) == [("ab cd$", "___cd$")]


def test_a_token_across_the_boundary_is_learnt():
    assert shown([Pair("aq", "uit")]) == [("aquit$", "_quit$")]


def test_only_the_assistants_turns_are_learnt():
    assert shown([CHAT], template=TEMPLATE) == [("s:be$u:hi$a:yo$u:so$a:ok$", "____________yo$_______ok$")]


def test_a_template_that_rewrites_earlier_turns_gives_a_row_for_each_answer():
    template = TEMPLATE.replace(
        "{{ m.content }}", "{{ 'hm.' if loop.last and m.role[0] == 'a' }}{{ m.content }}"
    )
    assert shown([CHAT], template=template) == [
        ("s:be$u:hi$a:hm.yo$", "_" * 12 + "hm.yo$"),
        ("s:be$u:hi$a:yo$u:so$a:hm.ok$", "_" * 22 + "hm.ok$"),
    ]


def test_packing_keeps_a_prompt_with_its_answer():
    pairs = [Pair("a", "b"), Pair("c", "d"), Pair("ee", "f")]
    assert shown(pairs, 8, pack=True) == [("ab$cd$", "_b$_d$"), ("eef$", "__f$")]


def test_a_later_record_fills_an_earlier_row():
    texts = map(Text, ["aaaa", "bbbbb", "c", "dd"])
    assert shown(texts, 8, pack=True) == [("aaaa$dd$", "_aaa$_d$"), ("bbbbb$c$", "_bbbb$_$")]


def test_a_run_of_format_1_packs_records_as_one_text():
    rows = shown([Text("abc"), Text("defg"), Pair("h", "i")], 6, pack=True, encoder=Format1Encoder)
    assert rows == [("abc$de", "abc$de"), ("efg$", "_fg$"), ("hi$", "_i$")]


@pytest.mark.parametrize("frame", ["^ $A", "^ ~ $A", "^ $A #"])
def test_a_text_that_brings_the_start_or_end_token_has_it_once(frame):
    tokenizer = letter_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "^", "eos_token": "#", "extra_special_tokens": ["~"]})
    known = [(each, tokenizer.convert_tokens_to_ids(each)) for each in "^~#"]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(frame, special_tokens=known)
    start = frame.partition("$")[0].replace(" ", "")
    records = [Text("ab"), Text(f"{start}ab#"), Pair("a", "b"), Pair(f"{start}a", "b#")]
    assert [ids for ids, _ in shown(records, tokenizer=tokenizer)] == [f"{start}ab#"] * 4
    assert shown(records[1:2], tokenizer=tokenizer, encoder=Format1Encoder)[0][0].startswith(2 * start)


def test_sequence_to_sequence():
    assert shown([Pair("abcdef.", "x")], 4, seq2seq=True) == [("abc.", "x$")]


@given(
    st.lists(st.text("abc", min_size=1, max_size=20), min_size=1, max_size=6),
    st.integers(2, 9),
    st.booleans(),
)
def test_text_of_any_length_is_learnt_exactly_once(texts, length, pack):
    rows = shown(map(Text, texts), length, pack=pack)
    unmarked = [labels.replace("_", "") if pack else labels[1:] for _, labels in rows]
    assert sorted("".join(unmarked)) == sorted("".join(text[1:] + "$" for text in texts))
    assert all(2 <= len(ids) <= length for ids, _ in rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no chat template"),
        ({"template": "{{ raise_exception('no system role') }}"}, "no system role"),
        ({"seq2seq": True}, "needs a prompt and a completion"),
    ],
)
def test_refusals_name_the_record(options, message):
    with pytest.raises(StagecutError, match=f"f, line 7.*{message}"):
        shown([CHAT], **options)


def test_another_models_tokenizer_is_refused():
    with pytest.raises(StagecutError, match="token 28, but the model has only 20"):
        list(Encoder(letter_tokenizer(), 8, 20).rows([Text("z")], Remarks()))


@pytest.mark.parametrize("pack", [False, True])
def test_what_the_length_limit_costs_is_reported(tmp_path, pack):
    (tmp_path / "a.csv").write_text("prompt,completion\naaaaaaa,b\na,bbbbbbb\na,b\n")
    corpus = load_corpus(
        open_sources([str(tmp_path / "a.csv")], Reading()), Encoder(letter_tokenizer(), 5, 64, pack=pack)
    )
    assert len(corpus) == 2
    assert corpus.notes[2].startswith("1 record(s) lose their end")
    assert corpus.notes[1].startswith("1 record(s) are left out")
    assert corpus.notes[1].endswith("a.csv, line 2)")


def test_the_cache_follows_the_files_content(tmp_path):
    def load(name, text):
        (tmp_path / name).write_text(text)
        return load_corpus(
            open_sources([str(tmp_path / name)], Reading()), Encoder(letter_tokenizer(), 8, 64)
        )

    first, second = load("a.txt", "ab\n"), load("a.txt", "ac\n")
    assert second.take([0]) == [Example([3, 5, 1], [3, 5, 1])]
    assert first.checksum == load("a.csv", "text\nab\n").checksum != second.checksum
    with pytest.raises(StagecutError, match=r"a.jsonl, line 2, column 2"):
        load("a.jsonl", '{"text": "a"}\n{text}\n')


@given(st.integers(1, 30), st.integers(0, 2**32 - 1))
def test_every_epoch_has_every_row_and_any_place_can_be_found_again(rows, seed):
    order = Order(rows, seed)
    run = [order[position] for position in range(2 * rows)]
    assert sorted(run[:rows]) == sorted(run[rows:]) == list(range(rows))
    assert Order(rows, seed)[2 * rows - 1] == run[-1]


def test_a_replica_pads_its_rows_to_a_multiple_and_counts_everyones():
    rows = [Example([3, 4, 1], [-100, -100, 1]), Example([5] * 5, [5] * 5)]
    collator = Collator(Encoder(letter_tokenizer(), 6, 64), 4)
    first = collator.batch(rows, 0, 2)
    assert {key: value.tolist() for key, value in first.inputs.items()} == {
        "input_ids": [[3, 4, 1, 0]],
        "attention_mask": [[1, 1, 1, 0]],
        "labels": [[-100, -100, 1, -100]],
    }
    assert (first.tokens, first.targets) == (8, 5)
    assert collator.batch(rows, 1, 2).inputs["labels"].shape == (1, 6)
