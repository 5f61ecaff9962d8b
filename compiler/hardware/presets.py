"""Machines that have a name. docs/search.md gives the source of each figure."""

from stagecut.compiler.hardware.machines import Machine

_GIB = 1 << 30
#: The share of the best product ever measured on a GPU that a training run's products sustain. It is the one
#: constant that is fitted, to the runs of Narayanan et al. (2021): see bench/test_published.py.
SUSTAINED = 0.8

_H100 = Machine(
    name="H100-80GB",
    device="cuda",
    ranks_per_node=8,
    bf16_flops=989e12,
    fp32_flops=67e12,
    tf32_flops=494.5e12,
    fp64_flops=67e12,
    efficiency=0.803 * SUSTAINED,
    attention_efficiency=0.6,
    idle_elements=132 * 128 * 64,
    memory=79.6 * _GIB,
    memory_bandwidth=3.35e12,
    node_bandwidth=450e9,
    node_latency=2e-6,
    network_bandwidth=50e9,
    network_latency=1e-5,
    host_memory=256 * _GIB,
    host_bandwidth=64e9,
    bandwidth_efficiency=0.8,
    operation_seconds=1e-5,
    overhead=1e-4,
)
_A100 = _H100._replace(
    name="A100-80GB",
    bf16_flops=312e12,
    fp32_flops=19.5e12,
    tf32_flops=156e12,
    fp64_flops=19.5e12,
    efficiency=0.869 * SUSTAINED,
    attention_efficiency=0.75,
    idle_elements=108 * 128 * 64,
    memory=80 * _GIB,
    memory_bandwidth=2.039e12,
    node_bandwidth=300e9,
    network_bandwidth=25e9,
    host_bandwidth=32e9,
)
_B200 = _H100._replace(
    name="B200-180GB",
    bf16_flops=2250e12,
    fp32_flops=75e12,
    tf32_flops=1125e12,
    fp64_flops=37e12,
    efficiency=0.776 * SUSTAINED,
    idle_elements=148 * 128 * 64,
    memory=179 * _GIB,
    memory_bandwidth=8e12,
    node_bandwidth=900e9,
)
#: Its ranks talk through the host's memory, and a node has one 10 Gb/s port for eight of them.
_RTX_4090 = _A100._replace(
    name="RTX4090-24GB",
    bf16_flops=165.2e12,
    fp32_flops=82.6e12,
    tf32_flops=82.6e12,
    fp64_flops=1.3e12,
    idle_elements=128 * 128 * 64,
    memory=24 * _GIB,
    memory_bandwidth=1.008e12,
    node_bandwidth=16e9,
    node_latency=1e-5,
    network_bandwidth=1.25e9 / 8,
    network_latency=5e-5,
    host_memory=32 * _GIB,
)
#: A core without 16-bit arithmetic, which converts such operands as it goes.
_CPU = Machine(
    name="CPU",
    device="cpu",
    ranks_per_node=8,
    bf16_flops=4e10,
    fp32_flops=8e10,
    tf32_flops=8e10,
    fp64_flops=4e10,
    efficiency=1.0,
    attention_efficiency=1.0,
    idle_elements=0,
    memory=8 * _GIB,
    memory_bandwidth=1e10,
    node_bandwidth=1.4e9,
    node_latency=0.0,
    network_bandwidth=1.4e9,
    network_latency=0.0,
    host_memory=8 * _GIB,
    host_bandwidth=1e10,
    bandwidth_efficiency=1.0,
    operation_seconds=0.0,
    overhead=3e-4,
)

PRESETS = {
    each.name: each
    for each in (
        _A100._replace(name="A100-40GB", memory=40 * _GIB, memory_bandwidth=1.555e12, host_memory=128 * _GIB),
        _A100,
        _H100,
        _H100._replace(name="H200-141GB", memory=140.4 * _GIB, memory_bandwidth=4.8e12),
        _B200,
        _RTX_4090,
        _CPU,
    )
}
#: What a target without a cluster is priced for, by its device.
MACHINES = {"cpu": _CPU, "cuda": _H100}
