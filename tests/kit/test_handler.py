import itertools

import pytest
import torch
from ignite.engine import Engine as StockEngine

from camshaft import Engine, Events, Every, Handler, Phase, on
from camshaft.handlers import EMA, Accumulate, ClipGradients, MixedPrecision, Schedule, Seed, Validate, WarmupCosine
from tests.support import assert_same, batched, gradients, token_engine, token_samples, weight_engine


def noting(phase, seen, name=None):
    class Note(Handler):
        @on(Events.ITERATION_COMPLETED, phase=phase)
        def note(self, engine):
            seen.append(name or phase.name)

    return Note(name=name)


@pytest.mark.parametrize("kind", [Engine, StockEngine])
def test_phases_then_names_then_plain_functions_in_attach_order(kind):
    seen = []
    engine, _ = weight_engine(kind=kind)
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: seen.append("first function"))
    for phase, name in [(Phase.REPORT, None), (Phase.DEFAULT, "b"), (Phase.PLACE, None), (Phase.DEFAULT, "a")]:
        noting(phase, seen, name).attach(engine)
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=1), lambda: seen.append("second function"))
    engine.run([gradients(1)])
    assert seen == ["PLACE", "a", "b", "first function", "second function", "REPORT"]


def test_the_order_of_the_phases():
    promised = "PLACE PARTITION DISTRIBUTE COMPILE SEED RESTORE PLAN SYNC UNSCALE NORMALIZE GUARD CLIP DEFAULT AGREE"
    promised = [*promised.split(), "VALIDATE", "DECIDE", "SAVE", "REPORT"]
    assert [phase.name for phase in Phase if phase.name in promised] == promised


def test_every_attach_order_gives_the_same_bits():
    data = batched(token_samples(8, torch.float32), 2)
    makers = [
        lambda: Accumulate(2),
        lambda: ClipGradients(0.1),
        lambda: MixedPrecision("fp16"),
        lambda: WarmupCosine(min_lr=0.01),
        lambda: EMA(0.9),
        lambda: Validate(data[:1], Every(steps=1)),
    ]
    results = []
    for order in itertools.permutations(makers):
        engine, model = token_engine(*(make() for make in order), Seed(1), dtype=torch.float32, dropout=0.2)
        results.append((model, engine.run(data).metrics["valid/loss"], engine.describe()))
        assert_same(model, results[0][0])
        assert results[-1][1:] == results[0][1:]


def test_describe():
    engine, _ = weight_engine(ClipGradients(1.0), MixedPrecision("fp16"))
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in engine.describe().splitlines()]
    assert [row[1:] for row in rows if row[0] == "GRADIENTS_READY"] == [
        ["UNSCALE", "MixedPrecision.unscale"],
        ["CLIP", "ClipGradients.clip"],
    ]


def test_conflicts():
    for make in (lambda: Accumulate(2), lambda: ClipGradients(1.0), lambda: Validate([gradients(1)])):
        with pytest.raises(ValueError, match="conflict: both would"):
            weight_engine(make(), make())
    engine, _ = weight_engine(WarmupCosine())
    with pytest.raises(ValueError, match="Schedule and WarmupCosine conflict"):
        engine.attach(Schedule(torch.optim.lr_scheduler.StepLR(engine.state.optimizers[0], 1), per="epoch"))
    with pytest.raises(TypeError, match="instances"):
        engine.attach(ClipGradients)


def test_twins_with_state_need_names():
    class Stateful(Handler):
        state_dict = load_state_dict = dict

    weight_engine(Stateful(name="a"), Stateful(name="b"))
    with pytest.raises(ValueError, match="its own name="):
        weight_engine(Stateful(), Stateful())


def test_a_mark_with_no_event_is_refused():
    with pytest.raises(TypeError, match="on needs an event"):
        on(lambda self, engine: None)


def test_a_claim_with_no_comma_after_it_is_one_claim():
    def claiming(claim):
        return type("Claims", (Handler,), {"claims": claim})()

    with pytest.raises(ValueError, match="both would draw a plot"):
        weight_engine(claiming("write a table"), claiming("draw a plot"), claiming("draw a plot"))


def test_a_handler_can_be_attached_again_once_its_event_is_registered():
    class Late(Handler):
        calls = 0

        @on("sampled")
        @on(Events.STARTED)
        def count(self, engine):
            self.calls += 1

    (engine, _), late = weight_engine(), Late()
    with pytest.raises(ValueError, match="sampled"):
        engine.attach(late)
    engine.register_events("sampled")
    engine.attach(late).run([gradients(1)])
    assert late.calls == 1
