"""Fine-tunes distilgpt2 on Python's own reference text, as a pipeline of two processes.

python examples/demo.py [--steps N] [--output FOLDER]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from stagecut import StagecutError
from stagecut.cli.training import TrainOptions, train

PROMPT = "A function definition is"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--output", help="keep the trained model in this folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "python-reference.jsonl")
        # Topics repeat one another's paragraphs, which would put training text into the evaluation.
        paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
        text = "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
        data.write_text(json.dumps({"text": text}))
        options = TrainOptions(
            model="distilbert/distilgpt2",
            data=data,
            output=args.output or Path(scratch, "model"),
            max_length=128,
            pack=True,
            batch_size=4,
            steps=args.steps,
            lr=1e-4,
            eval_fraction=0.02,
            eval_every=8,
            sample_prompts=[PROMPT],
            sample_tokens=32,
            log_every=2,
            save_every=0,
        )
        result = train(options, stages=2, microbatches=4)
    if result.signal:
        return 128 + result.signal
    if losses := list(result.eval_losses.values()):
        print(f"\nThe loss on held-out text went from {losses[0]:.3f} to {losses[-1]:.3f}.")
    if not args.output:
        print("The model was in a temporary folder. Pass --output to keep it.")
    if written := result.samples.get(result.step):
        print(f"\nThe tuned model writes: {PROMPT}{written[PROMPT].rstrip()}")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except StagecutError as error:
        sys.exit(f"error: {error}")
