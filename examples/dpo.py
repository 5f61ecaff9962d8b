"""Makes a model prefer right sums with TRL's DPOTrainer. It and its reference model have two stages.

torchrun --nproc-per-node 2 examples/dpo.py [--model NAME] [--steps N] [--output FOLDER]
"""

import argparse

import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

import stagecut as sc
from stagecut.passes import BlockGrouping, FuseKernels, LeafFusion, StageAssignment

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="dpo-output")
options = parser.parse_args()
on_gpu = torch.cuda.is_available()

pairs = [
    {"prompt": f"{a} plus {b} is", "chosen": f" {a + b}.", "rejected": " hard to say."}
    for a in range(20)
    for b in range(20)
]

trainer = sc.pipelined(DPOTrainer)(
    options.model,
    args=DPOConfig(
        options.output,
        max_steps=options.steps,
        learning_rate=1e-5,
        pad_to_multiple_of=8,
        bf16=on_gpu,
        use_cpu=not on_gpu,
    ),
    train_dataset=Dataset.from_list(pairs),
    passes=[LeafFusion(), BlockGrouping(), FuseKernels(), StageAssignment(stages=2)],
    microbatches=4,
)
trainer.train()
trainer.save_model()
