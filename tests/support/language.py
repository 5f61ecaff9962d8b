"""Tiny language models and data for the tests of `stagecut train`."""

import itertools
import json
import shutil
import string
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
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


def byte_tokenizer(template=None):
    """A token for each byte and for each role's name in angle brackets. `$`, token 0, ends a record."""
    letters = ["$", *sorted(set(pre_tokenizers.ByteLevel.alphabet()) - {"$"})]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([f"<{name}>" for name in ("system", "user", "assistant", "tool", "end")])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="$", chat_template=template)


def marked(tokenizer, row):
    """A row's text, with brackets around what is learnt."""
    learnt = [False, *(label != -100 for label in row.labels[1:])]
    runs = itertools.groupby(zip(learnt, row.input_ids, strict=True), key=lambda each: each[0])
    texts = [(is_learnt, tokenizer.decode([token for _, token in run])) for is_learnt, run in runs]
    return "".join(f"[{text}]" if is_learnt else text for is_learnt, text in texts)
