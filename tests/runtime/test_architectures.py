import pytest

from tests.support.layouts import Trial, passes_for
from tests.support.models import DENSE, MOE, batch_for, tiny


def matches_the_untouched_model(name, stages, degree=None, **config):
    trial = Trial(tiny(name, **config), passes_for(stages, degree))
    replicas = range(trial.pipe.data_size)
    # Seed 0 gives Switch a ReLU input of 1e-7, where the model with and without its cache disagree.
    trial.step(*(batch_for(name, seed=1 + seed, padded=stages == 4) for seed in replicas))
    held = {name for name, _ in trial.pipe.named_parameters()}
    assert held < set(trial.pipe.parameter_info())
    assert held == {name for name, each in trial.model.named_parameters() if not each.is_meta}


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize("name", DENSE + MOE)
def test_stages(ranks, name, stages):
    ranks.run(stages, matches_the_untouched_model, name, stages)


def with_experts(name, router_logits):
    matches_the_untouched_model(name, 2, 2, output_router_logits=router_logits)


@pytest.mark.parametrize("router_logits", [False, True])
@pytest.mark.parametrize("name", MOE)
def test_stages_and_experts(ranks, name, router_logits):
    ranks.run(4, with_experts, name, router_logits)
