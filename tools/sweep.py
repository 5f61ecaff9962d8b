"""Trains a shrunken copy of every transformers architecture in two stages, against the untouched model.

python tools/sweep.py                  # all that build/sweep.jsonl does not hold yet
python tools/sweep.py 'causal/gpt*'    # these, again
python tools/sweep.py --publish        # and rewrite the results in docs/models.md
"""

import argparse
import contextlib
import copy
import fnmatch
import gc
import inspect
import json
import multiprocessing
import os
import re
import resource
import sys
import textwrap
import time
import traceback
import warnings
from collections.abc import Callable, Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import stagecut as sc
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment
from stagecut.testing import example_batch, shrink_config, turn_off_dropout

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "models.md"
TASKS = {
    "causal": ("CAUSAL_LM", "AutoModelForCausalLM"),
    "masked": ("MASKED_LM", "AutoModelForMaskedLM"),
    "seq2seq": ("SEQ_TO_SEQ_CAUSAL_LM", "AutoModelForSeq2SeqLM"),
    "image": ("IMAGE_CLASSIFICATION", "AutoModelForImageClassification"),
}
MATCHES, REFUSED, WRONG, CRASHED, UNTRAINABLE = "matches", "refused", "wrong", "crashed", "does not train"
STATUSES = (MATCHES, REFUSED, WRONG, CRASHED, UNTRAINABLE)
_RESULTS_HEADING = "## Results\n"
_MAX_PARAMETERS, _MAX_BYTES, _MAX_CPU_SECONDS, _MAX_SECONDS = 100_000_000, 8 * 2**30, 40, 300
_USUAL_VALUES = {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "vocab_size": 256,
}
_LENGTH, _IMAGE_SIZE, _IGNORED = 16, 64, -100

Batch = dict[str, torch.Tensor]


class Outcome(NamedTuple):
    status: str
    detail: str = ""


def architectures() -> list[str]:
    from transformers.models.auto import modeling_auto

    return [
        f"{task}/{kind}"
        for task, (mapping, _) in TASKS.items()
        for kind in sorted(getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES"))
    ]


def build(name: str) -> nn.Module:
    import transformers

    task, kind = name.split("/")
    config = transformers.AutoConfig.for_model(kind)
    _fill_blanks(config, task)
    config = shrink_config(config, layers=2)
    # compile guesses an example as long as this, and a recurrent layer is traced token by token.
    text, limit = config.get_text_config(), "max_position_embeddings"
    vars(text)[text.attribute_map.get(limit, limit)] = 2 * _LENGTH
    if "axial_pos_shape" in vars(text):
        text.axial_pos_embds = False  # They fix the length of every training batch.
    if task == "image" and not any("window" in key or key == "vision_config" for key in vars(config)):
        side = getattr(config, "image_size", _IMAGE_SIZE)
        config.image_size = min(side, _IMAGE_SIZE) if isinstance(side, int) else side
    auto_class = getattr(transformers, TASKS[task][1])
    with torch.device("meta"):
        size = sum(each.numel() for each in auto_class.from_config(copy.deepcopy(config)).parameters())
    if size > _MAX_PARAMETERS:
        raise MemoryError(f"{size:,} parameters after shrinking")
    torch.manual_seed(0)
    model: nn.Module = auto_class.from_config(config, dtype=torch.float32).train()
    turn_off_dropout(model)
    for parameter in model.parameters():
        # A gate that starts at zero would hide whatever is behind it.
        if parameter.is_floating_point() and not parameter.any():
            nn.init.normal_(parameter, std=0.02)
    return model


def _fill_blanks(config: Any, task: str) -> None:
    """Default configs leave out what every published one sets."""
    values, config.architectures = vars(config.get_text_config()), config.architectures or []
    if task == "causal" and "is_decoder" in values:
        values["is_decoder"] = True
    for name, value in _USUAL_VALUES.items():
        if values.get(name, value) is None:
            values[name] = value
    if values.get("num_key_value_heads", 0) is None:
        values["num_key_value_heads"] = values.get("num_attention_heads")
    if values.get("head_dim", 0) is None and values.get("num_attention_heads") and values.get("hidden_size"):
        values["head_dim"] = values["hidden_size"] // values["num_attention_heads"]
    for name in ("pad_token_id", "decoder_start_token_id") if task == "seq2seq" else ():
        if getattr(config, name, None) is None:
            setattr(config, name, 0)


def uneven_batch(model: nn.Module) -> Batch:
    """Four padded rows. The last two have far fewer targets, so a miscount shows in every gradient."""
    batch = example_batch(model, rows=4, length=_LENGTH, padded=True)
    if batch["labels"].ndim == 2:
        batch["labels"][2:, 3:] = _IGNORED
    return batch


class _TargetCounter(TorchDispatchMode):
    """How many terms the first cross-entropy really averaged."""

    count: float | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.count is None and func.__name__.startswith(("nll_loss_forward", "nll_loss2d_forward")):
            self.count = float((args[1] != args[4]).sum())
        return func(*args, **(kwargs or {}))


def _loss(model: nn.Module, batch: Batch) -> Any:
    caches = "use_cache" in inspect.signature(model.forward).parameters or "use_cache" in vars(model.config)
    return model(**copy.deepcopy(batch), **({"use_cache": False} if caches else {})).loss


def _step(model: nn.Module, parts: Iterable[tuple[Batch, float]]) -> dict[str, Any]:
    """The loss and gradients of a copy of the untouched model."""
    model, total = copy.deepcopy(model), torch.zeros(())
    torch.manual_seed(0)
    for batch, share in parts:
        loss = _loss(model, batch) * share
        loss.backward()
        total += loss.detach().reshape(())
    return {"loss": total} | {name: each.grad for name, each in model.named_parameters()}


def reference(model: nn.Module, batch: Batch) -> tuple[dict[str, Any], bool]:
    """What a step in two microbatches must give, and whether that is also the whole batch's gradient.

    The halves' shares are measured, not assumed: they are the mix that gives the whole batch's gradient.
    Where none does, as with BatchNorm or a balance loss, they are the counts that the loss was seen to use.
    """
    halves = [{key: value.tensor_split(2)[index] for key, value in batch.items()} for index in (0, 1)]
    runs = [_step(model, [(part, 1.0)]) for part in (batch, *halves)]
    names = [name for name in runs[0] if name != "loss" and all(run[name] is not None for run in runs)]
    whole, first, second = (torch.cat([run[name].flatten() for name in names]).double() for run in runs)
    if not all(each.isfinite().all() and each.any() for each in (whole, first, second)):
        raise ArithmeticError("its gradients are zero or not finite")
    whole, first = whole - second, first - second
    share = float(Fraction(float(whole @ first / (first @ first))).limit_denominator(4 * _LENGTH))
    is_mean = bool((whole - share * first).norm() < 1e-4 * first.norm())
    if not is_mean:
        counts = []
        for half in halves:
            with torch.no_grad(), _TargetCounter() as counter:
                _loss(copy.deepcopy(model), half)
            counts.append(counter.count or len(half["labels"]))
        share = counts[0] / sum(counts)
    return _step(model, zip(halves, (share, 1 - share), strict=True)), is_mean


def check(name: str, on_trained: Callable[[], None] = lambda: None) -> Outcome:
    try:
        model = build(name)
        batch = uneven_batch(model)
        expected, is_mean = reference(model, batch)
    except Exception as error:
        return Outcome(UNTRAINABLE, _describe(error))
    on_trained()
    try:
        program = sc.compile(model, [LeafFusion(), BlockGrouping(), StageAssignment(stages=2)])
        pipe = sc.Pipeline(program, microbatches=2, device="cpu")
        torch.manual_seed(0)
        actual = {"loss": pipe.train_step(batch)} | pipe.full_gradients()
    except Exception as error:
        return Outcome(REFUSED if isinstance(error, sc.StagecutError) else CRASHED, _describe(error))
    try:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
    except (AssertionError, TypeError) as error:
        return Outcome(WRONG, _describe(error))
    return Outcome(MATCHES, "" if is_mean else "depends on the split")


def _describe(error: Exception) -> str:
    if os.environ.get("SWEEP_TRACEBACK"):
        traceback.print_exception(error)
    text = re.sub(r"/\S*/", "", " ".join(str(error).split()))
    return text if isinstance(error, sc.StagecutError) else f"{type(error).__name__}: {text}"


def check_apart(name: str) -> Outcome:
    """`check` in a forked process, with limits on its time and memory."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    died = "it ran out of time or memory"

    def child() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (_MAX_CPU_SECONDS, _MAX_CPU_SECONDS))
        writer.send(check(name, lambda: writer.send(Outcome(CRASHED, died))))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    writer.close()
    outcome = Outcome(UNTRAINABLE, died)
    with reader, contextlib.suppress(EOFError):
        while reader.poll(_MAX_SECONDS):
            outcome = reader.recv()
    process.kill()
    process.join()
    return outcome


def report(results: dict[str, Outcome]) -> str:
    import transformers

    def having(status: str, task: str = "") -> list[str]:
        return [name for name, each in results.items() if each.status == status and name.startswith(task)]

    lines = [f"transformers {transformers.__version__}, torch {torch.__version__.split('+')[0]}, CPU.", ""]
    lines += [f"| Task | {' | '.join(map(str.capitalize, STATUSES))} |", "|---" * 6 + "|"]
    for task in (*TASKS, ""):
        lines.append(f"| {task or 'all'} | {' | '.join(str(len(having(each, task))) for each in STATUSES)} |")
    lines += ["", f"### {MATCHES.capitalize()}"]
    for task in TASKS:
        kinds = [name.split("/")[1] + "†" * bool(results[name].detail) for name in having(MATCHES, task)]
        lines += ["", textwrap.fill(f"**{task}**: {', '.join(kinds)}", 110, break_on_hyphens=False)]
    for status in filter(having, STATUSES[1:]):
        lines += ["", f"### {status.capitalize()}", "", "| Architecture | Cause |", "|---|---|"]
        for name in having(status):
            cause = textwrap.shorten(results[name].detail, 100 if status == UNTRAINABLE else 300)
            lines.append(f"| {name} | `{re.sub('[`|]', '', cause)}` |")
    return "\n".join(lines) + "\n"


def published(page: str) -> tuple[str, dict[str, str]]:
    """The version of transformers and each architecture's status, as `report` wrote them."""
    head, *sections = page.partition(_RESULTS_HEADING)[2].split("\n### ")
    statuses = {}
    for section in sections:
        status, _, body = section.partition("\n")
        names = re.findall(r"^\| (\w+/\S+) \|", body, re.MULTILINE)
        for task, kinds in re.findall(r"^\*\*(\w+)\*\*:((?:.+\n)+)", body, re.MULTILINE):
            names += [f"{task}/{kind}" for kind in re.findall(r"[\w.-]+", kinds)]
        statuses |= dict.fromkeys(names, status.lower())
    return head.split()[1].rstrip(","), statuses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="globs of TASK/MODEL_TYPE, or statuses, to run again")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "sweep.jsonl")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no check after this long")
    parser.add_argument("--publish", action="store_true", help="rewrite the results in docs/models.md")
    args, start = parser.parse_args(), time.monotonic()
    os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="critical")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    args.results.parent.mkdir(exist_ok=True)
    args.results.touch()
    rows = map(json.loads, args.results.read_text().splitlines())
    results, names = {name: Outcome(*outcome) for name, *outcome in rows}, architectures()

    def is_wanted(name: str) -> bool:
        keys = (name, results[name].status) if name in results else (name,)
        return any(fnmatch.filter(keys, each) for each in args.names) if args.names else name not in results

    if wanted := list(filter(is_wanted, names)):
        # The forks inherit the imports and caches of a first run.
        check("causal/llama")
        gc.freeze()
    for name in wanted:
        if (began := time.monotonic()) - start > args.seconds:
            break
        outcome = results[name] = check_apart(name)
        print(f"{name} ({time.monotonic() - began:.1f} s): {outcome.status} {outcome.detail}", flush=True)
        with args.results.open("a") as file:
            print(json.dumps([name, *outcome]), file=file)
    found = [results[name].status if name in results else "not run" for name in names]
    print(", ".join(f"{found.count(status)} {status}" for status in (*STATUSES, "not run")))
    if args.publish:
        if "not run" in found:
            parser.error("--publish needs a result for every architecture. Run the sweep to its end.")
        intro = PAGE.read_text().partition(_RESULTS_HEADING)[0]
        PAGE.write_text(f"{intro}{_RESULTS_HEADING}\n{report({name: results[name] for name in names})}")
    return int(WRONG in found or CRASHED in found)


if __name__ == "__main__":
    sys.exit(main())
