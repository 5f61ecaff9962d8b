"""Decides which plain tensor attributes go to the GPU.

`model.to("cuda")` leaves them on the host, and lowering starts from there. One moves if the model cannot
compute with it where it is, or only ever copies it to the device, which would make the host wait each time.
"""

from collections.abc import Sequence

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from stagecut.compiler.lowering.fake_model import FakeModel
from stagecut.compiler.model.skeleton import Attribute

_UPLOADS = {"to", "cuda", "type_as", "getitem"}


class AttributeUses:
    def __init__(self, fake_model: FakeModel) -> None:
        #: For a tensor on the host, the attributes that it was computed from.
        self._sources = WeakTensorKeyDictionary()
        for name in fake_model.on_host.keys() & fake_model.state.keys():
            self._sources[fake_model.state[name]] = {fake_model.on_host[name]}
        self._failed: set[Attribute] = set()
        self._uploaded: set[Attribute] = set()
        self._used_on_host: set[Attribute] = set()

    def to_move(self) -> set[Attribute]:
        return self._failed | (self._uploaded - self._used_on_host)

    def stands_for(self, tensor: torch.Tensor, original: torch.Tensor) -> None:
        if sources := self._behind([original]):
            self._sources[tensor] = sources

    def note_failure(self, inputs: Sequence[torch.Tensor], error: Exception) -> None:
        if "device" in str(error).lower() and not all(each.is_cpu for each in inputs):
            self._failed |= self._behind(inputs)

    def note_call(
        self, name: str, inputs: Sequence[torch.Tensor], results: Sequence[torch.Tensor], writes: bool
    ) -> None:
        """A call that did more than ask for a shape."""
        if not (sources := self._behind(inputs)):
            return
        made_on_host = [each for each in results if each.is_cpu]
        if name in _UPLOADS and results and not made_on_host:
            self._uploaded |= sources
        elif writes or not made_on_host or not all(each in self._sources for each in inputs):
            self._used_on_host |= sources
        for each in made_on_host:
            self._sources[each] = sources

    def _behind(self, tensors: Sequence[torch.Tensor]) -> set[Attribute]:
        return {source for each in tensors for source in self._sources.get(each, ())}
