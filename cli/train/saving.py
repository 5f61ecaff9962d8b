"""Writes a run's checkpoints while it trains on, and lists each in the run file once it is whole."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from torch.optim import Optimizer

from stagecut import Pipeline, StagecutError
from stagecut.cli.train.folder import Run, RunFolder
from stagecut.cli.train.options import TrainOptions
from stagecut.cli.train.progress import Reporter


class Saver:
    """Its methods are collective. Leaving it waits for the last save, also after an error."""

    def __init__(
        self, options: TrainOptions, pipe: Pipeline, folder: RunFolder, run: Run, reporter: Reporter
    ) -> None:
        self._options, self._pipe = options, pipe
        self._folder, self._run, self._reporter = folder, run, reporter
        # Deleting an old checkpoint can take as long as writing one.
        self._lister = ThreadPoolExecutor(1, thread_name_prefix="stagecut-run-file")
        self._pending: tuple[int, Future[None]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lister.shutdown()

    def start(self, step: int, optimizer: Optimizer, extra: Any) -> None:
        self.finish()
        # A base that was drawn from a seed has no files to come from.
        base = self._options.from_scratch
        saved = self._pipe.save(self._folder.checkpoint(step), optimizer, extra, base=base, wait=False)
        assert saved is not None
        self._pending = step, self._lister.submit(self._list, step, saved)

    def poll(self) -> None:
        """Reports the last save, or raises its failure, if it has ended on every rank."""
        if self._pending and all(self._pipe.gather(self._pending[1].done())):
            self.finish()

    def finish(self) -> None:
        if self._pending is None:
            return
        (step, listed), self._pending = self._pending, None
        failure = None
        try:
            listed.result()
        except OSError as error:
            failure = self._folder.unwritable(error)
        except StagecutError as error:
            failure = str(error)
        if failure := next(filter(None, self._pipe.gather(failure)), None):
            raise StagecutError(failure)
        self._reporter.say(f"Saved {self._folder.checkpoint(step)}")

    def _list(self, step: int, saved: Future[None]) -> None:
        saved.result()
        self._run.checkpoints = [*self._run.checkpoints, step][-self._options.keep_checkpoints :]
        if self._pipe.rank == 0:
            self._folder.write(self._run)
