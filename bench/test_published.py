"""The cost model against runs that others measured on GPUs. Nothing is timed."""

import statistics

from bench.published import FITTED, common_factor, mean_error, predictions, published_runs
from bench.settings import TOY


def test_published_runs(report, gate):
    runs = published_runs()
    if TOY:
        runs = [each for each in runs if each.model in ("GPT-1.7B", "GPT-3.6B") and each.tensor == 1]
        runs = [each for each in runs if each.rows in (4, 16)]
    found, errors = predictions(runs), {}
    for source in dict.fromkeys(run.source for run in runs):
        pairs = [(found[run][0], run.seconds) for run in runs if run.source == source]
        factor = common_factor(pairs)
        errors[source] = [mean_error([pair], factor) for pair in pairs]
        report(
            f"{source}{' (fitted)' * (source == FITTED)}, {len(pairs)} runs: {mean_error(pairs):.1f}% off; "
            f"after a factor of {factor:.2f}, {mean_error(pairs, factor):.1f}% and at most "
            f"{max(errors[source]):.0f}%"
        )
    regrets = []
    for model in dict.fromkeys(run.model for run in runs if run.source == "vTrain"):
        layouts = [run for run in runs if (run.source, run.model) == ("vTrain", model)]
        choice = min(layouts, key=lambda run: found[run][0])
        regrets.append(100 * (choice.seconds / min(run.seconds for run in layouts) - 1))
        report(f"of {len(layouts)} layouts of {model}, the first choice is {regrets[-1]:.1f}% off the best")
    memories = [(found[run][1] / 2**30, run.gib) for run in runs if run.gib and not run.compiled]
    for ours, theirs in memories:
        report(f"torchtitan took {theirs} GiB, and {ours:.1f} GiB are predicted")
    figures = {
        "vTrain's layouts, first choice over the best": max(regrets),
        "vTrain's times, error": statistics.mean(errors.pop("vTrain")),
    }
    # A source with one run has no error after its factor.
    held_out = [each for name, own in errors.items() if name != FITTED and len(own) > 1 for each in own]
    if not TOY:
        figures["other published times, error"] = statistics.mean(held_out)
        figures["torchtitan's memory, error"] = max(mean_error([pair]) for pair in memories)
    gate(figures)
