"""What the model writes for the user's prompts, at each evaluation."""

from collections.abc import Iterator

import torch

from stagecut import Pipeline
from stagecut.cli.train.options import TrainOptions
from stagecut.cli.train.work import Work
from stagecut.compiler.rng import forked_torch_rng


def samples(pipe: Pipeline, work: Work, options: TrainOptions) -> Iterator[tuple[str, str]]:
    """Each prompt and its answer. Every evaluation draws the same numbers, and none of the training's."""
    encoder = work.collator.encoder
    for prompt, ids in zip(options.sample_prompts, work.prompts, strict=True):
        tokens, skipped = torch.tensor([ids]), 0 if encoder.seq2seq else len(ids)
        with forked_torch_rng(pipe.device, options.seed):
            written = pipe.generate(
                input_ids=tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=min(options.sample_tokens, encoder.max_length - max(skipped, 1)),
                eos_token_id=list(dict.fromkeys([*encoder.stops, *work.stops])) or None,
                pad_token_id=0,  # One row is never padded, but generate asks.
                use_cache=True,
            )
        yield prompt, encoder.tokenizer.decode(written[0, skipped:], skip_special_tokens=True)
