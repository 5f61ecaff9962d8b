"""What the compiler asks about a family of models. The defaults suit a plain torch module."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.attention.flex_attention import create_block_mask


class Conventions:
    def example(self, model: nn.Module) -> Any:
        """A microbatch to plan with when the user gives none, or None."""
        return None

    def training_arguments(self, model: nn.Module, microbatch: Any) -> dict[str, Any]:
        """Keyword arguments to add to every forward call."""
        return {}

    def count_targets(self, model: nn.Module, microbatch: Any) -> float | None:
        """How many terms the model's own loss averages, or None if it is one for each row."""
        return None

    def metrics_in(self, output: Any) -> dict[str, Any]:
        """The tensors of the model's output that each step reports."""
        return {}

    def lengths_by_row(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, list[int]]:
        """For each input that joins the rows' items along dimension 0, as with images: how many a row has."""
        return {}

    def encoders(self, model: nn.Module) -> tuple[str, ...]:
        """The paths of modules that turn images or sound into inputs of the first block."""
        return ()

    def study_loss(self, microbatch: Any, count: Callable[[Any], int]) -> None:
        """Lowering saw a cross-entropy. `count` gives its number of terms for inputs of these shapes."""

    def example_for_loss(self, model: nn.Module) -> Any:
        """A microbatch to lower for `study_loss`, if the user's had no loss and one is still wanted."""
        return None

    def libraries(self) -> tuple[str, ...]:
        """Packages whose Python need not be watched, as it changes nothing but its modules' attributes."""
        return ()

    def mask_builders(self) -> tuple[Callable[..., Any], ...]:
        """Functions that return None when the batch needs no mask."""
        return ()

    def tracing_checks(self) -> tuple[Callable[..., Any], ...]:
        """Functions that a mask builder asks whether it may read a tensor. Given None, they say it may."""
        return ()

    def attention_kernels(self) -> tuple[Callable[..., Any], ...]:
        """Functions that read lengths from their inputs, and whose result's shape depends on none."""
        return (create_block_mask,)

    def position_builders(self, model: nn.Module) -> tuple[Callable[..., Any], ...]:
        """Methods that make positions from the batch's values, in shapes that depend on none."""
        return ()

    def experts_keep_shape(self, experts: nn.Module) -> bool:
        """Whether routed experts are known to return a tensor like their tokens, with no need to run them."""
        return False

    def kept_in_fp32(self, model: nn.Module) -> set[str]:
        """Parameters that must not compute in a lower precision."""
        return {
            name
            for path, module in model.named_modules()
            if getattr(module, "running_mean", None) is not None
            for name, _ in module.named_parameters(path, recurse=False)
        }

    def transposed_linears(self) -> tuple[type, ...]:
        """Classes that compute `x @ weight + bias`."""
        return ()

    def cache_types(self) -> tuple[type, ...]:
        """Classes in which each block keeps its own state from one token to the next."""
        return ()

    def generation_arguments(self, model: nn.Module, given: dict[str, Any], divided: bool) -> dict[str, Any]:
        """The keywords for `generate` on several ranks. `divided` says that a pipeline has more than one."""
        return given
