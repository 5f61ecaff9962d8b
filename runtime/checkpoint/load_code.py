"""The model's own code for saving and loading, which a checkpoint of shards would pass over."""

import warnings

from torch import nn

from stagecut.compiler.private.modules import state_dict_code
from stagecut.compiler.python_state.authors import package_of

#: Their code only converts older files.
_LIBRARIES = ("torch", "transformers", "peft")


def run_load_code(model: nn.Module) -> None:
    """After a load. It may set a flag, or compute a buffer from the loaded ones."""
    if not any(map(_has_own_code, model.modules())):
        return
    try:
        model.load_state_dict(model.state_dict())
    except Exception as error:
        warnings.warn(
            f"The weights are loaded, but the model's code for load_state_dict then failed ({error!r}). "
            "Do now what that code would have done.",
            stacklevel=2,
        )


def added_keys(model: nn.Module) -> list[str]:
    """Those in the state dict that only the model's own code puts there."""
    if not any(map(_has_own_code, model.modules())):
        return []
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    plain = {name for name, _ in tensors}
    keys = model.state_dict().keys()
    # If some are missing, the others may be those under new names.
    is_renamed = not keys >= dict(model.named_parameters()).keys()
    return (
        [] if is_renamed else [key for key in keys if key not in plain and not key.endswith("_extra_state")]
    )


def _has_own_code(module: nn.Module) -> bool:
    homes = (getattr(getattr(each, "func", each), "__module__", None) for each in state_dict_code(module))
    return any(package_of(home) not in _LIBRARIES for home in homes)
