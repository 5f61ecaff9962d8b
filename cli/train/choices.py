"""What a command may leave open: the device, the precision and a hub model's commit."""

from datetime import date, timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from stagecut.cli.attention import require_runnable
from stagecut.cli.models import commit_of
from stagecut.cli.options import Layout
from stagecut.cli.train.folder import COMMIT, DATE, FORMAT, MODEL, Run, RunFolder
from stagecut.cli.train.options import TrainOptions
from stagecut.runtime.job.agreement import together
from stagecut.runtime.job.mesh import join_job, new_host_group, pick_device


class Choices(NamedTuple):
    precision: str | None
    #: The branch, tag or commit that was asked for when the run began.
    revision: str | None
    commit: str | None
    #: The run folder's format, and the day on which the run began.
    format: int
    today: date
    #: Lines that tell the user.
    notes: list[str]


def agreed_choices(options: TrainOptions, layout: Layout, folder: RunFolder) -> tuple[torch.device, Choices]:
    """Joins the job if a launcher has set one up. The first rank chooses for all."""
    device, patience = pick_device(), timedelta(seconds=options.timeout)
    join_job(device, patience)
    group = new_host_group(patience)

    def choose() -> tuple[None, Choices | None]:
        is_first = group is None or group.rank() == 0
        return None, _choices(options, layout, device.type, folder.begun()) if is_first else None

    try:
        choices = together(choose, group)[1][0]
    finally:
        if group:
            dist.destroy_process_group(group)
    assert choices is not None
    return device, choices


def _choices(options: TrainOptions, layout: Layout, device: str, earlier: Run | None) -> Choices:
    """A run that has begun goes on as it began, whatever the default or the hub's branch is now."""
    by_default, notes = layout.on(device)
    precision, revision, commit, name = by_default.precision, options.revision, None, str(options.model)
    version, today = FORMAT, date.today()
    if earlier:
        version, today = earlier.version, date.fromisoformat(earlier.fixed.get(DATE, today.isoformat()))
        begun, asked = earlier.adjustable["--precision"], earlier.adjustable.get("--revision")
        if layout.is_precision_open and begun != (precision or "fp32"):
            precision = None if begun == "fp32" else begun
            notes = [f"precision: {begun}, as in this run so far."]
        if earlier.fixed[MODEL] == name and revision in (None, asked):
            revision, commit = asked, earlier.fixed.get(COMMIT)
    require_runnable(options.attention, device, precision)
    commit = commit or commit_of(name, revision)
    if version == 1 and options.pack:
        notes = [*notes, "packing: as this run began, the records of a row attend to earlier ones."]
    return Choices(
        precision,
        revision,
        commit,
        version,
        today,
        notes + [f"model: {name} at commit {commit}"] * bool(commit),
    )
