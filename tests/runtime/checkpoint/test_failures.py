"""Saves that stop partway, and checkpoints that must be refused."""

import contextlib
import functools
import json
import os
import pickle
import resource
import shutil
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import stagecut as sc
from stagecut.runtime.checkpoint import parts
from stagecut.runtime.job.local_ranks import LocalRanks
from stagecut.testing import RankFailure, run_on_ranks
from tests.runtime.checkpoint.test_checkpoint import (
    assert_identical,
    local_state,
    rows,
    small_pipeline,
    train,
)


def trained(seed=0, **options):
    pipe = small_pipeline(seed, **options)
    optimizer = torch.optim.AdamW(pipe.parameters())
    train(pipe, optimizer, rows())
    return pipe, optimizer


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@contextlib.contextmanager
def refused_unchanged(pipe, optimizer, match):
    before = local_state(pipe, optimizer), torch.get_rng_state(), [b.clone() for b in pipe._model.buffers()]
    with pytest.raises(sc.StagecutError, match=match):
        yield
    assert_identical(
        (local_state(pipe, optimizer), torch.get_rng_state(), list(pipe._model.buffers())), before
    )


def save(wait, pipe, *args, **kwargs):
    """In the foreground or on a thread, to its end."""
    future = pipe.save(*args, **kwargs, wait=wait)
    return future if wait else future.result()


both_ways = pytest.mark.parametrize("wait", [True, False], ids=["blocking", "background"])


@both_ways
def test_the_folder_holds_a_whole_checkpoint_at_every_moment_of_a_save(tmp_path, monkeypatch, wait):
    pipe, optimizer = trained()
    folder, states, moments = tmp_path / "run", [local_state(pipe, optimizer)], []
    pipe.save(folder, optimizer, extra=0)
    train(pipe, optimizer, rows(1))
    states.append(local_state(pipe, optimizer))

    def copying_the_folder_first(function):
        def wrapper(*args, **kwargs):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return function(*args, **kwargs)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, copying_the_folder_first(getattr(os, name)))
        save(wait, pipe, folder, optimizer, extra=1)
    found = []
    for moment in moments:
        found.append(pipe.load(moment, optimizer))
        assert_identical(local_state(pipe, optimizer), states[found[-1]])
        pipe.save(moment, optimizer)
        assert len(files_in(moment)) == 3
    assert found == sorted(found)
    assert set(found) == {0, 1}


def die_in_the_second_save(folder):
    pipe, optimizer = trained(zero=3)
    pipe.save(folder, optimizer, extra="first")
    if dist.get_rank() == 1:
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    pipe.save(folder, optimizer, extra="second")


def test_a_killed_rank_leaves_the_previous_checkpoint(tmp_path):
    with pytest.raises(RankFailure, match="died"):
        run_on_ranks(2, die_in_the_second_save, tmp_path)
    assert small_pipeline().load(tmp_path) == "first"


def die_in_a_background_save(folder):
    pipe, optimizer = trained(zero=3)
    pipe.save(folder, optimizer, extra="first")
    if dist.get_rank() == 3:
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    error = pipe.save(folder, optimizer, extra="second", wait=False).exception()
    (folder / f"error-{dist.get_rank()}").write_text(str(error))
    # Nobody leaves, so rank 0, which is not the dead rank's neighbour, has to be told.
    while len(list(folder.glob("error-*"))) < 3:
        time.sleep(0.01)


def test_a_rank_killed_in_a_background_save_fails_it_on_all_others(tmp_path):
    with pytest.raises(RankFailure, match="died"):
        run_on_ranks(4, die_in_a_background_save, tmp_path)
    assert all("A rank died" in (tmp_path / f"error-{rank}").read_text() for rank in range(3))
    assert small_pipeline().load(tmp_path) == "first"


def leave_during_a_save(folder):
    write_file = parts.write_file
    parts.write_file = lambda *args: threading.main_thread().join() or write_file(*args)
    pipe, optimizer = trained(zero=3)
    pipe.save(folder, optimizer, extra="last", wait=False)


def test_a_save_outlasts_its_pipeline_the_process_group_and_the_script(tmp_path):
    with LocalRanks("forkserver") as local:
        local.context.set_forkserver_preload(["stagecut", "torch._dynamo"])
        replies = local.run_once(2, functools.partial(leave_during_a_save, tmp_path), on_gpus=False)
    assert not replies.failures
    assert small_pipeline().load(tmp_path) == "last"


def fail_to_save_on_one_rank(folder, wait):
    pipe, optimizer = trained(zero=3)
    save(wait, pipe, folder, optimizer, extra="first")
    before, limits = files_in(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    # Equal values are stored once, by rank 0. Without one of its own, rank 1 may stay under the limit.
    own = str(dist.get_rank()) * 200
    for full in (0, 1):
        if dist.get_rank() == full:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            with pytest.raises(sc.StagecutError, match=f"On rank {full}: .*File too large.*free space"):
                save(wait, pipe, folder, optimizer, extra=own)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(sc.StagecutError, match="On rank 1: extra is a builtin_function"):
        save(wait, pipe, folder, optimizer, extra=print if dist.get_rank() else None)
    with pytest.raises(sc.StagecutError, match="same folder on every rank"):
        save(wait, pipe, folder / str(dist.get_rank()), optimizer)
    with pytest.raises(sc.StagecutError, match="Only some ranks passed wait=False"):
        pipe.save(folder, optimizer, wait=bool(dist.get_rank()))
    assert files_in(folder) == before
    assert pipe.load(folder, optimizer) == "first"
    assert train(pipe, optimizer, rows()).isfinite()


@both_ways
def test_a_save_that_fails_on_one_rank_raises_on_all_and_training_goes_on(ranks, tmp_path, wait):
    ranks.run(2, fail_to_save_on_one_rank, tmp_path, wait)


def test_a_save_deletes_only_its_own_files(tmp_path):
    pipe = small_pipeline()
    pipe.save(tmp_path / "other")
    (elsewhere,) = (tmp_path / "other").glob("*/")
    pipe.save(tmp_path)
    (old,) = tmp_path.glob("stagecut-*/")
    (tmp_path / elsewhere.name).symlink_to(elsewhere)
    theirs = [tmp_path / "index.json", tmp_path / "rank-0.bin", old / "notes.txt"]
    for path in theirs:
        path.write_text("mine")
    theirs += files_in(tmp_path / "other")
    pipe.save(tmp_path)
    assert all(path.exists() for path in theirs)
    assert files_in(old) == [old / "notes.txt"]


def refuse_each_damage(folder):
    pipe, optimizer = trained(zero=3)
    pipe.save(folder / "good", optimizer)
    train(pipe, optimizer, rows(1))
    pipe.save(folder / "later", optimizer)
    with refused_unchanged(pipe, optimizer, "different checkpoints"):
        pipe.load(folder / ("good", "later")[dist.get_rank()], optimizer)
    paths = files_in(folder / "good")
    assert len(paths) == 4
    for path, content in [(path, path.read_bytes()) for path in paths]:
        flipped = [
            content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]
            for at in (0, len(content) // 2, len(content) - 1)
        ]
        for damaged in [*flipped, content[:-5], content + b"0", None, content]:
            dist.barrier()
            if dist.get_rank() == 0:
                path.unlink() if damaged is None else path.write_bytes(damaged)
            dist.barrier()
            if damaged != content:
                with refused_unchanged(pipe, optimizer, f"Nothing was loaded.*{path.name}"):
                    pipe.load(folder / "good", optimizer)
    pipe.load(folder / "good", optimizer)


def test_damage_to_any_file_is_refused_on_all_ranks_before_anything_changes(ranks, tmp_path):
    ranks.run(2, refuse_each_damage, tmp_path)


def test_another_model_is_refused(tmp_path):
    small_pipeline(width=4).save(tmp_path)
    pipe, optimizer = trained()
    with refused_unchanged(pipe, optimizer, r"another model: .*first.weight .* \(4, 2\) and has \(3, 2\)"):
        pipe.load(tmp_path)


def test_another_optimizer_is_refused(tmp_path):
    pipe = small_pipeline()
    first, *rest = pipe.parameters()
    pipe.save(tmp_path / "bare")
    pipe.save(tmp_path, torch.optim.AdamW([{"params": [first], "lr": 0.5}, {"params": rest}]))
    pipe, optimizer = trained(seed=1)
    with refused_unchanged(pipe, optimizer, "saved without an optimizer"):
        pipe.load(tmp_path / "bare", optimizer)
    for wrong, match in [
        (optimizer, "in one parameter group, but were saved with different options"),
        (torch.optim.SGD(pipe.parameters()), "is AdamW, not SGD"),
        (torch.optim.AdamW(list(pipe.parameters())[1:]), "The saved optimizer has .* the given one does not"),
        (torch.optim.AdamW(rest), "not one of this pipeline's parameters"),
        ([optimizer], "optimizer is a list"),
    ]:
        with refused_unchanged(pipe, optimizer, match):
            pipe.load(tmp_path, wrong)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "stagecut-checkpoint.json").write_text(json.dumps({"version": 3}))
    with pytest.raises(sc.StagecutError, match=r"format version 3.*up to version 2. Upgrade"):
        small_pipeline().load(tmp_path)


def test_loading_unpickles_nothing(tmp_path, monkeypatch):
    pipe, optimizer = trained()
    pipe.save(tmp_path, optimizer, extra={"best": torch.ones(())})
    for module, name in [(pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")]:
        monkeypatch.delattr(module, name)
    assert pipe.load(tmp_path, optimizer) == {"best": 1}
