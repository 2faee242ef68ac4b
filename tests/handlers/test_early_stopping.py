import math
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

from camshaft import Engine, Every, TrainStep
from camshaft.handlers import Checkpoint, EarlyStopping, Schedule, Validate
from tests.support import gradients, script_scores, weight_engine


def stops_at(stopper, scores, every=1):
    engine, _ = weight_engine(stopper, Validate([gradients(1)], Every(steps=every)))
    script_scores(engine, lambda step: scores[step // every - 1])
    return engine.run([gradients(1)] * 7, max_steps=len(scores) * every).step


def test_patience_counts_validations():
    assert stops_at(EarlyStopping("valid/loss", patience=3), [1.0] * 10, every=10) == 40


def test_nan_is_never_the_best_and_uses_up_patience():
    stopper = EarlyStopping("valid/loss", patience=2)
    assert stops_at(stopper, [math.nan, 0.5, 0.4, math.nan, math.nan, 0.1]) == 5
    assert stopper.best == 0.4


def test_mode_min_delta_and_a_users_rule():
    assert stops_at(EarlyStopping("valid/loss", 2, "max", 0.5), [1, 2, 2.2, 2.4, 9, 9]) == 4
    assert stops_at(EarlyStopping("valid/loss", should_stop=lambda step, score: step * score > 5), [2] * 9) == 3


def test_an_unknown_metric_is_refused_before_the_first_step_where_that_is_certain():
    model, data = nn.Linear(1, 1), [(torch.ones(1, 1), torch.ones(1, 1))]
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=1), nn.MSELoss()))
    with pytest.raises(ValueError, match=r"nothing reports. There are: valid/loss. Did you mean"):
        engine.attach(Validate(data), EarlyStopping("valid/los", 1)).run(data)
    assert engine.state.step == 0
    with pytest.raises(ValueError, match="Attach Validate"):
        weight_engine(EarlyStopping("valid/loss", 1))[0].run([gradients(1)])


def test_otherwise_it_is_raised_at_the_first_validation_after_a_save():
    engine, _ = weight_engine(EarlyStopping("valid/f1", 1), Validate([gradients(1)], Every(steps=2)), Checkpoint("run"))
    with pytest.raises(ValueError, match=r"nothing reports.*valid/loss"):
        engine.run([gradients(1)] * 9)
    assert Path("run/step_00000002").is_dir()


def test_a_rule_that_is_no_function_is_refused_at_once():
    with pytest.raises(TypeError, match="should_stop must be a function"):
        EarlyStopping("valid/loss", should_stop=True)


def warnings_of_a_run(metric, *handlers, plateau=None):
    engine, _ = weight_engine(Validate([gradients(1)], Every(steps=1)), *handlers)
    if plateau:
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(engine.state.optimizers[0], plateau)
        engine.attach(Schedule(scheduler, metric=metric))
    script_scores(engine, float, metric)
    with warnings.catch_warnings(record=True, action="always") as caught:
        engine.run([gradients(1)] * 3)
    return [str(each.message) for each in caught]


def keeping(metric, **options):
    return Checkpoint("run", Every(steps=1), keep_best=1, score=metric, **options)


def test_two_handlers_that_rank_a_metric_in_opposite_directions_get_a_warning():
    (text,) = warnings_of_a_run("valid/skill", keeping("valid/skill"), EarlyStopping("valid/skill", 9, "max"))
    assert text.startswith("Checkpoint takes the lowest valid/skill as the best, but EarlyStopping takes the highest")


@pytest.mark.parametrize(
    ("metric", "mode", "warned"),
    [
        ("valid/macro_F1", "min", 3),
        ("valid/macro_F1", "max", 0),
        ("valid/dice_loss", "min", 0),
        ("valid/mape", "min", 0),
    ],
)
def test_each_reader_of_a_score_warns_if_its_name_calls_for_the_other_mode(metric, mode, warned):
    texts = warnings_of_a_run(metric, keeping(metric, mode=mode), EarlyStopping(metric, 9, mode), plateau=mode)
    assert ["mode='max'" in text for text in texts] == [True] * warned


def test_a_finished_run_whose_mode_is_corrected_names_the_step_to_load():
    assert not warnings_of_a_run("valid/skill", keeping("valid/skill"))
    (text,) = warnings_of_a_run("valid/skill", keeping("valid/skill", mode="max"))
    assert "mode='min'" in text and "which=3" in text


def test_a_run_that_has_ended_early_still_knows_why_when_it_is_started_again():
    for _ in range(2):
        handlers = EarlyStopping("valid/loss", 1), Validate([gradients(1)], Every(steps=1)), Checkpoint("run")
        engine, _ = weight_engine(*handlers)
        script_scores(engine, float)
        state = engine.run([gradients(1)] * 9)
        assert (state.step, state.stop_reason) == (2, "early stopping: valid/loss did not improve in 1 validations")
