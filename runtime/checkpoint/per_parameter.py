"""The caller's tensors that are divided as the parameters are, such as a moving average of them."""

from collections.abc import Collection, Iterator, Mapping

import torch

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.checkpoint.parts import Part
from stagecut.runtime.sharding.shard import Shard, local_part

#: By a label of the caller's, and then by the parameter's name.
PerParameter = Mapping[str, Mapping[str, torch.Tensor]]


def per_parameter_to_write(given: PerParameter, shards: Mapping[str, Shard]) -> list[Part]:
    entries = _entries(given, shards)
    return [
        part for label, tensor, shard in entries for part in Part.owned(_key(label, shard), tensor, shard)
    ]


def per_parameter_keys(given: PerParameter, shards: Mapping[str, Shard]) -> list[str]:
    """What the checkpoint must hold for this rank's tensors, whichever ranks write it."""
    return [_key(label, shard) for label, _, shard in _entries(given, shards) if shard.info.numel]


def per_parameter_to_load(
    given: PerParameter, shards: Mapping[str, Shard], stored: Collection[str]
) -> list[Part]:
    parts = []
    for label, tensor, shard in _entries(given, shards):
        if shard.info.numel and _key(label, shard) not in stored:
            raise StagecutError(
                f"per_parameter[{label!r}] has {shard.info.name} and the checkpoint does not. "
                "Pass only what was saved."
            )
        parts += Part.held(_key(label, shard), tensor, shard)
    for label, tensors in given.items():
        for name, shard in shards.items():
            if name not in tensors and _key(label, shard) in stored:
                raise StagecutError(
                    f"The checkpoint has {name} and per_parameter[{label!r}] does not. Add a tensor to fill."
                )
    return parts


def _entries(given: PerParameter, shards: Mapping[str, Shard]) -> Iterator[tuple[str, torch.Tensor, Shard]]:
    if not isinstance(given, Mapping) or not all(isinstance(each, Mapping) for each in given.values()):
        raise StagecutError('per_parameter takes a dict of dicts, as in {"ema": {name: tensor}}.')
    for label, tensors in given.items():
        for name, tensor in tensors.items():
            where, shard = f"per_parameter[{label!r}][{name!r}]", shards.get(name)
            if shard is None:
                raise StagecutError(
                    f"{where} is for no parameter of this rank. Use the names of pipe.named_parameters()."
                )
            is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
            if not is_dense or local_part(tensor).shape != shard.held.sizes:
                raise StagecutError(
                    f"{where} is not a dense tensor that is divided like its parameter, of which this rank "
                    f"holds the shape {shard.held.sizes}. Make it with parameter.detach().clone()."
                )
            yield label, tensor, shard


def _key(label: str, shard: Shard) -> str:
    return f"per_parameter/{label}/{shard.info.name}"
