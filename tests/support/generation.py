"""Compares `pipe.generate` with the untouched model's."""

import torch

from tests.support.models import batch_for

MODES = {"greedy": {}, "beams": {"num_beams": 3}, "sampled": {"do_sample": True, "top_k": 20}}


def prompts(name="llama", seed=0):
    """Two rows, the second padded on the left."""
    batch = batch_for(name, rows=2, length=7, seed=seed)
    del batch["labels"]
    if "input_ids" in batch:
        batch["attention_mask"] = (torch.arange(7) >= torch.tensor([[0], [2]])).long()
    return batch


def sharpened(model):
    """With weights so large that every block, and every cached token, moves the logits."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn(parameter.shape, generator=generator))
    return model


def assert_generates_alike(pipe, reference, inputs, modes=("greedy",), **options):
    """Tokens and logits. Returns both results of the last mode."""
    for mode in modes:
        arguments = {"max_new_tokens": 5, "min_new_tokens": 5, "pad_token_id": 0, **inputs, **MODES[mode]}
        arguments |= {"output_logits": True, "return_dict_in_generate": True, **options}
        torch.manual_seed(5)
        expected = reference.eval().generate(**arguments)
        reference.train()
        torch.manual_seed(5)
        actual = pipe.generate(**arguments)
        assert actual.sequences.tolist() == expected.sequences.tolist(), mode
        torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-5, check_device=False)
    return actual, expected
