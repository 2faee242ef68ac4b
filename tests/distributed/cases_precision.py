"""A sharded model computes as it does under autocast alone, and its methods can be called."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, _random

from camshaft import Engine, Events, Every, Loader, TrainStep
from camshaft.handlers import EMA, Accumulate, Checkpoint, GradientSync, MixedPrecision, Shard, Validate
from camshaft.handlers.ranks.replicas import keep_generators_apart
from tests.distributed.harness import case, rank
from tests.support import assert_same, batched, record, token_engine, token_loss, token_model, token_samples, weights
from tests.two_players import gan, samples

SAMPLES = token_samples(16, torch.float32)


class Normed(nn.Module):
    """Its input holds values that 16 bits would round, and some of its weights are never used."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.body, self.norm = nn.LayerNorm(4), nn.Linear(4, 6), nn.BatchNorm1d(6)
        self.head, self.idle, self.spare = nn.Linear(6, 5), nn.Linear(2, 2), nn.Parameter(torch.ones(2, 2))
        self.last = nn.Parameter(torch.randn(5, 5))

    def forward(self, x):
        return self.head(self.norm(self.body(self.first(x + 1000)))) @ self.last


def trained(*handlers, data=SAMPLES, epochs=1, **options):
    model = Normed()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, weight_decay=0.1, **options)
    engine = Engine(TrainStep(model, optimizer, token_loss)).attach(*handlers)
    engine.run(Loader(data, 2), max_epochs=epochs)
    return engine, model


@case(2, bf16=("bf16", True), fp16=("fp16", True), once_a_window=("bf16", False))
def sharding_in_16_bits_equals_autocast_on_whole_replicas(options):
    def run(sync):
        others = MixedPrecision(options[0]), Accumulate(2), EMA(0.5), Validate(Loader(SAMPLES, 4))
        return trained(sync, *others, foreach=True)

    engine, model = run(Shard(nn.Linear, reduce_every_batch=options[1]))
    whole_engine, whole = run(GradientSync(find_unused_parameters=True))
    assert engine.state.step == 2 and isinstance(model.body.weight, DTensor)
    assert_same(model, whole, 1e-6)
    assert engine.state.metrics["valid/loss"] == pytest.approx(whole_engine.state.metrics["valid/loss"], abs=1e-5)


@case(2)
def the_types_on_the_wire_follow_the_options():
    def types(*handlers, dtype=torch.float32):
        engine, model = token_engine(*handlers, dtype=dtype)
        seen = []
        model[0].register_forward_pre_hook(lambda layer, _: seen.append(layer.weight.dtype))
        reduced = record(engine, Events.GRADIENTS_READY, lambda _: model[0].weight.grad.full_tensor())
        engine.run(Loader(token_samples(4, dtype), 2))
        assert model[0].weight.dtype == reduced[0].dtype == dtype
        return seen[0], reduced[0]

    gathered, wide = types(Shard(nn.Linear), MixedPrecision("bf16"))
    narrow = types(Shard(nn.Linear, reduce_dtype=torch.bfloat16), MixedPrecision("bf16"))[1]
    assert gathered == torch.bfloat16 and 0 < (wide - narrow).abs().max() < 0.01
    gathered, gradient = types(Shard(nn.Linear, gather_dtype=torch.float32), MixedPrecision("bf16"))
    assert gathered == torch.float32 and torch.equal(gradient, wide)
    assert types(Shard(nn.Linear), MixedPrecision("auto"))[0] == torch.float32
    assert types(Shard(nn.Linear), MixedPrecision("bf16"), dtype=torch.float64)[0] == torch.float64
    with pytest.raises(ValueError, match=r"Attach MixedPrecision\('fp16'\)"):
        types(Shard(gather_dtype=torch.float16))
    assert types(Shard(gather_dtype=torch.float16), MixedPrecision("fp16"))[0] == torch.float16


@case(2)
def no_whole_copy_waits_for_the_backward_pass():
    def held(**options):
        model, saved = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(8))), []
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), nn.MSELoss()))
        sizes = record(engine, Events.BACKWARD_STARTED, lambda _: sum(t.untyped_storage().size() for t in saved))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            engine.attach(Shard(nn.Linear, **options), MixedPrecision("bf16")).run(
                [tuple(torch.randn(2, 1, 64) + rank())]
            )
        return sizes[0] / (8 * 64 * 64 * 2)

    assert held() < 0.1 and held(gather_dtype=torch.float32) > 0.8


@case(2)
def a_unit_that_is_frozen_at_first_trains_later():
    def alternating(sync):
        engine, models = gan(sync, MixedPrecision("bf16"), dtype=torch.float32)
        engine.run(Loader(samples(16, torch.float32), 2))
        return models

    def unfreezing(sync):
        engine, model = token_engine(sync, MixedPrecision("bf16"), dtype=torch.float32)
        model[0].requires_grad_(False)
        engine.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: model.requires_grad_())
        engine.run(Loader(SAMPLES[:8], 2), max_epochs=2)
        return model

    assert_same(unfreezing(Shard(nn.Linear)), unfreezing(GradientSync()), 1e-6)
    # The critic is called twice in a pass, and its two gradients are added in 16 bits.
    assert_same(alternating(Shard(nn.Linear)), alternating(GradientSync()), 5e-3)


@case(2)
def a_run_that_sharded_its_norms_resumes_and_torchs_clipping_still_works():
    def run(sync, folder, epochs):
        model = Normed()
        del model.idle, model.spare
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5), token_loss))
        engine.add_event_handler(Events.GRADIENTS_READY, lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        engine.attach(sync, MixedPrecision("bf16"), EMA(0.5), Checkpoint(folder, Every(epochs=1)))
        engine.run(Loader(SAMPLES[:8], 2), max_epochs=epochs)
        return model

    as_released = Shard(nn.Linear, gather_dtype=torch.float32)
    as_released.settings = Shard(nn.Linear).settings
    assert isinstance(run(as_released, "run", 1).norm.weight, DTensor)
    assert_same(run(Shard(nn.Linear), "run", 2), run(GradientSync(), "whole", 2), 1e-5)


@case(2)
def a_weight_that_is_used_without_autocast_needs_float32():
    def run(**options):
        engine, model = token_engine(Shard(**options), MixedPrecision("bf16"), dtype=torch.float32)
        model[0].forward = torch.autocast("cpu", enabled=False)(model[0].forward)
        return engine.run(Loader(SAMPLES[:4], 2))

    with pytest.raises(RuntimeError, match=r"gather_dtype=torch.float32"):
        run()
    assert run(gather_dtype=torch.float32).step == 1


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.shift, self.encoder, self.decoder = (
            nn.Parameter(torch.randn(1, 4)),
            token_model(torch.float32),
            nn.Linear(5, 5),
        )

    def encode(self, x):
        return self.encoder(x) + self.shift.sum()

    def decode(self, code):
        return self.decoder(code)

    def shifted(self, x):
        return self.encode(x + self.shift)

    def size(self):
        return self.encoder[1](torch.ones(self.shift.numel())).numel()  # a layer with no weights

    def forward(self, x):
        return self.decode(self.encode(x))


@case(2, full=[], bf16=["bf16"])
def methods_work_in_and_after_a_run(precision):
    def run(sync):
        model, x = Coder(), SAMPLES[rank()][0]
        step = TrainStep(
            model,
            torch.optim.SGD(model.parameters(), lr=0.1),
            token_loss,
            forward=lambda model, batch: (model.decode(model.encode(batch[0])), batch[1]),
        )
        engine = Engine(step).attach(sync, *map(MixedPrecision, precision))
        seen = record(engine, Events.ITERATION_COMPLETED, lambda _: model.encode(x).detach().float())
        for _ in range(2):
            engine.run(Loader(SAMPLES[:8], 2))
            assert rank() or model.size() == 4  # on one rank alone
            seen += [model.shifted(x).detach().float(), model(x).detach().float()]
            assert not torch.is_autocast_enabled("cpu")
        return seen, weights(model)

    ours, theirs = run(Shard(nn.Sequential, methods=["shifted"])), run(GradientSync())
    assert_same(ours[0], theirs[0], 0.05 if precision else 1e-6)
    assert_same(ours[1], theirs[1], 0.005 if precision else 1e-6)
    with pytest.raises(RuntimeError, match=r"Shard\(methods=\['shifted'\]\)"):
        run(Shard(nn.Sequential))
    with pytest.raises(ValueError, match="Did you mean 'shifted'"):
        run(Shard(methods="shifetd"))


@case(2)
def tied_embeddings_start_a_float32_sum():
    def run(sync):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), nn.Linear(4, 5))
        model[2].weight = model[0].weight
        model[1].register_forward_pre_hook(lambda _, inputs: types.append(inputs[0].dtype))
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), F.cross_entropy))
        engine.attach(sync, MixedPrecision("bf16")).run(Loader([(n % 5, n % 3) for n in range(8)], 2))
        return model

    types = []
    model = run(Shard(nn.Linear))
    assert model[2].weight is model[0].weight and set(types) == {torch.float32}
    assert_same(model, run(GradientSync()), 0.005)


@case(2)
def equal_models_are_not_sent():
    for seed, sends in ((0, False), (rank(), True)):
        engine, model = token_engine(Shard(), seed=seed, lr=0)
        with patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
            engine.run(batched(token_samples(2, seed=rank()), 2))
        assert broadcast.called == sends
        assert_same(model, token_model())


@case(2)
def dtensor_is_told_not_to_share_the_first_ranks_generator():
    """Its tracker exists only on an accelerator, so a stand-in notes how torch makes it."""
    mesh, before = SimpleNamespace(device_type="cuda", get_coordinate=lambda: [0]), torch.manual_seed(7).get_state()
    with patch.object(_random, "OffsetBasedRNGTracker") as tracker, patch.object(_random, "_rng_tracker", None):
        keep_generators_apart(SimpleNamespace(device=torch.device("cpu")), mesh)
    tracker.assert_called_once_with(mesh, run_state_sync=False)
    assert torch.equal(torch.get_rng_state(), before)
