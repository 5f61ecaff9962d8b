"""Tells whether the parties that change one dict keep to entries of their own."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.python_state.contents import as_table
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.names import may_merge_keys, returns_something
from stagecut.runtime.programs.party import Party

#: Any gradient may have the same.
_OF_TENSORS = (torch.Size, torch.dtype, torch.device)


def fills_own_entries(change: Change, writers: Mapping[Party, Reach], readers: set[Party]) -> bool:
    """Whether a dict has only gained entries for sizes or the like, or has an entry for each hook."""
    if not isinstance(change.holder.value, dict) or not isinstance(change.old, list):
        return False
    if not all(reach.only_looks_up(change.names) for reach in writers.values()):
        return False
    old, new = as_table(change.old), as_table(change.new)
    changed = [key for key, each in new.items() if key not in old or old[key] is not each]
    # A size gives no float.
    uncached = [key for key in changed if key in old or isinstance(key, str) or isinstance(new[key], float)]
    if not all(each.is_backward for each in readers):
        return not uncached
    hooks = [writers[each] for each in readers]
    if any(each.has_several_keys(change.names) for each in hooks):
        return False
    at_hand = [each.keys_for(change.names) for each in hooks]
    computing = [
        code for each, keys in zip(hooks, at_hand, strict=True) if not keys for code in each.functions
    ]
    if uncached and any(returns_something(code) and may_merge_keys(code) for code in computing):
        return False
    return not any(isinstance(key, _OF_TENSORS) or _is_shared(key, at_hand) for key in uncached)


def _is_shared(key: Any, at_hand: list[dict[int, Any]]) -> bool:
    """A party that can get at all modules has the others' keys at hand too, which tells nothing."""
    places = [
        {place for place, each in keys.items() if type(each) is type(key) in (str, int) and each == key}
        for keys in at_hand
    ]
    pairs = itertools.combinations(zip(places, at_hand, strict=True), 2)
    return any(
        one and other and (len(one | other) > 1 or len(ours) == len(theirs) == 1)
        for (one, ours), (other, theirs) in pairs
    )
