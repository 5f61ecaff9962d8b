"""`--attention`: which of transformers' implementations a model is built with, and where each can run."""

from stagecut import StagecutError

FLASH, FLEX = "flash_attention_2", "flex_attention"
IMPLEMENTATIONS = ("sdpa", FLASH, FLEX, "eager")


def require_runnable(attention: str | None, device: str, precision: str | None) -> None:
    if attention in (FLASH, FLEX) and device != "cuda":
        raise StagecutError(
            f"--attention {attention} trains only on CUDA, and this job is for the CPU. Use --attention "
            "sdpa, or a GPU (--device cuda for `plan` and `verify`)."
        )
    if attention == FLASH and precision != "bf16":
        raise StagecutError(
            f"--attention {FLASH} has no fp32 kernel. Use --precision bf16, or --attention sdpa."
        )
