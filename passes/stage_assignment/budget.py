"""Reads the size that `memory=` gives."""

import math
import re

from stagecut.compiler import StagecutError

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{ending}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for ending, base in (("b", 1000), ("ib", 1024))
}


def parse_bytes(option: str, value: object) -> int:
    amount = 0.0
    if isinstance(value, int | float) and not isinstance(value, bool):
        amount = value
    elif isinstance(value, str) and (match := re.fullmatch(r"\s*(\d+\.?\d*)\s*([a-z]*)\s*", value.lower())):
        amount = float(match[1]) * _UNITS.get(match[2], 0)
    if not 1 <= amount < math.inf:
        raise StagecutError(
            f"{option}={value!r} is not valid. Give a number of bytes, or a size such as '24GiB', '80GB' "
            "or '512MiB'."
        )
    return int(amount)
