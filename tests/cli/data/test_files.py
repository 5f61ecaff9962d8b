import csv
import gzip
import io
import json

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagecut import StagecutError
from stagecut.cli.data.lines import MAX_RECORD_CHARACTERS
from stagecut.cli.data.reading import Reading
from stagecut.cli.data.records import Chat, Pair, Text
from stagecut.cli.data.sources import Source

PAIRS = [Pair("Café, or tea?", 'Say "tea";\nthanks'), Pair("007", "NA")]
ROWS = [{"prompt": each.prompt, "completion": each.completion} for each in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,completion\n"Café, or tea?","Say ""tea"";\nthanks"\n007,NA\n'
SEMICOLONS = 'prompt;completion\nCafé, or tea?;"Say ""tea"";\nthanks"\n007;NA\n'


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")

    def records(name, content, **options):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(Source(str(folder / name), Reading(**options)))

    return records


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends(read, encoding, newline):
    def saved(text):
        return text.replace("\n", newline).encode(encoding)

    assert read("a.csv", saved(CSV)) == read("a.jsonl", saved(JSONL)) == PAIRS
    assert read("a.txt", saved("Café one\n\n  two")) == [Text("Café one"), Text("  two")]
    for line in ("“One” he said", "一 means one", "😀 is a face", "一个很长的句子"):
        assert read("a.txt", saved(f"{line}\n")) == [Text(line)]


SAME = {
    "semicolons.csv": SEMICOLONS,
    "hint.csv": "sep=;\n" + SEMICOLONS,
    "title.csv": "My export,\n\n" + CSV,
    "blank.csv": CSV.replace("007", "\n,\n  \n007") + "\n\n",
    "case.CSV": CSV.replace("prompt,completion", "Prompt , COMPLETION"),
    "joined.csv": CSV.replace("007", "\ufeffprompt,completion\n007"),
    "trailing.csv": CSV.replace("completion", "completion,").replace('thanks"', 'thanks",,'),
    "tabs.tsv": SEMICOLONS.replace(";", "\t").replace("\t\n", ";\n"),
    "packed.csv.gz": gzip.compress(CSV.encode(), mtime=0),
    "blank.jsonl": "\n" + JSONL.replace("\n", "\n \n").replace("prompt", "Prompt"),
    "list.jsonl": json.dumps(ROWS, indent=2),
    "list.json": json.dumps(ROWS),
    "lines.json": JSONL,
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}


@pytest.mark.parametrize("name", SAME)
def test_files_as_people_save_them(read, name):
    assert read(name, SAME[name]) == PAIRS


REFUSED = {
    "windows.csv": (CSV.encode("cp1252"), "line 2: this is not utf-8 text.*--encoding"),
    "commas.csv": (CSV + "a,b,c\n", "line 5: the row has 3 cells, but the header has 2"),
    "short.csv": (CSV + "a\n", "line 5: the row has 1 cell"),
    "quote.csv": (CSV + 'a,"b\nc,d\n', "line 5: a quoted cell does not end"),
    "half.csv": (CSV + "a,\n", "line 5: 'completion' is empty"),
    "kinds.csv": ("prompt,completion,text\na,b,\n,,c\n", "line 3: 'completion' is empty, and .* in 'text'"),
    "names.csv": ("q;a\n1;text\n", "line 1: the columns are 'q', 'a'"),
    "twice.csv": ("text,Text\na,b\n", "line 2: there are two columns named 'text'"),
    "header.csv": ("text\n", "holds no records"),
    "sheet.csv": (b"PK\x03\x04\x14\x00\x06\x00", "line 1: .*Export a spreadsheet as CSV"),
    "packed.csv": (gzip.compress(f"{CSV}{list(range(200))}".encode(), mtime=1), r"line 1: .*name in \.gz"),
    "pointer.txt": ("version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    "even.txt": (" the sta café\n".encode("cp1252"), "line 1: this is not utf-8 text"),
    "unmarked.txt": ("这个很长的句子".encode("utf-16-le"), "line 1: .*--encoding"),
    "cut.jsonl": (JSONL + '{"prompt": "a', r"line 3, column \d+: this is not valid JSON"),
    "cut.json": (json.dumps(ROWS)[:-1], "no closing ]"),
    "missing.jsonl": (JSONL + '{"prompt": "a"}', "line 3: 'completion' is missing"),
    "string.jsonl": (JSONL + '"a"', "line 3: a record is a str"),
    "nested.jsonl": ('{"text": {"a": 1}}', "line 1: 'text' holds a dict"),
    "deep.jsonl": ("[" * 100_000, "line 1"),
    "emoji.jsonl": ('{"text": "\\ud83d"}', "line 1: 'text' has half of a character"),
    "alone.jsonl": ('{"messages": [{"role": "user", "content": "a"}]}', "line 1: the chat has no assistant"),
    "role.jsonl": ('{"chat": [{"role": "asistant", "content": "a"}]}', "message 1: the role 'asistant'"),
    "nul.txt": ("some text\nmore text\0", "line 2: it has a NUL"),
    "cut.txt.gz": (gzip.compress(b"abc" * 99)[:-9], "cannot be read"),
    "bad.parquet": ("text", "cannot be read as Parquet"),
    "sheet.xlsx": ("", "does not tell its format"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_the_file_line_and_cause(read, name):
    content, message = REFUSED[name]
    with pytest.raises(StagecutError, match=f"{name}.*{message}"):
        read(name, content)


def test_record_size_limit(read):
    longest = "a" * MAX_RECORD_CHARACTERS
    assert read("long.csv", f"text\n{longest}\n") == [Text(longest)]
    with pytest.raises(StagecutError, match="line 2: this is over the limit of 16,777,216"):
        read("long.csv", f"text\n{longest}a\n")


CELLS = st.text('ab ,;"\t|\né', min_size=1).filter(str.strip)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_written_table_is_read_back(read, rows, delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("prompt", "completion"), *rows])
    assert read("any.csv", file.getvalue()) == [Pair(*row) for row in rows]


def test_options(read):
    assert read("a.csv", CSV.encode("cp1252"), encoding="cp1252") == PAIRS
    assert read("a.csv", CSV.encode("utf-16"), encoding="cp1252") == PAIRS
    assert read("a.txt", "一二".encode("utf-16-le"), encoding="UTF-16LE") == [Text("一二")]
    assert read("a.csv", "text\none, two; three\n") == [Text("one, two; three")]
    assert read("a.txt", "a\nb\n\n\nc\n", text_unit="paragraph") == [Text("a\nb"), Text("c")]
    assert read("a.txt", "a\n\nc\n", text_unit="file") == [Text("a\n\nc")]
    named = {"prompt_column": ("Task", "input"), "completion_column": "out"}
    assert read("a.csv", "task,input,out\na,b,c\nd,,e\n", **named) == [Pair("a\n\nb", "c"), Pair("d", "e")]


def test_forms_of_a_chat(read):
    question, answer = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
    for row in [
        {"messages": [question, answer]},
        {"messages": json.dumps([question, answer])},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
        {"Messages": [question, {"Role": "Assistant", "content": [{"type": "text", "text": "a"}]}]},
        {"prompt": [question], "completion": [answer]},
    ]:
        assert read("a.jsonl", json.dumps(row)) == [Chat([question, answer], [1])]


def test_parquet_saved_and_hub_data_sets(tmp_path, monkeypatch):
    table = datasets.Dataset.from_list(ROWS)
    table.to_parquet(tmp_path / "a.parquet")
    datasets.DatasetDict(test=table).save_to_disk(tmp_path / "saved")
    hub = {("team/pairs", "small", "test"): table}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset, split: hub[name, subset, split])
    for name in (tmp_path / "a.parquet", tmp_path / "saved", "team/pairs"):
        assert list(Source(str(name), Reading(subset="small", split="test"))) == PAIRS
    for name, message in [
        (tmp_path / "saved", "no split 'train'"),
        (tmp_path, "is a folder"),
        ("data/typo.jsonl", "does not exist"),
        ("team/other", "from the hub failed"),
    ]:
        with pytest.raises(StagecutError, match=message):
            Source(str(name), Reading())
