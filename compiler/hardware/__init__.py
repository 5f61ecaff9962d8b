"""The devices that costs are estimated for, and the kernels that they choose."""
