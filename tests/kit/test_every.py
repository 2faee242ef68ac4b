import pytest
from hypothesis import given
from hypothesis import strategies as st

from camshaft import Events, Every
from camshaft.handlers import Accumulate, Validate
from tests.support import Stream, gradients, record, weight_engine


def firings(when, data, *handlers, **limits):
    engine, _ = weight_engine(Validate([gradients(1)], when), *handlers)
    steps = record(engine, Events.VALIDATION_COMPLETED)
    engine.run(data, **limits)
    return steps


@pytest.mark.parametrize("wrap", [list, Stream])
@pytest.mark.parametrize(
    ("when", "steps"),
    [
        (Every(steps=4, after_steps=5), [8, 10]),
        (Every(epochs=1), [3, 6, 9, 10]),
        (Every(epochs=1, after_epochs=2), [6, 9, 10]),
        (Every(steps=2, epochs=1), [2, 3, 4, 6, 8, 9, 10]),
    ],
)
def test_when_it_fires(wrap, when, steps):
    assert firings(when, wrap([gradients(1)] * 5), Accumulate(2), max_steps=10) == steps


def test_a_skipped_update_neither_repeats_a_step_nor_hides_the_last():
    data = [gradients(1), gradients(1), gradients(), gradients(1), gradients()]
    assert firings(Every(steps=2), data) == [2, 3]
    assert firings(Every(steps=1, epochs=1), data) == [1, 2, 3]


rules = st.builds(Every, st.integers(1, 4), after_steps=st.integers(0, 5)) | st.builds(
    Every, epochs=st.integers(1, 2), after_epochs=st.integers(0, 3)
)


@given(rules, rules)
def test_covers_never_promises_too_much(one, other):
    if one.covers(other):
        data = [gradients(1)] * 3
        assert set(firings(other, data, max_epochs=5)) <= set(firings(one, data, max_epochs=5))


@pytest.mark.parametrize("options", [{}, {"steps": 0}, {"epochs": -1}, {"steps": 1.5}, {"epochs": 1, "after_steps": 2}])
def test_bad_intervals(options):
    with pytest.raises(ValueError, match=r"steps|epochs"):
        Every(**options)
