"""Resuming when the program is not as it was, in the ways that docs/changing.md describes."""

import contextlib
import json
import math
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler as schedulers

from camshaft import CheckpointError, Engine, Events, Every, Handler, Loader, TrainStep, load_model, on
from camshaft.cli import main
from camshaft.common import models
from camshaft.handlers import EMA, Accumulate, Checkpoint, ClipGradients, EarlyStopping, Schedule, Validate
from camshaft.storage.choosing import readable_manifests
from camshaft.storage.local_folder import LocalFolder
from camshaft.storage.retention import ranking
from tests.support import (
    assert_same,
    batched,
    plain_training,
    record,
    script_scores,
    stop_at,
    token_engine,
    token_loss,
    token_model,
    token_samples,
    weights,
)

# Runs here end before their schedules do.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.* is built for")

SAMPLES = token_samples(8)
BATCHES = batched(SAMPLES, 2)
PAIRS = [(x[0], y[0]) for x, y in SAMPLES]


def experiment(steps, *handlers, samples=8, batch=2, seed=0, lr=0.1, loss=None, **options):
    model = token_model()
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr), loss or nn.CrossEntropyLoss()))
    engine.attach(Checkpoint("run", Every(steps=1), **options), *handlers)
    return engine.run(Loader(PAIRS[:samples], batch, seed=seed), max_steps=steps)


def differences(run):
    with pytest.warns(UserWarning) as caught:
        run()
    (warning,) = [each for each in caught if "will not equal" not in str(each.message)]  # the data's own
    heading, *lines = str(warning.message).split("\n- ")
    assert heading.startswith("The program differs")
    return lines


def test_one_warning_lists_each_difference_once():
    experiment(4, ClipGradients(1.0), EMA())
    loss = nn.CrossEntropyLoss(torch.arange(5.0).double(), label_smoothing=0.2)
    options = {"samples": 7, "batch": 4, "seed": 1, "loss": loss}
    lines = differences(lambda: experiment(6, ClipGradients(0.5), Accumulate(2), lr=0.3, **options))
    assert lines[0].startswith("The optimizer's lr is 0.3 in the program, but was 0.1 for the saved run")
    assert "'EMA', which this run lacks" in lines[1]
    assert lines[2:-1] == [
        "Accumulate was not attached, and is now attached.",
        "ClipGradients.max_norm was 1.0, and is now 0.5.",
        "EMA was attached, and is now not attached.",
        "data.batch_size was 2, and is now 4.",
        "data.length was 8, and is now 7.",
        "data.seed was 0, and is now 1.",
        "loss.label_smoothing was 0.0, and is now 0.2.",
        "loss.weight was None, and is now 0, 1, 2, 3, 4.",
    ]
    assert experiment(7, ClipGradients(0.5), Accumulate(2), **options).step == 7


class Cooling(Handler):
    def __init__(self, heat, api_key="hunter2", url="https://me:hunter2@example.org"):
        self.heat, self.api_key, self.url = heat, api_key, url

    @on(Events.OPTIMIZER_STEPPED)
    def cool(self, engine):
        self.heat /= 2

    def state_dict(self):
        return {"heat": self.heat}

    def load_state_dict(self, state):
        self.heat = state["heat"]


def test_an_option_that_the_run_changes_is_no_difference():
    for steps in (1, 2, 3):
        experiment(steps, handler := Cooling(8.0))
    assert handler.heat == 1


def test_inspect_shows_the_settings_and_no_secret(capsys):
    experiment(2, ClipGradients(math.inf), Cooling(8.0))
    assert main(["inspect", "run"]) == 0 and "  data.batch_size = 2\n" in capsys.readouterr().out
    assert main(["inspect", "run", "--json"]) == 0
    first, last = json.loads(text := capsys.readouterr().out, parse_constant=pytest.fail)
    assert (first["step"], last["step"], last["damage"]) == (1, 2, None) and "hunter2" not in text
    expected = {"loss": "CrossEntropyLoss", "optimizer": "SGD", "optimizer.lr": 0.1, "ClipGradients.max_norm": "inf"}
    assert last["settings"].items() >= expected.items()


def rates(steps, scheduler, lr=0.1, name=None, **options):
    engine, _ = token_engine(Checkpoint("run", **options), lr=lr, optimizer=torch.optim.Adam)
    if scheduler is not None:
        engine.attach(Schedule(scheduler(engine.state.optimizers[0]), name=name))
    used = record(engine, Events.GRADIENTS_READY, lambda state: group_options(state.optimizers[0]))
    engine.run(BATCHES, max_steps=steps)
    return used


def group_options(optimizer):
    return {key: value for key, value in optimizer.param_groups[0].items() if key != "params"}


def plain_rates(steps, scheduler, lr):
    optimizer = torch.optim.Adam(token_model().parameters(), lr)
    scheduler, used = scheduler(optimizer), []
    for _ in range(steps):
        used.append(group_options(optimizer))
        optimizer.step()
        scheduler.step()
    return used


def warm_then_cosine(length):
    return lambda optimizer: schedulers.SequentialLR(
        optimizer, [schedulers.LinearLR(optimizer, 0.1, 1, 2), schedulers.CosineAnnealingLR(optimizer, length)], [2]
    )


SCHEDULERS = {
    "none": None,
    "cosine": lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 4),
    "cycle": lambda optimizer: schedulers.OneCycleLR(optimizer, 0.5, total_steps=6),
    "nested": warm_then_cosine(2),
}


@pytest.mark.parametrize("first", SCHEDULERS)
@pytest.mark.parametrize("second", list(SCHEDULERS)[1:])
def test_training_longer_with_a_new_schedule_survives_a_requeue(first, second):
    rates(4, SCHEDULERS[first])
    with pytest.warns(UserWarning, match="second was not attached"):
        used = rates(6, SCHEDULERS[second], 0.05, "second")
    used += rates(8, SCHEDULERS[second], 0.05, "second")
    assert used == plain_rates(4, SCHEDULERS[second], 0.05)


def test_a_nested_schedulers_change_is_named_and_can_be_followed():
    rates(4, warm_then_cosine(2))
    (line,) = differences(lambda: rates(4, warm_then_cosine(5)))
    assert "1.T_max changed in the program from 2 to 5" in line
    with pytest.warns(UserWarning, match=r"Schedule\.1\.T_max was 2, and is now 5"):
        assert rates(8, warm_then_cosine(5), leave_out=["Schedule"]) == plain_rates(4, warm_then_cosine(5), 0.1)


def stopping(folder, *handlers, end_at=None, **options):
    flat = Validate(BATCHES, Every(steps=1), {"flat": lambda p, y: p.mean() * 0 + 1})
    engine, _ = token_engine(flat, Checkpoint(folder, **options), *handlers, dropout=0.3)
    if end_at:
        engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=end_at), lambda: engine.request_end())
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        return engine.run(BATCHES, max_steps=10)


@pytest.mark.parametrize("patience", [2, 3])  # within an epoch, and at its end
@pytest.mark.parametrize("then", [lambda: [], lambda: [EarlyStopping("valid/flat", 50)]])
def test_an_early_stop_is_lifted_once_its_reason_is_gone(patience, then):
    for _ in range(2):
        assert stopping("run", EarlyStopping("valid/flat", patience)).step == patience + 1
    state = stopping("run", *then())
    assert state.step == 10 and not state.stopped_early
    assert_same(state.model, stopping("straight").model)


def test_a_rule_that_said_stop_holds_until_it_is_removed():
    for _ in range(2):
        assert stopping("run", EarlyStopping("valid/flat", should_stop=lambda step, score: step == 2)).step == 2
    assert stopping("run").step == 10


def test_an_end_that_the_program_asked_for_holds_unless_it_is_left_out():
    assert stopping("run", EarlyStopping("valid/flat", 50), end_at=3).step == stopping("run").step == 3
    assert stopping("run", leave_out=["end"]).step == 10


def head_alone():
    model = token_model()
    model[0].requires_grad_(False)
    return model, torch.optim.Adam(model[3].parameters(), 0.1)


def unfreeze(model, optimizer):
    optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.01})


def plain_unfreezing():
    model, optimizer = head_alone()
    plain_training(model, optimizer, BATCHES)
    unfreeze(model, optimizer)
    return plain_training(model, optimizer, BATCHES, epochs=2)


def unfreezing(stop=None, **options):
    model, optimizer = head_alone()
    engine = Engine(TrainStep(model, optimizer, token_loss)).attach(Checkpoint("run", **options))
    engine.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: unfreeze(model, optimizer))
    if stop:
        stop_at(engine, stop)
    return engine.run(BATCHES, max_epochs=3)


@pytest.mark.parametrize("stops", [[3], [4], [5, 6], [8], [5, 9]])
def test_a_group_that_a_listener_added_comes_back(stops):
    for stop in [*stops, None]:
        state = unfreezing(stop)
    assert_same(state.model, plain_unfreezing())
    assert "add_param_group" not in vars(state.optimizers[0])


def test_it_comes_back_with_a_fresh_optimizer_too():
    before = weights(unfreezing(9).model)
    state = unfreezing(leave_out=["optimizer"])
    assert [group["lr"] for group in state.optimizers[0].param_groups] == [0.1, 0.01]
    assert not torch.equal(state.model[0].weight, before["0.weight"])


def test_a_group_that_the_program_adds_between_two_runs_starts_afresh():
    def run(epochs, unfrozen):
        model, optimizer = head_alone()
        if unfrozen:
            unfreeze(model, optimizer)
        return Engine(TrainStep(model, optimizer, token_loss)).attach(Checkpoint("run")).run(BATCHES, epochs).model

    run(1, False)
    (line,) = differences(lambda: run(2, True))
    assert "further group, which includes 0.bias" in line
    assert_same(run(3, True), plain_unfreezing())


def test_a_new_run_starts_from_anothers_weights_and_then_resumes_its_own():
    first, base = token_engine(Checkpoint("first"))
    first.run(BATCHES)
    for steps in (2, 4):
        engine, model = token_engine(Checkpoint("second"), seed=5)
        load_model(model, "first")
        engine.run(BATCHES, max_steps=steps)
    assert_same(model, plain_training(base, torch.optim.SGD(base.parameters(), 0.1), BATCHES))


@pytest.mark.parametrize(("before", "after"), [("no", "yes"), ("yes", "no"), ("as in the first release", "yes")])
def test_activation_checkpointing_may_come_and_go(before, after, monkeypatch):
    def run(folder, steps, wrapped):
        model = nn.Sequential(token_model())
        model[0] = model[0] if wrapped == "no" else checkpoint_wrapper(model[0])
        engine = Engine(TrainStep(model, torch.optim.Adam(model.parameters()), token_loss))
        engine.attach(ema := EMA(), Checkpoint(folder)).run(BATCHES, max_steps=steps)
        return [*model.parameters(), *ema.averaged_weights().values()]

    with monkeypatch.context() as patch:
        if "release" in before:
            patch.setattr(models, "plain_key", lambda key: key)
        run("run", 2, before)
    assert_same(run("run", 4, after), run("straight", 4, "no"))


def test_nothing_is_loaded_into_a_meta_model():
    engine, model = token_engine(Checkpoint("run"))
    engine.run(BATCHES)
    empty = token_model().to("meta")
    with pytest.raises(CheckpointError, match=r"0\.weight is on the meta device.*Materialize"):
        load_model(empty, "run")
    load_model(empty.to_empty(device="cpu"), "run")
    assert_same(empty, model)


class Projecting(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]].setdefault("projector", object())
        super().step()


def test_state_that_the_first_step_makes_is_proved_at_once():
    engine, _ = token_engine(Checkpoint("run"), optimizer=Projecting)
    with pytest.raises(CheckpointError, match=r"0\.weight/projector is a object"):
        engine.run(BATCHES)
    assert engine.state.step == 1


@pytest.mark.parametrize(
    ("change", "kept"),
    [({"samples": 6}, [3, 4, 8]), ({"loss": nn.CrossEntropyLoss(label_smoothing=0.1)}, [3, 4, 8]), ({"lr": 0.2}, [8])],
)
def test_another_experiments_checkpoints_are_not_pruned(change, kept):
    experiment(4, keep_last=2)
    with warnings.catch_warnings(action="ignore"):
        for steps in (6, 8):
            experiment(steps, keep_last=1, **change)
    assert sorted(int(path.name[5:]) for path in Path("run").glob("step_*")) == kept


def scored(steps, batch=2, held_out=8, crashes=False):
    engine, _ = token_engine(Checkpoint("run", Every(steps=1), keep_last=1, keep_best=1, score="valid/loss"))
    engine.attach(Validate(Loader(SAMPLES[:held_out], batch), Every(steps=1)))
    script_scores(engine, lambda step: step)
    if crashes:
        engine.add_event_handler(Events.FORWARD_STARTED, lambda: 1 / 0)
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(ZeroDivisionError):
        engine.run(Loader(SAMPLES, batch), max_steps=steps)
    folder = LocalFolder(Path("run"))
    return folder.steps()[::-1], ranking(readable_manifests(folder), ["valid/loss", "min"])[0]


def test_the_best_is_given_up_only_when_a_score_of_another_meaning_is_saved():
    assert scored(3) == scored(3, held_out=5) == scored(9, held_out=5, crashes=True) == ([1, 3], 1)
    assert scored(4) == ([1, 4], 1)
    assert scored(6, batch=4) == ([1, 4, 6], 1)
    assert scored(9, batch=4, held_out=5) == ([1, 4, 6, 7, 9], 7)


class Annealed:
    _calls = 0

    def __call__(self, logits, targets):
        self._calls += 1
        return token_loss(logits, targets) / self._calls

    def state_dict(self):
        return {"calls": self._calls}

    def load_state_dict(self, state):
        self._calls = state["calls"]


class AnnealedModule(nn.Module):
    _calls, forward = 0, Annealed.__call__
    get_extra_state, set_extra_state = Annealed.state_dict, Annealed.load_state_dict


@pytest.mark.parametrize("kind", [Annealed, AnnealedModule])
def test_a_losss_own_state_is_saved(kind):
    for steps in (2, 4):
        model = experiment(steps, loss=kind()).model
    plain = token_model()
    assert_same(
        model, plain_training(plain, torch.optim.SGD(plain.parameters(), 0.1), batched(PAIRS, 2), loss_fn=kind())
    )


def cyclic(base, peak):
    return lambda optimizer: schedulers.CyclicLR(optimizer, base, peak, 3, cycle_momentum=False)


def test_a_cycles_peak_follows_a_new_rate_and_is_named_if_it_changes_alone():
    rates(4, cyclic(0.01, 0.1))
    (line,) = differences(lambda: rates(4, cyclic(0.01, 0.05)))
    assert "max_lr/base_lr changed in the program from [10.0] to [5.0]" in line
    with warnings.catch_warnings(action="ignore"):
        used = rates(8, cyclic(0.001, 0.01), leave_out=["lr"])
    expected = plain_rates(8, cyclic(0.001, 0.01), 0.1)[4:]
    assert [each["lr"] for each in used] == pytest.approx([each["lr"] for each in expected])
