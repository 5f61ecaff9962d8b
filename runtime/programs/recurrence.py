"""Warns, once, when a job keeps lowering."""

import warnings
from collections import Counter, deque

_WINDOW, _TOO_MANY = 16, 12


class Recurrence:
    def __init__(self) -> None:
        self._causes: deque[str | None] = deque(maxlen=_WINDOW)
        self._has_warned = False

    def note_step(self, cause: str | None) -> None:
        """`cause` says why this step was lowered, if it was."""
        self._causes.append(cause)
        causes = list(filter(None, self._causes))
        if cause and len(causes) >= _TOO_MANY and not self._has_warned:
            self._has_warned = True
            # Values differ from step to step, and the line that they are in does not.
            places = Counter(each.rpartition("(")[2] for each in causes)
            usual = next(each for each in reversed(causes) if each.endswith(places.most_common(1)[0][0]))
            warnings.warn(
                f"stagecut lowered the model again in {len(causes)} of the last {len(self._causes)} steps, "
                f"which is slow: {usual}. Pad to fewer shapes, or keep that value out of the sizes and "
                "branches of the code between blocks.",
                stacklevel=2,
            )
