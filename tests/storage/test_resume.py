import random
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from camshaft import CheckpointError, Events, Every, Handler, Loader, on
from camshaft.handlers import EMA, Checkpoint, EarlyStopping, EventBus, Schedule, Seed, Validate, WarmupCosine
from tests.storage import recipe
from tests.support import (
    Recorder,
    assert_same,
    batched,
    gradients,
    record,
    script_scores,
    token_engine,
    token_samples,
    weight_engine,
)


class ShuffleBuffer:
    """A stream whose order depends on the global generators, which dropout draws from too."""

    def __iter__(self):
        pool = batched(recipe.SAMPLES.samples, 2)
        while pool:
            yield pool.pop(int(torch.randint(100, ()) + random.randrange(100)) % len(pool))


class KeepsItsPlace:
    def __init__(self):
        self.place, self.reads = 0, 0

    def __iter__(self):
        while self.place < 5:
            self.place, self.reads = self.place + 1, self.reads + 1
            yield torch.utils.data.default_collate([recipe.SAMPLES[self.place]])
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class NumpySampler:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 10

    def __iter__(self):
        return iter(self.generator.permutation(10))


class Rows(IterableDataset):
    def __iter__(self):
        return (recipe.SAMPLES[index] for index in range(5))


DATA = {
    "DataLoader": recipe.data,
    "DataLoader with workers": lambda: recipe.data(workers=2),
    "DataLoader with a generator": lambda: recipe.data(generator=torch.Generator().manual_seed(5)),
    "DataLoader with a numpy sampler": lambda: DataLoader(recipe.SAMPLES, 2, sampler=NumpySampler()),
    "Loader": lambda: recipe.data(Loader),
    "Loader with persistent workers": lambda: recipe.data(Loader, 2, persistent_workers=True),
    "list": lambda: batched(recipe.SAMPLES.samples, 2),
    "stream": ShuffleBuffer,
    "stream with workers": lambda: DataLoader(Rows(), 2, num_workers=2),
    "stream with a state_dict": KeepsItsPlace,
}


def reports(sink, after=0):
    return [
        (m.topic, m.step, m.values)
        for m in sink.messages
        if m.topic in ("training_step", "validation") and m.step > after
    ]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", DATA)
def test_resuming_from_every_step_gives_the_same_bits_and_reports(kind):
    engine, expected, straight = recipe.build("straight")
    last = engine.run(DATA[kind](), max_epochs=3).step
    assert engine.state.skipped_steps and last >= 5
    for step in range(1, last):
        shutil.copytree(f"straight/step_{step:08d}", f"from_{step}/step_{step:08d}")
        engine, result, sink = recipe.build(f"from_{step}", when=Every(steps=99))
        assert engine.run(DATA[kind](), max_epochs=3).step == last
        assert_same(result(), expected())
        assert reports(sink) == reports(straight, after=step)


@pytest.mark.parametrize("limits", [{"max_epochs": 3}, {"max_epochs": 5, "epoch_length": 3}])
@pytest.mark.parametrize("same_engine", [False, True])
def test_being_stopped_after_every_step_changes_nothing(limits, same_engine):
    engine, expected, straight = recipe.build("straight")
    engine.run(recipe.data(), **limits)
    seen, engine = [], None
    while engine is None or not engine.state.finished:
        if engine is None or not same_engine:
            engine, result, sink = recipe.build("stopped", when=Every(steps=99))
            engine.add_event_handler(Events.GRADIENTS_READY, lambda engine: engine.request_stop())
        engine.run(recipe.data(), **limits)
        seen, sink.messages = seen + reports(sink), []
    assert_same(result(), expected())
    assert seen == reports(straight)


def test_a_loader_with_a_state_dict_is_not_replayed():
    engine, _, _ = recipe.build("run")
    engine.run(KeepsItsPlace(), max_iters=4)
    data = KeepsItsPlace()
    recipe.build("run")[0].run(data, max_iters=5)
    assert data.reads == 1


def test_a_long_replay_reports_its_progress(monkeypatch, capsys):
    monkeypatch.setattr("camshaft.data.reader._SECONDS_BETWEEN_MESSAGES", 0)
    for steps in (3, 4):
        weight_engine(Checkpoint("run"))[0].run([gradients(1)] * 5, max_steps=steps)
    assert "replaying the data, batch 1 of" in capsys.readouterr().err


class Jittered(list):
    def __init__(self, samples):
        super().__init__(samples)
        self.generator = random.Random(0)


class Unseeded:
    def __iter__(self):
        return (gradients(value) for value in np.random.default_rng().random(9))


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (Unseeded, "came out differently"),
        (lambda: Loader(Jittered([(1.0, 1.0)] * 2), 1), "generator of its own"),
        (lambda: DataLoader([(1.0, 1.0)] * 2, num_workers=1, persistent_workers=True), "persistent"),
    ],
)
def test_where_it_cannot_be_exact_a_warning_says_why(data, reason):
    weight_engine(Checkpoint("run"))[0].run(data(), max_steps=3)
    with pytest.warns(UserWarning, match=f"will not equal.*{reason}"):
        weight_engine(Checkpoint("run"))[0].run(data(), max_steps=4)


def test_epoch_listeners_set_up_again_without_applying_twice():
    class CountEpochs(Handler):
        epochs = 0

        @on(Events.EPOCH_STARTED)
        def count(self, engine):
            self.epochs += 1
            engine.state.optimizers[0].param_groups[0]["lr"] /= 2

        def state_dict(self):
            return {"epochs": self.epochs}

        def load_state_dict(self, state):
            self.epochs = state["epochs"]

    ends = []
    for steps in (1, 2, 3, 4):
        counter = CountEpochs()
        engine, model = weight_engine(counter, Checkpoint("run"))
        starts = record(engine, Events.EPOCH_STARTED, lambda state: state.epoch)
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda engine: ends.append(engine.state.epoch))
        engine.run([gradients(1)] * 2, max_steps=steps)
        assert starts == [(steps + 1) // 2]
    assert (counter.epochs, model.w.item(), ends) == (2, -1.5, [1, 2])


def test_a_finished_run_says_so_and_a_raised_maximum_continues_it(capsys):
    def run(epochs):
        engine, model = weight_engine(Checkpoint("run"))
        steps = record(engine, Events.OPTIMIZER_STEPPED)
        engine.run([gradients(1)] * 2, max_epochs=epochs)
        return steps, model.w.item()

    assert [run(1), run(1), run(2)] == [([1, 2], -2), ([], -2), ([3, 4], -4)]
    assert "nothing to train" in capsys.readouterr().err


def test_early_stopping_survives_a_resume_and_a_raised_maximum():
    def run(steps):
        engine, _ = weight_engine(
            Checkpoint("run"), Validate([gradients(1)], Every(steps=1)), EarlyStopping("valid/loss", 3)
        )
        script_scores(engine, lambda step: 1.0)
        return engine.run([gradients(1)] * 9, max_steps=steps).step

    assert [run(2), run(9), run(50)] == [2, 4, 4]


def test_handlers_may_come_and_go():
    weight_engine(Checkpoint("run"), EventBus())[0].run([gradients(1)], max_steps=2)
    ema = EMA(0.5, warmup=False)
    with pytest.warns(UserWarning, match="'EventBus'.*left unused"):
        weight_engine(Checkpoint("run"), ema)[0].run([gradients(1)], max_steps=3)
    assert ema.state_dict()["averages"]["w"].item() == -2.5


@pytest.mark.parametrize("schedule", ["none", "torch", "cosine"])
def test_a_new_rate_needs_leave_out(schedule):
    def rate_after_resume(folder, lr, **options):
        for steps, rate in ((2, 1.0), (3, lr), (4, lr)):
            engine, _ = weight_engine(Checkpoint(folder, **options), lr=rate)
            if schedule == "torch":
                engine.attach(Schedule(torch.optim.lr_scheduler.CosineAnnealingLR(engine.state.optimizers[0], 9)))
            if schedule == "cosine":
                engine.attach(WarmupCosine(total_steps=9))
            engine.run([gradients(1)], max_steps=steps)
        return engine.state.metrics["train/lr"]

    unchanged = rate_after_resume("a", 1.0)
    with pytest.warns(UserWarning, match=r"leave_out=\['lr'\]"):
        assert rate_after_resume("b", 0.1) == unchanged
    assert rate_after_resume("c", 0.1, leave_out=["lr"]) == pytest.approx(unchanged / 10)


def test_a_fresh_optimizer_and_fresh_data():
    data = batched(token_samples(8), 2)
    token_engine(Checkpoint("run"))[0].run(data, max_steps=3)
    with pytest.raises(CheckpointError, match=r"was a SGD.*leave_out=\['optimizer'\]"):
        token_engine(Checkpoint("run"), optimizer=torch.optim.Adam)[0].run(data, max_steps=4)
    with pytest.raises(ValueError, match="Did you mean 'optimizer'"):
        token_engine(Checkpoint("run", leave_out="optimiser"))[0].run(data, max_steps=4)
    engine, _ = token_engine(Checkpoint("run", leave_out=["optimizer", "data"]), optimizer=torch.optim.Adam)
    state = engine.run(data, max_steps=4)
    assert state.batch is data[0] and next(iter(state.optimizers[0].state.values()))["step"] == 1


def test_a_rewind_starts_a_new_run_and_sets_the_later_checkpoints_aside():
    def run(steps, **options):
        sink = Recorder()
        engine, model = weight_engine(Checkpoint("run", Every(steps=1), **options), EventBus(sink), Seed(0))
        with warnings.catch_warnings(action="ignore"):
            engine.run([gradients(1)], max_steps=steps)
        return sink.messages[0], model.w.item()

    first, _ = run(4)
    assert run(5)[0].values["run_id"] == first.values["run_id"]
    rewound, weight = run(2, resume=2)
    assert (rewound.step, weight, rewound.values["rewound_from"]) == (2, -2, first.values["run_id"])
    assert run(3)[0].values["run_id"] == rewound.values["run_id"] != first.values["run_id"]
    assert len(list(Path("run/earlier_1").iterdir())) == 3
    with pytest.raises(CheckpointError, match=r"no checkpoint of step 9. It has: 1, 2, 3"):
        run(9, resume=9)
    fresh, weight = run(1, resume=False)
    assert (fresh.values["resumed"], weight, len(list(Path("run/earlier_2").iterdir()))) == (False, -1, 3)


def test_a_save_before_the_schedule_has_stepped_is_made_again():
    def run(folder, crash):
        checkpoint = Checkpoint(folder)
        engine, model = weight_engine(checkpoint)
        engine.attach(Schedule(torch.optim.lr_scheduler.ExponentialLR(engine.state.optimizers[0], 0.5)))
        engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=1), lambda: checkpoint.save())
        engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=2), lambda: 1 / (not crash))
        engine.run([gradients(1)] * 3)
        return model.w.item()

    with pytest.raises(ZeroDivisionError):
        run("run", crash=True)
    assert run("run", crash=False) == -1.75


def test_a_rate_left_by_a_schedule_that_is_gone_is_warned_of():
    weight_engine(Checkpoint("run"), WarmupCosine())[0].run([gradients(1)], max_steps=3)
    with pytest.warns(UserWarning, match="rate of 0.0 came from a schedule"):
        weight_engine(Checkpoint("run"))[0].run([gradients(1)], max_steps=4)
    assert weight_engine(Checkpoint("run", leave_out="lr"))[0].run([gradients(1)], max_steps=5).metrics["train/lr"] == 1


def test_a_changed_scheduler_is_warned_of():
    def run(steps):
        engine, _ = weight_engine(Checkpoint("run"))
        engine.attach(Schedule(torch.optim.lr_scheduler.CosineAnnealingLR(engine.state.optimizers[0], steps)))
        engine.run([gradients(1)], max_steps=steps)

    run(2)
    with pytest.warns(UserWarning, match="T_max changed"):
        run(4)


def test_what_was_unfrozen_stays_so():
    def run(folder, epochs):
        engine, model = token_engine(Checkpoint(folder), Seed(0), dropout=0.5)
        model[0].requires_grad_(False), model[2].eval()
        engine.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: model.requires_grad_().train())
        engine.run(batched(token_samples(4), 2), max_epochs=epochs)
        return model

    run("stopped", 3)
    assert_same(run("stopped", 4), run("straight", 4))


def test_an_end_that_the_user_asks_for_is_final():
    for _ in range(2):
        engine, _ = weight_engine(Checkpoint("run"))
        engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=2), lambda engine: engine.request_end(reason="enough"))
        assert engine.run([gradients(1)] * 5).step == 2
