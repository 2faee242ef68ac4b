"""What a user's own handler can ask of the engine."""

import re
from contextlib import contextmanager

import pytest
import torch
from ignite.engine import Engine as StockEngine
from torch import nn

import camshaft.handlers
from camshaft import Engine, Events, Every, Handler, Loader, Phase, TrainStep, load_model, on
from camshaft.handlers import EMA, Accumulate, Checkpoint, ClipGradients, EarlyStopping, EventBus, Shard, Validate
from camshaft.kit import Claim, Scores, run_of, scored_batches, validating
from tests.support import ROOT, Recorder, Weight, from_the_docs, gradients, record, stop_at, weight_engine


def test_the_core_names_no_handler():
    source = "".join(path.read_text() for path in (ROOT / "camshaft/core").glob("*.py"))
    source = re.sub(r'^( +)Examples:\n(\1    .*\n)+(?=\1""")', "", source, flags=re.MULTILINE)
    assert not set(re.findall(r"\w+", source)) & set(camshaft.handlers.__all__)


class Wrapper(Handler):
    def __init__(self, seen, phase, name):
        super().__init__(name=name)
        self.seen, self.phase = seen, phase

    def on_attach(self, attachment):
        self.state = attachment.run.state
        attachment.wrap_passes(self.wrap, self.phase)

    def wrap(self, forward, last):
        self.seen.append((self.name, last))
        self.state.batch_contexts.callback(lambda: self.seen.append((self.name, self.state.model.w.grad.item())))
        return 2 * forward()


def test_wrappers_stack_by_phase_and_can_cover_the_backward_pass():
    seen = []
    engine, model = weight_engine(Wrapper(seen, Phase.DEFAULT, "a"), Wrapper(seen, Phase.PLACE, "b"), Accumulate(2))
    engine.run([gradients(1), gradients(3)])
    assert seen == [("b", False), ("a", False), ("a", 2), ("b", 2), ("b", True), ("a", True), ("a", 8), ("b", 8)]
    assert model.w.item() == -8


def test_a_claim_in_the_released_words_is_the_constant():
    class Sync(Handler):
        claims = ("synchronise the gradients",)

    engine, _ = weight_engine(sync := Sync())
    assert run_of(engine).claimant(Claim.SYNC_GRADIENTS) is sync
    with pytest.raises(ValueError, match="Shard and Sync conflict: both would synchronise the gradients"):
        engine.attach(Shard())


def test_a_handler_that_is_refused_or_detached_leaves_nothing_behind():
    class Refuses(Wrapper):
        claims = ClipGradients.claims

        def on_attach(self, attachment):
            super().on_attach(attachment)
            raise ValueError("not this engine")

    engine, model = weight_engine(wrapper := Wrapper([], Phase.DEFAULT, "twice"))
    with pytest.raises(ValueError, match="not this engine"):
        engine.attach(Refuses([], Phase.DEFAULT, "refuses"))
    engine.attach(clip := ClipGradients(0.1))
    for handler in (wrapper, clip):
        run_of(engine).detach(handler)
    engine.attach(ClipGradients(9.0)).run([gradients(1)])
    assert model.w.item() == -1


def test_a_request_is_taken_once():
    engine, _ = weight_engine()
    engine.add_event_handler(Events.FORWARD_STARTED(once=2), lambda: run_of(engine).ask("a picture"))
    taken = record(engine, Events.ITERATION_COMPLETED, lambda _: run_of(engine).take("a picture"))
    engine.run([gradients(1)] * 3)
    assert taken == [False, True, False]


def test_what_a_handler_publishes_reaches_the_sinks_and_other_handlers():
    class Hears(Handler):
        def on_publish(self, topic, step, values):
            self.heard = topic, step, values

    engine, _ = weight_engine(EventBus(sink := Recorder()), hears := Hears())
    engine.add_event_handler(Events.OPTIMIZER_STEPPED, lambda: run_of(engine).publish("note", {"x": 5}))
    engine.run([gradients(1)] * 2)
    assert sink.series("x", "note") == {1: 5, 2: 5} and hears.heard == ("note", 2, {"x": 5})


def test_a_checkpointer_of_the_users_own_resumes_within_an_epoch():
    class InMemory(Handler):
        saved = None

        def on_attach(self, attachment):
            attachment.need_data(position=True)

        @on(Events.RUN_ENDING)
        def save(self, engine):
            run = run_of(engine)
            InMemory.saved = run.progress(), run.id, run.state.model.w.item(), list(run.stateful())

        @on(Events.STARTED, phase=Phase.RESTORE)
        def restore(self, engine):
            if self.saved is not None:
                run_of(engine).resume(*self.saved[:2])
                engine.state.model.w.data.fill_(self.saved[2])

    ids = []
    for _ in range(2):
        engine, model = weight_engine(InMemory(), EMA())
        stop_at(engine, 2)
        engine.run([gradients(10**n) for n in range(4)])
        ids.append(run_of(engine).id)
    assert model.w.item() == -1111 and ids[0] == ids[1] and InMemory.saved[3] == ["handler/EMA"]
    with pytest.raises(RuntimeError, match=r"need_data\(position=True\)"):
        run_of(weight_engine()[0]).progress()


def test_checkpoint_saved_fires_once_each_write_is_whole():
    checkpoint = Checkpoint("run", Every(steps=2))
    engine, _ = weight_engine(checkpoint)
    seen = record(engine, Events.CHECKPOINT_SAVED, lambda _: list(checkpoint.last_saved.glob("manifest.json")))
    engine.run([gradients(1)] * 5)
    assert [path.parent.name[-1] for (path,) in seen] == ["2", "4", "5"]


def test_listeners_can_be_listed_and_surrounded():
    engine, _ = weight_engine(clip := ClipGradients(1.0))
    run, seen = run_of(engine), []

    @contextmanager
    def around(listener):
        yield
        seen.append(listener.handler)

    assert [(each.event, each.phase, each.handler) for each in run.listeners()] == [
        (Events.GRADIENTS_READY, Phase.CLIP, clip)
    ]
    with run.around_listeners(around):
        engine.run([gradients(1)])
    engine.run([gradients(1)])
    assert seen.count(clip) == 1


@pytest.mark.parametrize("kind", [Engine, StockEngine])
@pytest.mark.parametrize(
    "event", [Events.ITERATION_STARTED, Events.FORWARD_COMPLETED, Events.BACKWARD_COMPLETED, Events.ITERATION_COMPLETED]
)
def test_a_reported_value_is_averaged_over_the_window_as_a_loss_term_is(kind, event):
    engine, _ = weight_engine(Accumulate(2), EventBus(sink := Recorder(), when=Every(steps=1)), kind=kind)

    @engine.on(event)
    def report():
        engine.state.window.report("input", engine.state.batch[0].mean())
        engine.state.window.report("by_batch", engine.state.batch[0].mean().item(), count=1)

    state = engine.run([gradients(4), gradients(0, 0, 0), gradients(5, 7)])
    assert sink.series("train/input") == {1: 1, 2: 6} and sink.series("train/by_batch") == {1: 2, 2: 6}
    assert state.metrics["train/input"] == 6


def test_a_value_reported_in_a_validation_is_the_validations():
    engine, _ = weight_engine(Validate([gradients(4), gradients(0, 0, 0)], Every(steps=1)))
    event = Events.FORWARD_COMPLETED | Events.VALIDATION_FORWARD_COMPLETED
    engine.add_event_handler(event, lambda: engine.state.window.report("input", engine.state.batch[0].mean()))
    metrics = engine.run([gradients(7)] * 2).metrics
    assert (metrics["train/input"], metrics["valid/input"]) == (7, 1)
    with pytest.raises(ValueError, match="'input' must be a scalar"):
        engine.state.window.report("input", torch.ones(2))
    with pytest.raises(ValueError, match="'loss' is the loss function's"):
        engine.state.window.report("loss", 1.0)
    with pytest.warns(UserWarning, match="no effect between windows"):
        engine.state.window.skip()


def test_the_validator_of_the_docs_drives_early_stopping_and_keep_best_across_a_resume():
    def run(stop):
        model, sink = nn.Linear(1, 1, bias=False), Recorder()
        nn.init.zeros_(model.weight)
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.05), nn.MSELoss()))
        checkpoint = Checkpoint("run", Every(steps=5), keep_best=1, score="worst_error")
        engine.attach(from_the_docs("WorstError")(), EarlyStopping("worst_error", 2), checkpoint, EventBus(sink))
        stop_at(engine, stop)
        engine.run([(torch.ones(1, 1), torch.full((1, 1), 3.0))], max_steps=100)
        assert all("worst_error" not in message.values for message in sink.of("training_step"))
        return model, sink.series("worst_error", "validation")

    (_, first), (model, second) = run(17), run(99)
    assert first | second == pytest.approx({step: abs(1 - 3 * 0.9**step) for step in (5, 10, 15, 20)}, abs=1e-6)
    load_model(model, "run", which="best")
    assert model.weight.item() == pytest.approx(3 * (1 - 0.9**10))


def test_a_users_validator_goes_through_data_with_the_average_beside_validate():
    class Largest(Handler):
        def offered_scores(self):
            return Scores(["largest"], Every(steps=2))

        @on(Events.ITERATION_COMPLETED, phase=Phase.VALIDATE)
        def validate(self, engine):
            run = run_of(engine)
            if Every(steps=2).due(run.state):
                with validating(run) as results:
                    batches = scored_batches(run, [gradients(-1), gradients(-4)])
                    results["largest"] = max(float(scored.objective) for _, scored in batches)
                run.report_validation(results)

    scores = []
    stopper = EarlyStopping("largest", should_stop=lambda step, score: scores.append((step, score)))
    engine, _ = weight_engine(Largest(), Validate([gradients(1)], Every(steps=1)), EMA(0.5, warmup=False), stopper)
    engine.run([gradients(1)] * 4)
    assert scores == [(2, 4 * 1.25), (4, 4 * 3.0625)]


def test_a_misspelt_score_is_refused_at_once_only_if_every_handler_lists_its_metrics():
    class Lists(Handler):
        reported_metrics = ("mine",)

        @on(Events.OPTIMIZER_STEPPED)
        def report(self, engine):
            engine.state.metrics["mine"] = 1.0

    class Inherits(Lists):
        pass

    def steps_until_refusal(handler):
        model = Weight()
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), nn.MSELoss()))
        with pytest.raises(ValueError, match="nothing reports"):
            engine.attach(handler, Validate([gradients(1)]), EarlyStopping("mien", 1)).run([gradients(1)])
        return engine.state.step

    assert (steps_until_refusal(Lists()), steps_until_refusal(Inherits())) == (0, 1)


@pytest.mark.parametrize("event", [Events.OPTIMIZER_STEPPED, Events.ITERATION_COMPLETED])
def test_a_value_reported_just_before_a_validation_is_the_trainings(event):
    engine, _ = weight_engine(Validate([gradients(1)], Every(steps=2)), EventBus(sink := Recorder(), when=Every(1)))
    engine.add_event_handler(event, lambda: engine.state.window.report("mine", engine.state.step))
    assert "valid/mine" not in engine.run([gradients(1)] * 3).metrics
    assert sink.series("train/mine") == {1: 1, 2: 2, 3: 3}


@pytest.mark.parametrize("options", [{"n": 2}, {"samples": 2}])
def test_a_detached_handler_no_longer_sets_the_windows_size(options):
    engine, _ = weight_engine(accumulate := Accumulate(**options))
    data = Loader([(1.0, 0.0)] * 4, 1)
    assert engine.run(data).step == 2
    run_of(engine).detach(accumulate)
    assert engine.run(data).step == 4


@pytest.mark.parametrize(
    ("ask", "values", "words"),
    [
        (lambda attachment, value: attachment.need_data(uneven=value), ("fill", "stop"), "uneven='stop' and"),
        (lambda attachment, value: attachment.need_layout(timeout=value), (5, 9), "timeout=9 and timeout=5"),
        (lambda attachment, value: attachment.add_state("teacher", value), (Weight(), Weight()), "as 'teacher'"),
    ],
)
def test_handlers_may_ask_for_the_same_thing_but_not_for_opposite_things(ask, values, words):
    class Asks(Handler):
        def __init__(self, value, name):
            super().__init__(name=name)
            self.value = value

        def on_attach(self, attachment):
            ask(attachment, self.value)

    engine, _ = weight_engine(Asks(values[0], "a"), Asks(values[0], "b"))
    with pytest.raises(ValueError, match=f"c and a conflict.*{words}"):
        engine.attach(Asks(values[1], "c"))
