"""Notices when the user's code changes how the calls after it behave, in a way that no graph can hold."""

from types import FrameType

from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from stagecut.compiler.private.dispatch import TorchDispatchMode
from stagecut.compiler.private.watched import scope_entered
from stagecut.compiler.python_state.authors import Authors

#: What lies between the user's line and the scope. Another library opens one for ends of its own.
_ON_THE_WAY = ("torch._functorch", "torch.autograd", "contextlib", "collections.abc", "unittest.mock")


def scope_of(frame: FrameType, authors: Authors) -> str | None:
    """Why the module in progress must run itself, if the function that is about to run opens a scope."""
    if not (what := scope_entered(frame)):
        return None
    subject = frame.f_locals.get("self")
    has_author = isinstance(subject, TorchFunctionMode | TorchDispatchMode | saved_tensors_hooks)
    subject = getattr(subject, "pack_hook", subject)
    # torch's own modes and hooks, such as those of `checkpoint` and `save_on_cpu`, change no value.
    if has_author and not authors.is_own(getattr(subject, "__module__", "__main__")):
        return None
    caller = frame.f_back
    while caller and not authors.is_own(name := caller.f_globals.get("__name__")):
        if not str(name).startswith(_ON_THE_WAY):
            return None
        caller = caller.f_back
    return f"it {what} ({caller.f_code.co_filename}:{caller.f_lineno})" if caller else None
