import torch
from hypothesis import given
from hypothesis import strategies as st

from stagecut.trainer.forecast import Forecast, came_true

STEPS = st.lists(st.tuples(st.just(1.0), st.integers(1, 5), st.integers(1, 3)), min_size=1, max_size=8)


@given(STEPS, st.integers(0, 2), st.sampled_from([-2.0, 0.3]))
def test_a_constant_over_a_divisor_is_never_foreseen_wrongly(steps, place, constant):
    forecast, seen = Forecast(), set()
    for divisors in steps:
        gradients = [None, torch.full((2, 3), constant) / divisors[place]]
        expected = forecast.expect(divisors)
        assert expected is not None or divisors not in seen
        if expected is not None:
            assert came_true(expected, gradients)
        forecast.learn(gradients, divisors)
        seen.add(divisors)


def test_gradients_that_differ_between_elements_or_change_end_the_forecasts():
    for gradients in (
        [torch.tensor([1.0, 2.0])],
        [torch.ones(2), torch.full((2,), 2.0)],
        [torch.ones(2), None],
    ):
        forecast = Forecast()
        for each in [*gradients, torch.ones(2)]:
            forecast.learn([each], [1.0])
        assert forecast.expect([1.0]) is None


def test_a_forecast_must_have_every_element_and_no_other_result():
    assert not came_true([1.0], [torch.tensor([1.0, 3.0])])
    assert not came_true([2.0], [None])
    assert not came_true([None], [torch.ones(2)])
