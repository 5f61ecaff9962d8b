"""The options of transformers' `generate` that several ranks must change or refuse."""

from typing import Any

from stagecut.compiler.errors import StagecutError

_INSIDE_BLOCKS = "it is collected inside the blocks, which run on different ranks"
_REFUSED = {
    "output_attentions": _INSIDE_BLOCKS,
    "return_token_timestamps": _INSIDE_BLOCKS,
    "max_time": "each rank would stop by its own clock",
}
_CACHES = (None, "dynamic", "static", "sliding_window", "hybrid", "hybrid_chunked", "dynamic_full")


def arguments(model: Any, given: dict[str, Any], divided: bool) -> dict[str, Any]:
    def option(name: str) -> Any:
        configs = (given.get("generation_config"), getattr(model, "generation_config", None))
        values = (given.get(name), *(getattr(each, name, None) for each in configs))
        return next((each for each in values if each is not None), None)

    for name, reason in _REFUSED.items():
        if divided and option(name):
            raise StagecutError(
                f"generate cannot have {name} in this layout: {reason}. Leave it out, or generate with a "
                "model loaded from pipe.save_pretrained."
            )
    cache = option("cache_implementation")
    if cache == "paged" or (divided and cache not in _CACHES):
        raise StagecutError(
            f"generate cannot have cache_implementation={cache!r} here. Use the default or 'static'."
        )
    # The pipeline keeps its replicas in step itself.
    changed = {name: value for name, value in given.items() if name != "synced_gpus"}
    if cache is not None or any(hasattr(each, "is_compileable") for each in given.values()):
        changed["disable_compile"] = True
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        changed["output_router_logits"] = False  # Only the balance loss reads them.
    return changed
