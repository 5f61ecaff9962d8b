"""Teaches a small GPT-2 one sentence, and lets it write the rest from the first words.

torchrun --nproc-per-node 2 examples/generate.py    (with plain python, one process runs both stages)
"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import stagecut as sc
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment

SENTENCE = b"Each stage keeps its own part of the cache."


def accuracy(output, batch):
    return {"accuracy": (output.logits[:, :-1].argmax(-1) == batch["labels"][:, 1:]).float().mean()}


torch.manual_seed(0)
config = GPT2Config(vocab_size=256, n_layer=2, n_embd=64, n_head=2, bos_token_id=0, eos_token_id=0)
tokens = torch.tensor([[*SENTENCE, config.eos_token_id]] * 2)
batch = {"input_ids": tokens, "labels": tokens}
passes = [LeafFusion(), BlockGrouping(), StageAssignment(stages=2)]
pipe = sc.Pipeline(sc.compile(GPT2LMHeadModel(config), passes, example=batch, metrics=accuracy))
optimizer = torch.optim.AdamW(pipe.parameters(), lr=3e-3)
for _ in range(60):
    pipe.train_step(batch)
    optimizer.step()
    optimizer.zero_grad()

written = pipe.generate(tokens[:1, :10], max_new_tokens=50, pad_token_id=0)
if pipe.rank == 0:
    print(f"accuracy {pipe.metrics['accuracy']:.2f}")
    print(bytes(written[0].tolist()).decode(errors="replace").rstrip("\0"))
