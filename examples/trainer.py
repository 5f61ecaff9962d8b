"""Teaches a model sums with transformers' Trainer, on two stages.

torchrun --nproc-per-node 2 examples/trainer.py [--model NAME] [--steps N] [--output FOLDER]
"""

import argparse

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    TrainingArguments,
)

import stagecut as sc
from stagecut.passes import BlockGrouping, FusedLoss, FuseKernels, LeafFusion, StageAssignment

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="trainer-output")
options = parser.parse_args()
on_gpu = torch.cuda.is_available()

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
rows = [tokenizer(f"{a} plus {b} is {a + b}.") for a in range(20) for b in range(20)]

trainer = sc.Trainer(
    AutoModelForCausalLM.from_pretrained(options.model),
    TrainingArguments(
        options.output, max_steps=options.steps, logging_steps=5, bf16=on_gpu, use_cpu=not on_gpu
    ),
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False, pad_to_multiple_of=8),
    train_dataset=[row for index, row in enumerate(rows) if index % 25],
    eval_dataset=rows[::25],
    passes=[LeafFusion(), BlockGrouping(), FuseKernels(), FusedLoss(), StageAssignment(stages=2)],
    microbatches=4,
)
trainer.train()
trainer.evaluate()
trainer.save_model()
