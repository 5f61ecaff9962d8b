import pytest
import torch

import stagecut as sc
from stagecut.cli.calibrate import rates
from tests import emulated_cuda
from tests.support.commands import command


def calibrate(path):
    with pytest.MonkeyPatch.context() as patch:
        if emulated_cuda.is_active():
            for name, value in {
                "_SECONDS": 0,
                "_ROUNDS": 1,
                "_LONG_ENOUGH": 0,
                "_LEAST_ELEMENTS": 4096,
            }.items():
                patch.setattr(rates, name, value)
        return command("calibrate", "--output", path)


def test_calibrate_writes_a_cluster(gpus, tmp_path):
    ranks = min(2, torch.cuda.device_count())
    status, printed = gpus.run(ranks, calibrate, tmp_path / "cluster.json")[0]
    assert status == 0, printed
    cluster = sc.Cluster(tmp_path / "cluster.json")
    assert (cluster.device, cluster.world_size) == ("cuda", ranks)
    assert cluster.machine.memory == pytest.approx(torch.cuda.get_device_properties(0).total_memory, rel=0.01)
    assert ("preset's: node_bandwidth" in printed) == (ranks == 1)
    if not emulated_cuda.is_active():
        # A rate above any GPU's would mean that the host did not wait for the device.
        assert 1e12 < cluster.machine.bf16_flops < 1e16
        assert 1e10 < cluster.machine.memory_bandwidth < 3e13
