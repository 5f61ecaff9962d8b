"""Teaches a LoRA adapter sums with TRL's SFTTrainer, on two stages.

torchrun --nproc-per-node 2 examples/sft.py [--model NAME] [--steps N] [--output FOLDER]
"""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import stagecut as sc
from stagecut.passes import BlockGrouping, FuseKernels, LeafFusion, StageAssignment

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="sft-output")
options = parser.parse_args()
on_gpu = torch.cuda.is_available()

sums = [{"prompt": f"{a} plus {b} is", "completion": f" {a + b}."} for a in range(20) for b in range(20)]

trainer = sc.pipelined(SFTTrainer)(
    options.model,
    SFTConfig(
        options.output,
        max_steps=options.steps,
        learning_rate=1e-3,
        pad_to_multiple_of=8,
        bf16=on_gpu,
        use_cpu=not on_gpu,
    ),
    train_dataset=Dataset.from_list(sums),
    peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
    passes=[LeafFusion(), BlockGrouping(), FuseKernels(), StageAssignment(stages=2)],
    microbatches=4,
)
trainer.train()
trainer.save_model()
