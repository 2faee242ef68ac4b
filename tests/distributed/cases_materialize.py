"""A model from the meta device starts and trains alike on any number of ranks."""

from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from camshaft import Alternate, Engine, Events, Every, Loader, TrainStep, load_model
from camshaft.distributed.layout import Layout
from camshaft.handlers import (
    EMA,
    Checkpoint,
    GradientSync,
    Materialize,
    MixedPrecision,
    Recompute,
    Seed,
    Shard,
    TensorParallel,
    ToDevice,
)
from camshaft.handlers.materialize import stand_ins
from camshaft.handlers.materialize.allocating import allocate
from camshaft.handlers.materialize.initializing import initialize
from camshaft.storage.weights import export
from tests.distributed.harness import case, rank, world
from tests.handlers.test_materialize import Net, engine_of, everything, on_meta, started, twin_of, unusual_init
from tests.support import assert_same, batched, plain_training, record, stop_at, token_loss, token_samples, weights

SAMPLES = token_samples(13)


def split():
    return TensorParallel({"up": ColwiseParallel(), "down": RowwiseParallel()}, 2)


def alone(model, init, seed):
    """What one process draws."""
    run = SimpleNamespace(modules=[model], state=SimpleNamespace(device=torch.device("cpu"), layout=Layout()))
    initialize(run, allocate(model.modules(), run.state.device, run.state.device), init, seed)
    return everything(model)


@contextmanager
def no_weight_is_broadcast():
    with patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
        yield
    assert all(call.args[0].numel() <= 4 for call in broadcast.call_args_list)  # the saved buffer, after each step


@case(2, ddp=lambda: [GradientSync(check=True)], offload=lambda: [Shard(cpu_offload=True)], tensor=lambda: [split()])
@case(2, 3, shard=lambda: [Shard(nn.Linear)])
@case(4, hybrid=lambda: [Shard(nn.Linear, hybrid=2)], tensor_shard=lambda: [split(), Shard(nn.Linear)])
def a_meta_model_starts_and_trains_as_in_one_process(strategy):
    handlers, model = strategy(), on_meta()
    engine = engine_of(model, *handlers, Materialize(unusual_init), Seed(5), ToDevice("cpu"), EMA(0.5))
    first = record(engine, Events.STARTED, lambda _: everything(model))
    with patch.object(stand_ins, "BYTES_KEPT_WHOLE", 0), no_weight_is_broadcast():
        engine.run(Loader(SAMPLES, 2))
    assert_same(first[0], alone(on_meta(), unusual_init, 5))
    plain, size = twin_of(first[0]), 2 * engine.state.layout.data_size
    plain_training(plain, torch.optim.AdamW(plain.parameters(), lr=0.05), batched(SAMPLES, size))
    assert_same(model, plain, 1e-10)
    assert isinstance(model.up.weight, DTensor) != isinstance(handlers[0], GradientSync)
    assert model.second.weight is model.first.weight


@case(2)
def ranks_with_their_own_seeds_start_alike_and_an_init_that_differs_is_refused():
    torch.manual_seed(rank())
    values = started(on_meta(), GradientSync(), Materialize())
    torch.manual_seed(0)
    assert_same(values, started(on_meta(), Shard(), Materialize()))
    with pytest.raises(ValueError, match="initialised different weights"):
        started(on_meta(), Shard(), Materialize(lambda m: isinstance(m, nn.Linear) and m.bias.fill_(rank())))


@case(2, 3)
def a_sharded_meta_model_resumes_exports_and_loads():
    def train(folder, stop=None):
        model = on_meta().float()
        engine = engine_of(
            model, Shard(nn.Linear), Materialize(), Seed(1), MixedPrecision("bf16"), Recompute(nn.Linear)
        )
        stop_at(engine.attach(EMA(0.5), Checkpoint(folder, Every(steps=9))), stop or 9)
        engine.run(Loader(token_samples(4 * world(), torch.float32), 2), max_epochs=2)
        return model

    expected = everything(train("straight"))
    train("stopped", 1)
    assert_same(everything(model := train("stopped")), expected)

    load_model(scored := Net().float(), "stopped")
    export(Path("stopped"), Path(f"shards{rank()}"), max_shard_size=100)
    export(Path("stopped"), Path(f"{rank()}.safetensors"))
    for source in ("stopped", f"shards{rank()}", f"{rank()}.safetensors"):
        values = started(on_meta().float(), Shard(), Materialize(weights=source))
        assert_same({key: values[key] for key in weights(scored)}, scored)
        load_model(model, "stopped", weights="raw")
        model(torch.ones(1, 4))  # which leaves a part of the model gathered
        load_model(model, source)
        assert_same(model, scored)
        scored.noise = model.noise
        assert_same(model(torch.ones(1, 4)), torch.autocast("cpu")(scored)(torch.ones(1, 4)), 0.02)


@case(2)
def a_resume_keeps_a_shard_of_zeros():
    def train(epochs, init=None):
        model = on_meta()
        model.up.bias.requires_grad_(False)
        engine_of(model, Shard(), Materialize(init), Checkpoint("run")).run(Loader(SAMPLES[:4], 2), max_epochs=epochs)
        return weights(model)["up.bias"]

    assert not train(1, lambda module: isinstance(module, Net) and module.up.bias.zero_()).any()
    with pytest.warns(UserWarning, match="Materialize.init was") if rank() == 0 else nullcontext():
        assert not train(2).any()


@case(2)
def the_models_of_an_alternate_are_each_sharded_and_filled():
    def train(sync):
        models = {"a": on_meta(), "b": on_meta()}
        steps = {name: TrainStep(m, torch.optim.Adagrad(m.parameters()), token_loss) for name, m in models.items()}
        return Engine(Alternate(steps)).attach(sync, Materialize(), Seed(0)).run(Loader(SAMPLES, 2)).model

    assert_same(train(Shard(nn.Linear)), train(GradientSync()), 1e-10)


@case(2, ddp=GradientSync, shard=lambda: Shard(nn.Linear))
def a_start_that_fails_can_be_tried_again(strategy):
    failures = [KeyError("once")]

    def init(module):
        if failures:
            raise failures.pop()

    model, expected = on_meta(), on_meta()
    engine = engine_of(model, strategy(), Materialize(init), Seed(0))
    with pytest.raises(KeyError, match="once"):
        engine.run(Loader(SAMPLES, 2))
    assert all(each.is_meta for each in model.parameters())
    engine.run(Loader(SAMPLES, 2))
    engine_of(expected, strategy(), Materialize(), Seed(0)).run(Loader(SAMPLES, 2))
    assert_same(model, expected)
