"""What a record says reaches the tokens, whatever form the record has and the template wants."""

import csv
import json
from datetime import date

import datasets
import pytest

from stagecut import StagecutError
from stagecut.cli.data.columns import find_columns
from stagecut.cli.data.format_1 import Format1Encoder
from stagecut.cli.data.reading import Reading
from stagecut.cli.data.records import Chat, Instruction, Text, to_record
from stagecut.cli.data.remarks import Remarks
from stagecut.cli.data.sources import Source
from stagecut.cli.data.tokens import Encoder
from tests.support.language import byte_tokenizer, marked


def template(body="{{ m.content }}", end="$", start=""):
    turn = "<{{ m.role }}>" + body + end
    return (
        start + "{% for m in messages %}" + turn + "{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )


def calls(arguments="c.function.arguments | tojson", name="c.function.name", condition="m.tool_calls"):
    loop = "{% for c in m.tool_calls %}{{ " + name + " }}({{ " + arguments + " }}){% endfor %}"
    return "{% if " + condition + " %}" + loop + "{% else %}{{ m.content }}{% endif %}"


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments, name="f"):
    return turn(
        "assistant",
        None,
        tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}],
    )


Q, A = turn("user", "q"), turn("assistant", "a")
TOOLS = "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"


def read(row, text, reading=None, encoder=Encoder, **options):
    """The rows with what is learnt in brackets, and what the run would say."""
    row = row if isinstance(row, dict) else {"messages": row}
    record = to_record(row.items(), find_columns(row, reading or Reading()), "f, line 7")
    tokenizer, remarks = byte_tokenizer(text), Remarks()
    rows = encoder(tokenizer, 999, len(tokenizer), **options).rows([record], remarks)
    return [marked(tokenizer, each) for each in rows] + remarks.lines()


ENDINGS = {
    "the next role's token": (
        template(end=""),
        {},
        "<user>q<assistant>[a<user>]q<assistant>[a<user>]",
        "<user>",
    ),
    "a token of the template's": (template(end="<end>"), {}, "<user>q<end><assistant>[a<end>]", "<end>"),
    "an adapter gets the base's end token": (
        template(end="<end>"),
        {"may_add_stops": False, "stops": (0,)},
        "<user>q<end><assistant>[a<end>$]",
        "$",
    ),
    "no token at all": (template(end=";").replace("<", "("), {}, "(user>q;(assistant>[a;$]", "$"),
    "an answer is always opened": (
        template(end="<end>").replace(" if add_generation_prompt", ""),
        {},
        "<user>q<end><assistant>[a<end>]<user>q<end><assistant>[a<end>]",
        "<end>",
    ),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_an_answer_ends_with_a_token_that_stops_generation(name):
    text, options, start, stop = ENDINGS[name]
    rows = read([Q, A, Q, A], text, **options)
    assert rows[0].startswith(start)
    assert rows[-1].endswith(f"{stop}]")
    tokenizer = byte_tokenizer(text)
    assert tokenizer.decode(Encoder(tokenizer, 9, 999, **options).end_tokens(True)[0]) == stop


def test_a_call_ends_with_the_token_that_opens_its_result():
    rows = read([Q, call({}), turn("tool", "r"), A], template(calls(), end=""))
    assert rows == ["<user>q<assistant>[f({})<tool>]r<assistant>[a<user>]"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{% for part in m.content %}{{ part.text }};{% endfor %}", "<user>x;y;$<assistant>[a;$]"),
        ("{{ m.content }}", "<user>xy$<assistant>[a$]"),
        ("{{ m.content + '' }}", "<user>xy$<assistant>[a$]"),
        ("{{ m.content if m.content is string }}", "<user>xy$<assistant>[a$]"),
        ("{{ m.content[0].text }}", "<user>xy$<assistant>[a$]"),
    ],
)
def test_content_is_text_or_parts_as_the_template_wants(body, expected):
    parts = [{"type": "text", "text": each} for each in "xy"]
    assert read([turn("user", parts), A], template(body)) == [expected]


@pytest.mark.parametrize("arguments", [{"k": "é"}, '{"k":"\\u00e9"}'])
@pytest.mark.parametrize(
    "body",
    [
        calls(),
        calls("c.function.arguments"),
        calls("'' + c.function.arguments"),
        calls("dict(c.function.arguments.items()) | tojson"),
        calls("c.arguments | tojson", "c.name"),
        calls(condition="m.content is not string"),
        calls(name="c.function.name if c.id | length == 9 else raise_exception('id')"),
    ],
)
def test_arguments_are_encoded_once(body, arguments):
    assert read([Q, call(arguments)], template(body)) == ['<user>q$<assistant>[f({"k": "é"})$]']


@pytest.mark.parametrize("key", ["reasoning_content", "thinking"])
def test_reasoning_goes_where_the_template_looks(key):
    text = template("{{ m.thought }}{{ m.content }}")
    assert read([Q, A | {key: "hm "}], text) == ["<user>q$<assistant>[hm a$]"]


def test_reasoning_that_only_the_last_turn_keeps_is_learnt_for_every_turn():
    text = template("{{ m.thinking if loop.last }}{{ m.content }}")
    assert read([Q, A | {"thinking": "x "}, Q, A | {"thinking": "y "}], text) == [
        "<user>q$<assistant>[x a$]",
        "<user>q$<assistant>a$<user>q$<assistant>[y a$]",
    ]


def test_an_answer_follows_the_context_that_generation_will_see():
    body = "{{ messages[0].content + ':' if loop.last and m.role == 'user' }}{{ m.content }}"
    text = template(body).replace("in messages", "in messages[1:]")
    assert read([turn("system", "s"), Q, A], text) == ["<user>s:q$<assistant>[a$]"]


def test_a_turn_of_weight_0_is_context():
    messages = [Q, A | {"weight": 0}, Q, A | {"weight": float("nan")}, Q, A | {"train": False}]
    assert read(messages, template()) == ["<user>q$<assistant>a$<user>q$<assistant>[a$]"]
    assert "are left out, since every answer has weight 0" in read(messages[:2], template())[0]
    assert read(messages[:2], template(), encoder=Format1Encoder) == ["<user>q$<assistant>[a$]"]


def test_sharegpt():
    turns = [("human", "q"), ("function_call", '{"name": "f", "arguments": {"k": 1}}')]
    turns += [("observation", {"r": 2}), ("gpt", "a")]
    row = {
        "conversations": [{"from": a, "value": b} for a, b in turns],
        "system": "s",
        "tools": '[{"name": "f"}]',
    }
    listed = "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
    assert read(row, template(calls(), start=listed)) == [
        'f;<system>s$<user>q$<assistant>[f({"k": 1})$]<tool>{"r": 2}$<assistant>[a$]'
    ]


def test_a_role_gets_the_name_that_the_template_knows():
    text = template(calls()).replace("in messages", "in messages if m.role not in ['tool', 'developer']")
    [row] = read([turn("developer", "s"), Q, call({}), turn("tool", "r"), A], text)
    assert row == "<system>s$<user>q$<assistant>[f({})$]<observation>r$<assistant>[a$]"


def test_alpaca():
    row = {"instruction": "i", "input": "x", "output": "o"}
    assert read(row | {"system": "s", "history": [["q", "a"]]}, template()) == [
        "<system>s$<user>q$<assistant>[a$]<user>i\n\nx$<assistant>[o$]"
    ]
    assert read(row | {"input": ""}, None) == [
        "Below is an instruction that describes a task. Write a response that appropriately completes the "
        "request.\n\n### Instruction:\ni\n\n### Response:\n[o$]"
    ]
    assert read(row, None)[0].endswith("### Instruction:\ni\n\n### Input:\nx\n\n### Response:\n[o$]")
    named = Reading(prompt_column=("instruction", "input"), completion_column="output")
    assert read(row, None, named) == ["i\n\nx\n\n[o$]"]
    assert read(row | {"output": " o"}, None, named) == ["i\n\nx[ o$]"]


def test_a_template_gets_the_records_variables_and_the_runs_date():
    text = template(start="{{ mood }} {{ strftime_now('%d %b %Y') }}")
    row = {"messages": [Q, A], "chat_template_kwargs": {"mood": "calm"}}
    assert read(row, text, today=date(2001, 2, 3))[0].startswith("calm 03 Feb 2001<user>")


DROPPED = {
    "the system prompt": ([turn("system", "q"), Q, A], template("{{ m.content if m.role != 'system' }}")),
    "the reasoning": ([Q, A | {"reasoning": "q"}], template()),
    "a speaker's name": ([Q | {"name": "q"}, A], template()),
    "the list of tools": ({"messages": [Q, call({})], "tools": [{"name": "f"}]}, template(calls())),
    "the text beside a call": ([Q, call({}) | {"content": "q"}], template(calls())),
    "a tool call": ([Q, call({}) | {"weight": 0}, Q, A], template()),
    "a part of the assistant's text": (
        [Q, turn("assistant", "<think>hm</think>a")],
        template("{{ m.content.split('</think>')[-1] }}"),
    ),
}


@pytest.mark.parametrize("what", DROPPED)
def test_the_run_says_what_the_template_drops(what):
    assert read(*DROPPED[what])[1:] == [
        f"1 record(s) lose {what}, which the chat template drops (first: f, line 7)"
    ]


def test_escaping_and_trimming_drop_nothing():
    assert len(read([turn("user", ' say "a"\nor\\b '), A], template("{{ m.content | trim | tojson }}"))) == 1


@pytest.mark.parametrize(
    ("row", "text", "message"),
    [
        ([Q, call({"k": "q"})], template(), "the chat template drops a tool call"),
        ({"messages": [Q, call({})], "tools": [{"name": "f"}]}, template(start=TOOLS), "drops a tool call"),
        ([Q, A], template("{{ m.content if m.role == 'user' }}"), "drops the assistant's text"),
        ([Q, call("{k")], template(calls()), "call to 'f' are not a JSON object"),
        ([Q, turn("function_call", "[1]")], template(calls()), "message 2: a call must be like"),
        ([Q, A | {"thinking": ["hm"]}], template(), "'thinking' holds a list"),
        ([Q, call({"k": "\ud83d"})], template(calls()), "half of a character"),
        ([Q, A | {"weight": 0.5}], template(), "message 2: its weight is 0.5"),
        ({"messages": [turn("system", "s"), Q, A], "system": "t"}, template(), "system message differ"),
        ({"messages": [Q, A], "chat_template_kwargs": {"chat_template": "x"}}, template(), "cannot set"),
        ({"prompt": str([Q]), "completion": str([A])}, template(), "not valid JSON"),
    ],
)
def test_refusals_name_the_record(row, text, message):
    with pytest.raises(StagecutError, match=f"f, line 7.*{message}"):
        read(row, text)


def tool(name, key):
    return {
        "type": "function",
        "function": {"name": name, "parameters": {"properties": {key: {"type": "string"}}}},
    }


RECORDS = {
    "calls": [
        {
            "messages": [Q, call({"city": "x"}), turn("tool", "r"), A],
            "tools": [tool("f", "city")],
            "system": "s",
        },
        {
            "messages": [Q, A | {"weight": 0}, Q, call({"n": 2}, "g")],
            "tools": [tool("g", "n")],
            "system": None,
        },
        {"messages": [Q, A | {"thinking": "hm"}], "tools": None, "system": ""},
    ],
    "prompts": [{"prompt": [Q, A, Q], "completion": [A]}],
    "alpaca": [{"instruction": "i", "input": each, "output": "007", "history": []} for each in ("", "x")],
    "tokens": [{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}],
}


@pytest.mark.parametrize("name", RECORDS)
def test_the_same_records_give_the_same_tokens_in_every_format(tmp_path, name):
    records, tokenizer = RECORDS[name], byte_tokenizer(template("{{ m.thinking }}" + calls(), start=TOOLS))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    with (tmp_path / "a.csv").open("w", newline="") as file:
        cells = [
            [json.dumps(each) if isinstance(each, list) else each for each in row.values()] for row in records
        ]
        csv.writer(file).writerows([records[0], *cells])
    for form, options in {"structs": {}, "json": {"on_mixed_types": "use_json"}}.items():
        table = datasets.Dataset.from_list(records, **options)
        table.to_parquet(tmp_path / f"{form}.parquet")
        table.save_to_disk(tmp_path / form)

    def rows(path):
        return list(Encoder(tokenizer, 999, 999).rows(Source(str(path), Reading()), Remarks()))

    expected = rows(tmp_path / "a.jsonl")
    assert len(expected) == len(records)
    for path in tmp_path.iterdir():
        assert rows(path) == expected, path


A_TO_D = byte_tokenizer()("abcd").input_ids


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, ["a[bcd]"]),
        ({"labels": [-100.0, -100, *A_TO_D[2:]]}, ["ab[cd]"]),
        ({"completion_mask": [0, 1, 0, 1]}, ["a[b]c[d]"]),
        ({"attention_mask": [0, 1, 1, 0], "labels": A_TO_D}, ["b[c]"]),
        ({"position_ids": [0, 1, 0, 1]}, ["a[b]", "c[d]"]),
        ({"attention_mask": [1, 1, 2, 2]}, ["a[b]", "c[d]"]),
        ({"seq_lengths": [2, 2]}, ["a[b]", "c[d]"]),
    ],
)
def test_columns_that_are_already_tokens(more, expected):
    assert read({"input_ids": A_TO_D, **more}, None) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [1, -100]}, "Only a label may be negative"),
        ({"input_ids": [1, 9999]}, "token 9999, but the model has only"),
        ({"input_ids": [1, 2], "labels": [2]}, "2 tokens and 1 labels"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, "1 values for 2 tokens"),
    ],
)
def test_wrong_tokens_are_refused(row, message):
    with pytest.raises(StagecutError, match=f"f, line 7.*{message}"):
        read(row, None)


def test_a_samples_prompt_is_framed_as_the_data_is():
    def prompt(like, chat_template=None):
        encoder = Encoder(byte_tokenizer(chat_template), 256, 300)
        return encoder.tokenizer.decode(encoder.prompt("q", like))

    assert prompt(Chat([Q, A], [1]), template()) == "<user>q$<assistant>"
    assert prompt(Instruction("i", "", "o")).endswith("### Instruction:\nq\n\n### Response:\n")
    assert prompt(Text("t"), template()).strip() == "q"
