"""The model, inputs and loss that `plan` and `verify` work on."""

import argparse
import copy
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from stagecut import StagecutError
from stagecut.cli import models
from stagecut.cli.options import count
from stagecut.compiler.rng import forked_torch_rng
from stagecut.testing import example_batch

_MAX_TOKENS = 2**24


def add_subject_arguments(parser: argparse.ArgumentParser, rows: int, length: str) -> None:
    models.add_model_arguments(parser, "a hub name, folder, config.json or module:factory")
    add = parser.add_argument_group("model and inputs").add_argument
    add(
        "--task",
        choices=models.TASKS,
        metavar="HEAD",
        help=f"{', '.join(models.TASKS)} (default: the one that the config names)",
    )
    add("--rows", type=count, metavar="N", help=f"rows in a microbatch (default: {rows})")
    add("--length", type=count, metavar="N", help=f"tokens in a row (default: {length})")
    add("--example", metavar="MODULE:FUNCTION", help="returns a microbatch, in place of random inputs")
    add("--loss", metavar="MODULE:FUNCTION", help="loss(output, microbatch), in place of the model's own")
    add("--loss-keys", nargs="+", metavar="KEY", help="keys or positions of the microbatch for --loss alone")


@dataclass(frozen=True)
class Subject:
    """Plain data, so that each rank can build the same model and inputs."""

    spec: str
    #: None for a factory.
    config: Any
    task: str | None
    trust_remote_code: bool
    rows: int | None
    length: int | None
    example: str | None
    loss: str | None
    loss_keys: tuple[str | int, ...]
    attention: str | None
    commit: str | None

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> "Subject":
        if args.example and (args.rows or args.length):
            raise StagecutError("--example decides the microbatch's shape. Drop --rows and --length, or it.")
        if (tokens := (args.rows or 1) * (args.length or 1)) > _MAX_TOKENS:
            raise StagecutError(f"--rows x --length is {tokens}, over the limit. Use at most {_MAX_TOKENS}.")
        # Its warnings are about generating text and loading weights. The ranks inherit the setting.
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        is_factory = models.is_factory(args.model)
        commit = models.commit_of(args.model, args.revision)
        config = None if is_factory else models.load_config(args.model, args.trust_remote_code, commit)
        keys = tuple(int(key) if key.removeprefix("-").isdecimal() else key for key in args.loss_keys or ())
        inputs = args.rows, args.length, args.example, args.loss, keys
        return cls(args.model, config, args.task, args.trust_remote_code, *inputs, args.attention, commit)

    def build(self, device: str, dtype: torch.dtype = torch.float32) -> nn.Module:
        return models.build_model(
            self.spec,
            task=self.task,
            trust_remote_code=self.trust_remote_code,
            config=copy.deepcopy(self.config),
            device=device,
            dtype=dtype,
            attention=self.attention,
            commit=self.commit,
        )

    def microbatch(
        self, model: nn.Module, rows: int, length: int, seed: int = 0, padded: bool = False
    ) -> Any:
        """`rows` and `length` apply where the user gave none."""
        if self.example:
            with forked_torch_rng(seed=seed):
                return models.call_imported(self.example)
        try:
            return example_batch(
                model, rows=self.rows or rows, length=self.length or length, seed=seed, padded=padded
            )
        except StagecutError as error:
            raise StagecutError(
                f"The inputs of {type(model).__name__} cannot be guessed. Pass --example module:function, "
                "with a function that returns one microbatch."
            ) from error

    def compile_options(self) -> dict[str, Any]:
        return {"loss": models.import_object(self.loss) if self.loss else None, "loss_keys": self.loss_keys}
