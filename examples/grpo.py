"""Rewards a model's own samples for their vowels with TRL's GRPOTrainer, on two stages.

torchrun --nproc-per-node 2 examples/grpo.py [--model NAME] [--steps N] [--output FOLDER]
"""

import argparse

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import stagecut as sc
from stagecut.passes import BlockGrouping, FuseKernels, LeafFusion, StageAssignment

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="grpo-output")
options = parser.parse_args()
on_gpu = torch.cuda.is_available()


def vowels(completions, **_):
    return [sum(map(text.count, "aeiou")) / max(1, len(text)) for text in completions]


trainer = sc.pipelined(GRPOTrainer)(
    options.model,
    reward_funcs=vowels,
    args=GRPOConfig(
        options.output,
        max_steps=options.steps,
        learning_rate=5e-5,
        max_completion_length=8,
        pad_to_multiple_of=8,
        logging_steps=5,
        bf16=on_gpu,
        use_cpu=not on_gpu,
    ),
    train_dataset=Dataset.from_list([{"prompt": f"Word {index} is"} for index in range(100)]),
    passes=[LeafFusion(), BlockGrouping(), FuseKernels(), StageAssignment(stages=2)],
    microbatches=4,
)
trainer.train()
trainer.save_model()
