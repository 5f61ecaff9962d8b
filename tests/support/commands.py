"""Runs the `stagecut` command in this process."""

import contextlib
import io

import pytest

from stagecut.cli.main import main


def command(*argv):
    """The exit status and all that was printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(printed):
        return main(list(map(str, argv))), printed.getvalue()


def on_rank(cache, argv):
    """The same, with a cache of data sets that is the test's own."""
    import datasets

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
        return command(*argv)
