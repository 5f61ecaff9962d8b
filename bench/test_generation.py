"""Generation on two stages, against the plain model on one rank and against `pipe(batch)` for each token."""

import copy

import torch
import torch.distributed as dist
import transformers

import stagecut as sc
from bench.contenders import slowed
from bench.settings import DEVICE, DTYPE, RANKS, SLOWDOWN, sized
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment
from stagecut.testing import Contender, run_in_turns

OURS, PLAIN, UNCACHED = "pipe.generate", "plain generate", "pipe(batch)"
TOY_SIZES = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 64, "bos_token_id": 1, "eos_token_id": 1}
CONFIG = transformers.GPT2Config(**sized(toy=TOY_SIZES, cpu={"n_layer": 6}, gpu={}))
PROMPT, NEW, ROUNDS = sized(toy=(4, 4, 1), cpu=(32, 128, 7), gpu=(32, 128, 10))
#: `pipe(batch)` lowers each new length, so the rows are padded to few, which are lowered beforehand.
MULTIPLE = 8


def uncached(pipe, prompt):
    tokens = torch.nn.functional.pad(prompt, (0, NEW))
    for length in range(PROMPT, PROMPT + NEW):
        logits = pipe({"input_ids": tokens[:, : length + -length % MULTIPLE]}).logits
        tokens[:, length] = logits[:, length - 1].argmax(-1)
    return tokens


def line_up(peer):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=DTYPE).eval()
        prompt = torch.randint(2, CONFIG.vocab_size, (1, PROMPT))
    passes = [LeafFusion(), BlockGrouping(), StageAssignment(stages=min(2, RANKS))]
    pipe = sc.Pipeline(sc.compile(copy.deepcopy(model), passes), device=DEVICE)
    options = {"attention_mask": torch.ones_like(prompt), "eos_token_id": None, "pad_token_id": 0}
    written = {}

    def writing(name, generate):
        def step():
            written[name] = generate()

        # The tokens are compared as gradients would be. In bf16 another kernel may choose others.
        tokens = (lambda: {"tokens": written[name].double()}) if DEVICE == "cpu" else None
        return Contender(step, tokens)

    ours = slowed(writing(OURS, lambda: pipe.generate(prompt, max_new_tokens=NEW, **options)), SLOWDOWN)
    pipe.generate(prompt, max_new_tokens=2, **options)
    if peer == UNCACHED:
        for length in range(MULTIPLE, PROMPT + NEW + 1, MULTIPLE):
            pipe({"input_ids": prompt.new_zeros(1, length)})
        return {OURS: ours, peer: writing(peer, lambda: uncached(pipe, prompt))}
    if dist.get_rank():  # It idles, so that the plain model has the memory's bandwidth to itself.
        return {OURS: ours, peer: writing(peer, lambda: written.get(OURS))}
    return {OURS: ours, peer: writing(peer, lambda: model.generate(prompt, max_new_tokens=NEW, **options))}


def timed(peer, report, **turns):
    timings = run_in_turns(line_up, peer, ranks=min(2, RANKS), device=DEVICE, **turns)
    report(", ".join(f"{name} {timings.median(name) / NEW * 1e3:.1f} ms a token" for name in timings.seconds))
    return timings


def test_generation_against_the_plain_model(benchmark, report, gate):
    timings = timed(PLAIN, report, rounds=ROUNDS)
    timings.record(benchmark, OURS)
    gate({"generation's time over the plain model's": timings.speedup(PLAIN, over=OURS)})


def test_generation_against_a_call_for_each_token(report, gate):
    timings = timed(UNCACHED, report, rounds=1, warmup=0)
    gate({"generation against a call for each token": timings.speedup(OURS, over=UNCACHED)})
