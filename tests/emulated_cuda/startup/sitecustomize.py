"""Python runs this at start-up, once `activate` has put its folder on PYTHONPATH."""

from tests import emulated_cuda

if emulated_cuda.is_active():
    emulated_cuda.load_with_torch()
