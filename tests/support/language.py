"""Tiny language models and data for the tests of `stagecut train`."""

import json
import shutil
import string
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

PAIRS = [
    {"prompt": "abc"[: 1 + i % 3] + " is ", "completion": "xyzzy"[i % 5 :] * (1 + i // 4)} for i in range(10)
]
#: What stagecut 0.1.0 got when it resumed `run_v1` itself.
RELEASED_LOSSES = {3: 4.026560306549072, 4: 3.9846014976501465}


def save_pairs(file):
    file.write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS))
    return file


def loss_on_all_pairs(model):
    """The mean over every completion token, a record at a time and without padding."""
    tokenizer, total, count = letter_tokenizer(), 0.0, 0
    for pair in PAIRS:
        prompt, answer = (tokenizer(pair[key]).input_ids for key in ("prompt", "completion"))
        ids, labels = prompt, [*answer, 1]
        if not model.config.is_encoder_decoder:
            ids, labels = prompt + labels, [-100] * len(prompt) + labels
        loss = model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss
        total, count = total + loss * (len(answer) + 1), count + len(answer) + 1
    return total / count


def released_run(folder):
    """The arguments that resume a copy of a run of format 1, which was stopped after two of four steps."""
    sizes = {"n_layer": 2, "n_embd": 4, "n_head": 2, "n_positions": 32, "vocab_size": 64}
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(**sizes, **rates, eos_token_id=1, bos_token_id=1, pad_token_id=0)
    model, output = save_model(folder / "model", config), folder / "out"
    file = shutil.copytree(Path(__file__).parents[1] / "cli" / "run_v1", output) / "stagecut-run.json"
    file.write_text(file.read_text().replace('"MODEL"', json.dumps(str(model.resolve()))))
    data = save_pairs(folder / "pairs.jsonl")
    usual = {"steps": 4, "batch_size": 4, "lr": 1e-2, "in_process": True}
    return {"model": model, "data": data, "output": output, **usual}


def save_model(folder, config):
    torch.manual_seed(0)
    kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    getattr(transformers, kind).from_config(config).save_pretrained(folder)
    letter_tokenizer().save_pretrained(folder)
    return folder


def letter_tokenizer(template=None):
    """A token for each letter, and one for "qu". `$` ends a record and `_` pads."""
    vocabulary = {token: index for index, token in enumerate([*"_$?", *string.ascii_lowercase, *" :.", "qu"])}
    backend = Tokenizer(models.BPE(vocabulary, [("q", "u")], unk_token="?"))
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="_", eos_token="$", chat_template=template
    )
