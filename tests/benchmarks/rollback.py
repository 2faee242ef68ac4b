"""What Rollback costs while nothing is wrong, and what it saves when something is."""

import contextlib
import io
import os
import time
from pathlib import Path

import language_model as example
import torch

from camshaft import Engine, Events, Every, TrainStep
from camshaft.handlers import Accumulate, Checkpoint, ClipGradients, EventBus, Rollback
from camshaft.kit import run_of
from tests.benchmarks.timing import Row, milliseconds, now


def rollback_cost(device, steps=500):
    """The time within its listeners, against the rest of the same steps. Each value spans one copy's life."""
    torch.set_num_threads(1)
    for label, handlers in {"with clipping": [ClipGradients(1.0)], "measuring the norm itself": []}.items():
        engine, batch = twenty_milliseconds(device)
        rollback, spent, marks = Rollback(), [0.0], []

        @contextlib.contextmanager
        def timed(listener, rollback=rollback, spent=spent):
            started = time.perf_counter()
            yield
            spent[0] += time.perf_counter() - started if listener.handler is rollback else 0

        def mark(engine, marks=marks, spent=spent):
            marks.append((now(device), spent[0]))

        engine.attach(rollback, *handlers).add_event_handler(Events.OPTIMIZER_STEPPED(every=100), mark)
        with run_of(engine).around_listeners(timed):
            engine.run([batch] * (steps + 100))
        whole, own = torch.tensor(marks, dtype=torch.float64).diff(dim=0).T
        note = f"step {milliseconds((whole / 100).tolist())}, of which Rollback {milliseconds((own / 100).tolist())}"
        yield Row(f"A step with Rollback / without, {label}", (whole / (whole - own)).tolist(), "<= 1.01", note)

    larger = checkpoint_bytes("with", device, Rollback(Every(steps=1), patience=1))
    yield Row("A checkpoint with both of Rollback's copies / without", [larger / checkpoint_bytes("without", device)])


def twenty_milliseconds(device):
    """The language example's model, on a smaller batch."""
    torch.manual_seed(0)
    model, rows = example.Transformer(65).to(device), torch.randint(65, (2, 65), device=device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    return Engine(TrainStep(model, optimizer, example.token_loss)), (rows[:, :-1], rows[:, 1:])


def checkpoint_bytes(folder, device, *handlers):
    engine, batch = twenty_milliseconds(device)
    checkpoint = Checkpoint(folder, Every(steps=100), keep_last=1)
    engine.attach(*handlers, checkpoint).run([batch] * 6)
    return sum(file.stat().st_size for file in checkpoint.last_saved.iterdir())


def rollback_heals(device, steps=2000):
    """The language example's recipe on the text in BENCH_TEXT, with its weights made 20 times as large at step 700."""
    torch.set_num_threads(1)
    text = Path(os.environ["BENCH_TEXT"]).read_text(encoding="utf-8")
    numbers = {character: number for number, character in enumerate(sorted(set(text)))}
    training, held_out = torch.tensor([numbers[c] for c in text]).tensor_split([len(text) * 9 // 10])

    def train(folder, *handlers, ruined):
        torch.manual_seed(0)
        model, told = example.Transformer(len(numbers)), []
        engine = Engine(TrainStep(model, example.make_optimizer(model), example.token_loss))
        handlers = [*handlers, Accumulate(samples=example.BATCH)]
        engine.attach(*handlers, *example.make_handlers(held_out, steps, Path(folder), device))
        [bus] = [each for each in run_of(engine).handlers if isinstance(each, EventBus)]
        bus.subscribe("incident", lambda message: told.append(message.values["text"]))
        if ruined:
            engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=700), lambda: blow_up(model))
        with contextlib.redirect_stdout(io.StringIO()):
            state = engine.run(example.make_loader([example.windows(training, stride=1)], None), max_steps=steps)
        return [state.metrics["valid/loss"]], " ".join(told) or "no rollback"

    healed, note = train("healed", Rollback(), ruined=True)
    yield Row("valid/loss after a blow-up, with Rollback", healed, "within 0.05 of the clean run", note)
    clean, note = train("clean", Rollback(), ruined=False)
    yield Row("valid/loss of a clean run, with Rollback", clean, "no rollback", note)
    yield Row("valid/loss after a blow-up, without Rollback", train("ruined", ruined=True)[0])


def blow_up(model):
    for parameter in model.parameters():
        parameter.data.mul_(20)
