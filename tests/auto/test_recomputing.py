"""`AutoTrainer` recomputes activations where they would not fit."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from camshaft import AutoTrainer, DeviceConfig
from camshaft.auto.hardware import GIB
from camshaft.auto.plan import make_plan
from camshaft.handlers import Recompute
from tests.auto.test_plan import adam, cards, transformer
from tests.support import assert_same


@pytest.mark.parametrize(
    ("processes", "gib", "preset", "fewer", "choice"),
    [
        (8, 80, "balanced", 5, ("MULTI_GPU_FSDP_FULL", False, False)),
        (8, 200, "balanced", 5, ("MULTI_GPU_FSDP_FULL", True, False)),
        (8, 200, "balanced", 49, ("MULTI_GPU_FSDP_FULL", False, True)),
        (8, 200, "balanced", None, ("MULTI_GPU_FSDP_FULL", False, True)),
        (8, 900, "balanced", 5, ("MULTI_GPU_FSDP_FULL", True, True)),
        (8, 900, "speed", 5, ("MULTI_GPU_FSDP_FULL", True, False)),
        (8, 900, "memory_efficient", 5, ("MULTI_GPU_FSDP_FULL", False, True)),
        (1, 40, "balanced", 5, ("SINGLE_GPU", True, False)),
    ],
)
def test_it_comes_after_sharding_and_before_offloading(processes, gib, preset, fewer, choice):
    memory = replace(adam(gib), activations=50 * GIB)
    plan = make_plan(cards(processes), memory, preset, recomputed=lambda: fewer and fewer * GIB)
    assert (plan.strategy.name, plan.recompute, plan.cpu_offload) == choice
    assert ("recomputed activations" in str(plan).splitlines()[0]) == plan.recompute


def trained(share=None, **options):
    """`share` is how much of what the plain set-up needs there is."""
    torch.manual_seed(0)
    model, tokens = transformer(16, 6, 20), torch.randint(20, (8, 64))
    gib = None if share is None else trained().plan.memory_bytes * share / 0.8 / GIB
    device = DeviceConfig(cuda_available=False, gpu_memory_gb=gib)
    trainer = AutoTrainer(model, torch.optim.AdamW, [(tokens, tokens)], device, verbose=False, **options)
    trainer.train(epochs=2)
    return trainer


def recomputed(trainer):
    return [handler.layers for handler in trainer.handlers if isinstance(handler, Recompute)]


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_blocks_are_found_and_the_result_is_the_same():
    plain, short = trained(), trained(0.6)
    assert not recomputed(plain)
    assert short.plan.fits
    assert recomputed(short) == [tuple(short.state.model[1:-1])]
    assert_same(short.state.model, plain.state.model)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_users_own_choice_of_layers_counts():
    assert trained(0.6, fsdp_transformer_layer_cls=nn.TransformerEncoderLayer).plan.recompute
    own = trained(0.6, callbacks=[Recompute(nn.TransformerEncoderLayer)])
    assert own.plan.fits
    assert recomputed(own) == [(nn.TransformerEncoderLayer,)]


def test_layers_that_save_nothing_are_not_recomputed():
    with pytest.warns(UserWarning, match="may not fit|has no effect"):
        trainer = trained(0.6, fsdp_transformer_layer_cls=nn.Embedding)
    assert not recomputed(trainer)
    assert "worth recomputing" in str(trainer.plan)
