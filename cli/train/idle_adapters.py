"""Names the LoRA adapters that no gradient reaches."""

import re

from stagecut import Pipeline
from stagecut.cli.train.progress import Reporter

_ADAPTER = re.compile(r"(?:base_model\.model\.)?(.*?)\.lora_")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


class IdleAdapters:
    def __init__(self, pipe: Pipeline, reporter: Reporter) -> None:
        self._pipe, self._reporter = pipe, reporter
        #: This rank's adapter weights that have had no gradient so far, each with its layer.
        self._idle = [
            (found[1], parameter)
            for name, parameter in pipe.named_parameters()
            if parameter.requires_grad and (found := _ADAPTER.match(name))
        ]

    def observe(self) -> None:
        """Goes between a step and the clearing of its gradients."""
        self._idle = [(layer, parameter) for layer, parameter in self._idle if parameter.grad is None]

    def report(self, first: int, last: int) -> None:
        """Collective. Those are the steps that were observed."""
        by_rank = self._pipe.gather([layer for layer, _ in self._idle])
        if layers := {layer for of_rank in by_rank for layer in of_rank}:
            kinds = sorted({_NUMBER.sub("*", layer) for layer in layers})
            steps = f"step {first}" if first == last else f"steps {first} to {last}"
            self._reporter.say(
                f"warning: {len(layers)} adapter(s) got no gradient in {steps}: {', '.join(kinds)}. "
                "The model reads such a layer's weight without calling it, or these rows do not use it. "
                "Choose others with --lora-targets."
            )
