"""Saves that end on a thread. test_failures.py has those that are killed or fill the disk."""

import contextlib
import threading
from concurrent.futures import wait
from unittest import mock

import pytest
import torch

import stagecut as sc
from stagecut.runtime.checkpoint import parts, snapshot
from tests.runtime.checkpoint.test_checkpoint import assert_identical, local_state, rows, train
from tests.runtime.checkpoint.test_failures import trained


@contextlib.contextmanager
def held_writer():
    released, write_file = threading.Event(), parts.write_file
    with mock.patch.object(parts, "write_file", lambda *args: released.wait() and write_file(*args)):
        try:
            yield released
        finally:
            released.set()


def everything(pipe, optimizer):
    buffers = [each.clone() for each in pipe._model.norm.buffers()]
    return local_state(pipe, optimizer), buffers, optimizer.param_groups[0]["lr"], torch.get_rng_state()


def train_past_a_save(folder):
    pipe, optimizer = trained(zero=3)
    # The second save reuses the first one's memory. Blocks this small cut through tensors and elements.
    with mock.patch.object(snapshot, "_BLOCK_BYTES", 101):
        for step in (1, 2):
            first, extra = everything(pipe, optimizer), {"step": step, "best": torch.ones(2)}
            with held_writer() as released:
                future = pipe.save(folder, optimizer, extra, wait=False)
                extra["step"], optimizer.param_groups[0]["lr"] = 9, 0.5 / step
                extra["best"] += 1
                train(pipe, optimizer, rows(step))
                assert not future.done()
                assert not future.cancel()
                threading.Timer(0.05, released.set).start()
                assert_identical(pipe.load(folder, optimizer), {"step": step, "best": torch.ones(2)})
            assert future.result(0) is None
            assert_identical(everything(pipe, optimizer), first)
            train(pipe, optimizer, rows(step))


def test_a_background_save_sees_no_later_step_and_a_load_waits_for_it(ranks, tmp_path):
    ranks.run(2, train_past_a_save, tmp_path)


def test_saves_end_in_their_order_and_where_they_began(tmp_path, monkeypatch):
    pipe, _ = trained()
    monkeypatch.chdir(tmp_path)
    with held_writer() as released:
        first = pipe.save("run", extra=1, wait=False)
        monkeypatch.chdir(tmp_path.parent)
        threading.Timer(0.05, released.set).start()
        second = pipe.save(tmp_path / "run", extra=2, wait=False)
        assert first.result(0) is None
        second.result()
    assert pipe.load(tmp_path / "run") == 2


def overlook_a_failure(folder):
    pipe, _ = trained()
    pipe.save(folder, extra=0)
    for looks in (False, True):
        full = mock.patch.object(parts, "write_file", side_effect=OSError("No space left"))
        with full if pipe.rank else contextlib.nullcontext():
            future = pipe.save(folder, extra=1, wait=False)
            wait([future])
        if not looks:
            with pytest.raises(sc.StagecutError, match=r"An earlier save failed.*On rank 1: No space left"):
                pipe.save(folder, extra=2)
        elif pipe.rank == 0:
            assert "No space left" in str(future.exception())
        assert pipe.load(folder) == 0


def test_a_failure_that_no_rank_looked_at_is_raised_once_by_the_next_call(ranks, tmp_path):
    ranks.run(2, overlook_a_failure, tmp_path)


def test_a_failure_is_printed_at_once(tmp_path, capsys):
    with mock.patch.object(parts, "write_file", side_effect=OSError("No space left")):
        wait([trained()[0].save(tmp_path, wait=False)])
    assert f"Saving to {tmp_path} failed. No space left" in capsys.readouterr().err
