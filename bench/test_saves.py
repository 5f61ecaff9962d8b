"""How long a save in the background holds training up, beside a blocking save of the same state.

Both write to the temporary folder. Point TMPDIR at the disk that a real run would use.
"""

import torch
import transformers

import stagecut as sc
from bench.settings import DEVICE, RANKS, sized
from bench.workloads import llama
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment
from stagecut.testing import Contender, run_in_turns

WIDTH, BLOCKS = sized(toy=(16, 2), cpu=(768, 8), gpu=(2048, 16))
ROUNDS = sized(toy=1, cpu=5, gpu=3)
BLOCKING, BACKGROUND, FIRST = "blocking", "background", "first in the background"


def line_up(folder):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(llama(WIDTH, 4 * WIDTH, BLOCKS, 1024))
    program = sc.compile(model, [LeafFusion(), BlockGrouping(), StageAssignment(stages=1)])
    pipe = sc.Pipeline(program, microbatches=1, zero=1, seed=0, device=DEVICE)
    optimizer = torch.optim.AdamW(pipe.parameters())
    tokens = torch.zeros(1, 8, dtype=torch.long)
    pipe.train_step({"input_ids": tokens, "labels": tokens})
    optimizer.step()
    pipe.zero_grad()

    def forget_memory():
        pipe._saves.finish()
        pipe._saves._memory._blocks.clear()

    def in_the_background():
        pipe.save(folder, optimizer, wait=False)

    # In a run, a save has ended long before the next one begins.
    return {
        BLOCKING: Contender(lambda: pipe.save(folder, optimizer), prepare=pipe._saves.finish),
        FIRST: Contender(in_the_background, prepare=forget_memory),
        BACKGROUND: Contender(in_the_background, prepare=pipe._saves.finish),
    }


def test_a_background_save(benchmark, report, gate, tmp_path):
    timings = run_in_turns(line_up, tmp_path, ranks=RANKS, rounds=ROUNDS, device=DEVICE)
    timings.record(benchmark, BACKGROUND)
    report(", ".join(f"{name} {timings.median(name) * 1e3:.0f} ms" for name in timings.seconds))
    for file in tmp_path.glob("*/rank-*.bin"):
        file.unlink()
    gate({"a save in the background": timings.speedup(BLOCKING, BACKGROUND)})
