"""Optimizers that see each parameter's whole shape, whatever part of it a rank holds."""

from stagecut.runtime.optim.muon import Muon

__all__ = ["Muon"]
