"""Computes any one tensor of a model from the model's own initialisers, without making the others."""

import math
import random
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import torch

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.rng import forked_rng
from stagecut.runtime.weights.meta_model import MetaModel, TensorSite
from stagecut.runtime.weights.provenance import Lineage, Provenance, seed_generator, stand_in, storage_of
from stagecut.runtime.weights.steps import InitStep, constructor_steps

UNWRITTEN_FIX = (
    "Set each in a `reset_parameters(self)` method of its module, or build that module off the meta device."
)


class Initialiser:
    """A rehearsal on stand-ins finds the steps behind each tensor; `value` runs only those, for real.

    `wanted` gives each tensor's sites, best first: the first that some step writes is used, as a
    model that is initialised and then tied keeps one site's value.
    """

    def __init__(
        self,
        meta_model: MetaModel,
        steps: Iterable[InitStep],
        wanted: Mapping[str, Sequence[TensorSite]],
        seed: int,
    ) -> None:
        self._meta_model, self._steps, self._seed = meta_model, list(steps), seed
        sites = {site.name: site for site in meta_model.sites.values()}
        self._sizes = {name: math.prod(site.shape) for name, site in sites.items()}
        self._metas = {name: stand_in(site.shape, site.dtype) for name, site in sites.items()}
        self._stand_ins = {storage_of(meta): name for name, meta in self._metas.items()}
        for name, site in sites.items():
            site.put(self._metas[name])
        self._derivations: dict[str, tuple[TensorSite, Lineage]] = {}
        #: The wanted tensors that cannot be computed, each with a failed step's error if there was one.
        self.unwritten: dict[str, str] = {}

        self._plan(wanted)
        if self.unwritten:
            self._steps[:0] = constructor_steps(meta_model, [wanted[name][0] for name in self.unwritten])
            self._plan(wanted)

    def value(self, name: str) -> torch.Tensor:
        """The whole tensor, on the CPU. Nothing is kept, so it depends on no earlier call."""
        site, lineage = self._derivations[name]
        real = {each: _unset(self._meta_model.sites[each]) for each in lineage.tensors}
        _, failures = self._run(sorted(lineage.steps), real)
        for index, error in failures.items():
            raise StagecutError(f"{self._steps[index].label} failed while making {name}: {error}")
        value = real[site.name]
        if value.is_floating_point() and value.numel() and value.max().isnan():
            raise StagecutError(f"The model's initialiser leaves part of {name} unset. {UNWRITTEN_FIX}")
        return value

    def _plan(self, wanted: Mapping[str, Sequence[TensorSite]]) -> None:
        scope = {site.name for sites in wanted.values() for site in sites}
        reach = [{site.name for site in self._meta_model.under(step.module)} for step in self._steps]
        while True:
            record, failures = self._run([index for index, names in enumerate(reach) if names & scope], {})
            lineages = {name: record.lineage(self._metas[name]) for name in scope}
            needed = {name for lineage in lineages.values() for name in lineage.tensors}
            if needed <= scope:
                break
            scope |= needed

        self.unwritten = {}
        for name, sites in wanted.items():
            for site in sites:
                # A step that failed may have been about to write anything below it.
                failed = [index for index in failures if site.name in reach[index]]
                inputs = lineages[site.name].tensors
                if not failed and all(record.is_written(self._metas[each]) for each in inputs):
                    self._derivations[name] = site, lineages[site.name]
                    self.unwritten.pop(name, None)
                    break
                errors = (f"{self._steps[index].label} raised {failures[index]}" for index in failed)
                self.unwritten.setdefault(name, next(errors, ""))

    def _run(
        self, steps: Collection[int], real: Mapping[str, torch.Tensor]
    ) -> tuple[Provenance, dict[int, str]]:
        record, failures = Provenance(self._sizes, self._stand_ins, real), {}
        for name, tensor in real.items():
            self._meta_model.sites[name].put(tensor)
        try:
            with forked_rng(), torch.no_grad(), torch.device("cpu"):
                for index in steps:
                    step = self._steps[index]
                    label = f"{self._seed} {step.label}"
                    number = seed_generator(label)
                    random.seed(number)
                    np.random.seed(number)
                    record.begin(index, label)
                    try:
                        with record:
                            step.run()
                            self._undo_assignments(step, real)
                    except Exception as error:
                        failures[index] = f"{type(error).__name__}: {error}"
        finally:
            for name in real:
                self._meta_model.sites[name].put(self._metas[name])
        return record, failures

    def _undo_assignments(self, step: InitStep, real: Mapping[str, torch.Tensor]) -> None:
        """Turns `self.weight = ...` and `self.weight.data = ...` into writes to the tensor that was there."""
        for site in self._meta_model.under(step.module):
            expected, found = real.get(site.name, self._metas[site.name]), site.get()
            if found is None or storage_of(found) != storage_of(expected):
                if found is not None:
                    expected.copy_(found)
                site.put(expected)


def _unset(site: TensorSite) -> torch.Tensor:
    return torch.full(
        site.shape, math.nan if site.dtype.is_floating_point else 0, dtype=site.dtype, device="cpu"
    )
