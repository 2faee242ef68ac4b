import copy
import gc
import random
import weakref

import numpy as np
import pytest
import torch
import transformers
from ignite.engine import create_supervised_trainer
from torch import nn

from camshaft import Engine, Events, TrainStep, adopt
from camshaft.handlers import Accumulate, Compile, MixedPrecision, Recompute, ToDevice
from tests.devices import on_each_device
from tests.support import assert_same, batched, plain_training, record, token_loss, token_samples
from tests.two_players import gan, samples

BATCHES = batched(token_samples(8, torch.float32), 2)


class Block(nn.Module):
    def __init__(self, unruly=False):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.3), nn.Linear(32, 4))
        self.unruly = unruly
        if unruly:  # each pass changes the buffers that the next one reads
            nn.utils.parametrizations.spectral_norm(self.layers[0])

    def forward(self, x, *, debug=1.0):
        return x + self.layers(x * (random.random() if self.unruly else debug))


class Blocks(nn.Module):
    def __init__(self, unruly=False):
        super().__init__()
        torch.manual_seed(0)
        random.seed(0)
        self.blocks, self.head = nn.ModuleList(Block(unruly) for _ in range(2)), nn.Linear(4, 5)

    def forward(self, x):
        for block in self.blocks:
            x = block(x=x, debug=0.5)
        return self.head(x)


def engine_of(model, *handlers):
    return Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), token_loss)).attach(*handlers)


def trained(*handlers, data=BATCHES):
    engine_of(model := Blocks(), *handlers).run(data)
    return model


@pytest.mark.parametrize(
    "layers", [lambda m: Block, lambda m: [Block, nn.Linear], lambda m: m.blocks[1:], lambda m: m.blocks[0].layers]
)
def test_the_weights_buffers_and_keys_are_those_of_a_plain_loop(layers):
    plain = Blocks(unruly=True)
    plain_training(plain, torch.optim.SGD(plain.parameters(), lr=0.1), BATCHES, epochs=2)
    model = Blocks(unruly=True)
    engine = engine_of(model, Recompute(layers(model)))
    engine.run(BATCHES)
    engine.run(BATCHES)
    assert_same(model, plain)


class Stateful(nn.Module):
    """Its output depends on what `change` does to it in each pass."""

    def __init__(self, change):
        super().__init__()
        self.linear, self.change, self.calls, self.length = nn.Linear(4, 4), change, 0, 0
        self.torchs, self.pythons = torch.Generator().manual_seed(0), random.Random(0)
        self.numpys, self.legacy = np.random.default_rng(0), np.random.RandomState(0)
        self.register_buffer("unsaved", torch.ones(4), persistent=False)

    def forward(self, x, generator):
        return self.linear(x * self.change(self, generator))


def count(layer, _):
    layer.calls += 1
    return layer.calls


def replace_the_buffer(layer, _):
    layer.unsaved = layer.unsaved * 0.5
    return layer.unsaved


def fill_a_cache(layer, _):
    if not layer.length:
        layer.length, layer.unsaved = 4, torch.arange(4.0)
    return layer.unsaved


@pytest.mark.parametrize(
    "change",
    [
        count,
        replace_the_buffer,
        fill_a_cache,
        lambda layer, _: layer.unsaved.mul_(0.5).clone(),
        lambda layer, _: torch.rand(4, generator=layer.torchs),
        lambda layer, _: layer.pythons.random() + layer.numpys.random() + layer.legacy.rand(),
        lambda _, generator: torch.rand(4, generator=generator),
    ],
)
def test_the_second_pass_finds_a_layer_as_the_first_did(change):
    def run(*handlers):
        torch.manual_seed(0)
        model, generator = nn.ModuleList([Stateful(change), nn.Linear(4, 5)]), torch.Generator().manual_seed(1)

        def forward(model, batch):
            return model[1](model[0](model[0](batch[0], generator), generator=generator)), batch[1]

        step = TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.01), token_loss, forward=forward)
        Engine(step).attach(*handlers).run(BATCHES)
        return model

    ours, theirs = run(Recompute(Stateful)), run()
    assert_same(ours, theirs)
    assert ours[0].calls == theirs[0].calls and torch.equal(ours[0].unsaved, theirs[0].unsaved)


def test_what_a_layer_keeps_of_one_pass_does_not_keep_the_passes_before():
    inputs = []

    class Keeper(nn.Linear):
        def forward(self, x):
            inputs.append(weakref.ref(x.untyped_storage()))
            self.last, self.both = super().forward(x).exp(), (super().forward(x).exp(), None)
            return super().forward(x)

    model = nn.Sequential(nn.Linear(4, 4), Keeper(4, 5))
    engine_of(model, Recompute(Keeper)).run(BATCHES)
    gc.collect()
    assert inputs[0]() is None and inputs[-1]() is not None


def test_a_layer_that_changes_its_input_is_told_what_to_do():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 5)))
    engine = engine_of(model, Recompute(model[1]))
    with pytest.raises(RuntimeError, match="inplace=True, turn that off"):
        engine.run(BATCHES)
    model[1][0].inplace = False
    assert engine.run(BATCHES).step == len(BATCHES)


def test_far_less_is_kept_for_the_backward_pass():
    def kept(*handlers):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            engine = engine_of(Blocks(), *handlers)
            totals = record(engine, Events.BACKWARD_STARTED, lambda _: sum(sizes))
            engine.run(BATCHES[:1])
        return totals[0]

    assert kept(Recompute(Block)) < 0.15 * kept()


def test_with_autocast_and_windows():
    assert_same(*(trained(MixedPrecision("bf16"), Accumulate(2), *more) for more in ([], [Recompute(Block)])))


def test_a_compiled_layer_with_a_graph_break_moves_its_statistics_once():
    def run(*handlers):
        model = Blocks()
        for block in model.blocks:
            block.layers[2].register_forward_hook(torch.compiler.disable(lambda *_: None))
        engine_of(model, *handlers).run(BATCHES[:2])
        return model

    torch.compiler.reset()
    assert_same(run(Recompute(Block), Compile(backend="eager")), run())


def test_with_a_gradient_penalty_and_turns():
    def run(*handlers):
        torch.manual_seed(0)
        engine, models = gan(*handlers, penalty=0.5, dropout=0.3)
        engine.run(batched(samples(12), 3))
        return models

    assert_same(run(Recompute(nn.Sequential)), run())


def test_on_an_adopted_trainer():
    expected, model = trained(), Blocks()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    adopt(create_supervised_trainer(model, optimizer, token_loss), model, optimizer).attach(Recompute(Block)).run(
        BATCHES
    )
    assert_same(model, expected)


def test_a_copy_uses_its_own_weights():
    model = trained(Recompute(Block))
    model.zero_grad()
    twin = copy.deepcopy(model)
    twin(BATCHES[0][0]).sum().backward()
    assert twin.blocks[0].layers[0].weight.grad is not None and model.blocks[0].layers[0].weight.grad is None


def test_a_hugging_face_models_cache_is_off_only_while_it_trains():
    def run(recompute, **more):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=2, n_head=2))
        tokens = torch.randint(9, (2, 5))
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1)))
        try:
            engine.attach(*[Recompute(type(model.transformer.h[0]))] * recompute)
            engine.run([{"input_ids": tokens, "labels": tokens, **more}] * 2)
        finally:
            assert model.config.use_cache
        return model

    assert_same(run(True), run(False))
    with pytest.raises(ValueError, match="use_cache=False"):
        run(True, use_cache=True)
    assert_same(run(True, use_cache=False), run(False))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("Block", "module classes"),
        ([], "module classes"),
        (nn.Conv1d, "no Conv1d. It has: BatchNorm1d"),
        (nn.Tanh(), "no such Tanh"),
        (nn.ModuleList, "never called"),
    ],
)
def test_bad_layers_are_refused(layers, message):
    with pytest.raises((TypeError, ValueError), match=message):
        engine_of(Blocks(), Recompute(layers))


@on_each_device
def test_on_a_device_the_dropout_masks_are_drawn_again(device):
    assert_same(trained(ToDevice(device), Recompute(Block)), trained(ToDevice(device)), 1e-6)
