"""Revisions and failures, against a small hub on a local port."""

import contextlib
import hashlib
import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file

import stagecut as sc
from stagecut.adapter.weights_hub import locate
from stagecut.cli.main import main
from stagecut.cli.train.folder import COMMIT, RunFolder
from stagecut.cli.training import TrainOptions, train
from tests.cli.data.test_tokens import cache  # noqa: F401
from tests.support.language import letter_tokenizer, save_model, save_pairs
from tests.support.layouts import passes_for

NAME = "team/model"
OLD, NEW, SHARDED, PICKLED = ("1" * 40, "2" * 40, "3" * 40, "4" * 40)


def config(layers):
    return transformers.GPT2Config(
        n_layer=layers, n_embd=8, n_head=2, n_positions=32, vocab_size=64, bos_token_id=1, eos_token_id=1
    )


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        hub, (name, _, rest) = self.server, self.path[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        hub.asked.append((revision, file))
        commit = hub.refs.get(revision, revision)
        path, headers, data = hub.root / commit / file, {"X-Repo-Commit": commit}, b""
        if name != NAME:
            headers = {"X-Error-Code": "EntryNotFound" if NAME in self.path else "RepoNotFound"}
        elif not path.parent.is_dir():
            headers = {"X-Error-Code": "RevisionNotFound"}
        elif not path.is_file():
            headers["X-Error-Code"] = "EntryNotFound"
        else:
            data = path.read_bytes()
            headers["ETag"] = hashlib.sha256(data).hexdigest()
        self.send_response(hub.status or (200 if data else 404))
        for key, value in (({} if hub.status else headers) | {"Content-Length": len(data)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        return data

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def client_of(port, folder):
    """Points the hub's client at a local port and an own cache, with no token and no waits between tries."""
    constants, endpoint = huggingface_hub.constants, f"http://127.0.0.1:{port}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        patch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr(constants, "HF_HUB_CACHE", str(folder))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr(huggingface_hub.utils._http, "time", SimpleNamespace(**vars(time) | {"sleep": float}))
        yield


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    save_model(root / OLD, config(2))
    save_model(root / NEW, config(3))
    letter_tokenizer("the new template").save_pretrained(root / NEW)
    transformers.GPT2LMHeadModel(config(2)).save_pretrained(root / SHARDED, max_shard_size="4KB")
    config(2).save_pretrained(root / PICKLED)
    return root


@pytest.fixture
def hub(commits, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.root, server.refs, server.asked, server.status = commits, {"main": NEW, "v1": OLD}, [], None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with client_of(server.server_port, tmp_path / "cache"):
            yield server
        server.shutdown()


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]


def loaded(stages=1, **options):
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(config(2))
    return sc.Pipeline(sc.compile(model, passes_for(stages)), **options).full_state_dict()


def loaded_on_rank(port, folder):
    with client_of(port, folder):
        return loaded(2, weights=NAME, revision="v1")


def test_one_rank_resolves_the_revision_for_all(hub, ranks, tmp_path):
    expected = load_file(hub.root / OLD / "model.safetensors")
    for weights in ranks.run(2, loaded_on_rank, hub.server_port, tmp_path / "cache"):
        assert all(torch.equal(weights[name], value) for name, value in expected.items())
    assert {each for each in hub.asked if each[0] != OLD} == {("v1", "config.json")}
    assert hub.asked.count(("v1", "config.json")) == 2  # One HEAD and one GET.


def test_an_unreachable_hub_is_not_taken_for_a_model_without_weights(hub, closed_port, tmp_path, capsys):
    huggingface_hub.hf_hub_download(NAME, "config.json")
    hub.status = 503
    with pytest.raises(sc.StagecutError, match=r"could not be reached .*503"):
        locate(NAME)
    for folder in ("cache", "empty"):
        with client_of(closed_port, tmp_path / folder):
            with pytest.raises(sc.StagecutError, match=r"could not be reached \(ConnectError"):
                loaded(weights=NAME)
            assert main(["plan", NAME, "--revision", "v1"]) == 2
            assert "the hub could not be reached" in capsys.readouterr().err


@pytest.mark.parametrize("commit", [OLD, SHARDED])
def test_a_cached_model_needs_no_hub(hub, closed_port, tmp_path, commit):
    hub.refs["main"] = commit
    folder = locate(NAME)
    with client_of(closed_port, tmp_path / "cache"):
        assert locate(NAME) == folder
    assert {each.name for each in folder.glob("model*")} == {
        each.name for each in (hub.root / commit).glob("model*")
    }


def test_what_the_hub_answers_is_told_apart(hub):
    for options, message in [
        ({"weights": NAME, "revision": PICKLED}, "No model.safetensors"),
        ({"weights": NAME, "revision": "v9"}, "has no revision 'v9'"),
        ({"weights": NAME, "revision": 1}, "revision 1 is not valid"),
        ({"weights": "team/other"}, "has no such model"),
        ({"weights": hub.root / OLD, "revision": "v1"}, "is for a model on the hub"),
        ({"seed": 0, "revision": "v1"}, "is for a model on the hub"),
    ]:
        with pytest.raises(sc.StagecutError, match=message):
            loaded(**options)


def test_a_toml_file_names_the_revision(hub, tmp_path, capsys):
    (tmp_path / "job.toml").write_text(f'model = "{NAME}"\nrevision = "v1"')
    assert main(["plan", "--config", str(tmp_path / "job.toml"), "--json"]) == 0
    assert sum(".h." in each["path"] for each in json.loads(capsys.readouterr().out)["groups"]) == 2


def test_a_run_keeps_its_commit_when_the_branch_moves(hub, tmp_path):
    output, data = tmp_path / "out", save_pairs(tmp_path / "pairs.jsonl")

    def run(steps, **more):
        return list(train(TrainOptions(model=NAME, data=data, output=output, steps=steps, **more)).losses)

    assert run(1, revision="v1") == [1]
    hub.refs["v1"] = NEW
    assert run(2, revision="v1") + run(3) + run(4, revision=OLD) == [2, 3, 4]
    assert RunFolder(output).read().fixed[COMMIT] == OLD
    assert {revision for revision, file in hub.asked if file and file != "config.json"} == {OLD}
    assert transformers.AutoConfig.from_pretrained(output).n_layer == 2
    assert transformers.AutoTokenizer.from_pretrained(output).chat_template is None
    with pytest.raises(sc.StagecutError, match=f"another run: the model's commit was {OLD} and is now {NEW}"):
        run(5, revision="main")
