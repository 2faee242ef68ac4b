import pytest
import torch
from torch import nn

from camshaft import TrainerStrategy as Strategy
from camshaft import TrainStep
from camshaft.auto.defaults import forward_for
from camshaft.auto.hardware import GIB, Hardware
from camshaft.auto.memory import Memory, estimate
from camshaft.auto.plan import make_plan
from camshaft.handlers.ranks.units import shard_units


def cards(processes=8, local=None, bf16=True, visible=None):
    return Hardware("cuda", 80 * GIB, processes, local or processes, visible or local or processes, bf16)


def adam(gib):
    return Memory(*(int(share * gib * GIB) for share in (0.25, 0.25, 0.5, 0, 0.001)))


@pytest.mark.parametrize(
    ("hardware", "gib", "preset", "strategy", "offload", "precision"),
    [
        (Hardware("cpu", 16 * GIB), 1, "balanced", "SINGLE_CPU", False, None),
        (Hardware("cpu", 16 * GIB, 2, 2), 1, "speed", "MULTI_GPU_DDP", False, None),
        (Hardware("mps", 16 * GIB), 1, "balanced", "SINGLE_GPU", False, "fp16"),
        (cards(1, visible=8), 1, "balanced", "SINGLE_GPU", False, "bf16"),
        (cards(), 60, "balanced", "MULTI_GPU_DDP", False, "bf16"),
        (cards(), 70, "balanced", "MULTI_GPU_FSDP_FULL", False, "bf16"),
        (cards(), 70, "speed", "MULTI_GPU_DDP", False, "bf16"),
        (cards(), 60, "conservative", "MULTI_GPU_FSDP_FULL", False, "bf16"),
        (cards(32, 8), 400, "balanced", "MULTI_GPU_FSDP_HYBRID", False, "bf16"),
        (cards(32, 8), 900, "balanced", "MULTI_GPU_FSDP_FULL", False, "bf16"),
        (cards(), 900, "balanced", "MULTI_GPU_FSDP_FULL", True, "bf16"),
        (cards(), 900, "speed", "MULTI_GPU_FSDP_FULL", False, "bf16"),
        (cards(), 1, "memory_efficient", "MULTI_GPU_FSDP_FULL", True, "bf16"),
        (cards(bf16=False), 1, "balanced", "MULTI_GPU_DDP", False, "fp16"),
        (cards(bf16=False), 1, "conservative", "MULTI_GPU_DDP", False, None),
    ],
)
def test_the_table(hardware, gib, preset, strategy, offload, precision):
    plan = make_plan(hardware, adam(gib), preset)
    assert (plan.strategy.name, plan.cpu_offload, plan.precision) == (strategy, offload, precision)
    assert plan.guard_non_finite == (preset == "conservative")
    assert plan.fits == ((gib, preset) != (900, "speed"))


def test_idle_gpus_get_the_command_that_uses_them():
    assert "torchrun --nproc-per-node 8" in str(make_plan(cards(1, visible=8), adam(1)))
    assert "torchrun" not in str(make_plan(cards(), adam(1)))


def test_sizes_are_written_in_a_unit_that_shows_them():
    plan = make_plan(cards(1), Memory(20, 1536, 3 * 2**20, 2 * GIB))
    assert "weights 20 B, gradients 1.5 KiB, optimizer 3.0 MiB, activations 2.0 GiB" in str(plan)


def test_a_forced_strategy():
    assert make_plan(cards(), adam(1), forced=Strategy.MULTI_GPU_FSDP_HYBRID).strategy == Strategy.MULTI_GPU_FSDP_HYBRID
    with pytest.raises(ValueError, match=r"torchrun.*SINGLE_GPU"):
        make_plan(cards(1), adam(1), forced=Strategy.MULTI_GPU_DDP)


def transformer(width, layers, vocabulary):
    blocks = [nn.TransformerEncoderLayer(width, 8, 4 * width, 0, batch_first=True) for _ in range(layers)]
    return nn.Sequential(nn.Embedding(vocabulary, width), *blocks, nn.Linear(width, vocabulary))


def estimated(model, optimizer, batch, loss_fn=None, **options):
    loss_fn = loss_fn or nn.CrossEntropyLoss()
    step = TrainStep(model, optimizer, loss_fn, forward=forward_for(loss_fn))
    options = {"autocast": None, "gradients_persist": False, **options}
    return step, estimate(step, batch, units=shard_units(model, None, 10**8), **options)


def test_a_7b_model_with_adamw_on_80_gib_cards_is_sharded():
    with torch.device("meta"):
        model = transformer(4096, 33, 32000)
    tokens = torch.zeros(1, 1024, dtype=torch.long)
    _, memory = estimated(model, torch.optim.AdamW(model.parameters()), (tokens, tokens), autocast=torch.bfloat16)
    assert 6.8e9 < memory.weights / 4 < 7.2e9 and memory.optimizer == 2 * memory.weights and not memory.notes
    plan = make_plan(cards(), memory)
    assert (plan.strategy, plan.fits) == (Strategy.MULTI_GPU_FSDP_FULL, True)


def three_models(scale=1):
    tokens = torch.randint(500, (8, 64 * scale))
    convolutions = [part for _ in range(4) for part in (nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())]
    mlp = nn.Sequential(*(nn.Linear(256 * scale, 256 * scale) for _ in range(8)))
    mlp[:2].requires_grad_(False)
    return {
        "transformer, AdamW": (transformer(64 * scale, 3, 500), torch.optim.AdamW, (tokens, tokens)),
        "convolutions, SGD": (
            nn.Sequential(*convolutions),
            torch.optim.SGD,
            (torch.randn(8, 16, 32 * scale, 32 * scale), torch.randint(16, (8, 32 * scale, 32 * scale))),
        ),
        "partly frozen MLP, Adam": (mlp, torch.optim.Adam, (torch.randn(32, 256 * scale), torch.randint(9, (32,)))),
    }


def estimate_over_measured(model, kind, batch):
    """Measured from the allocator's own record of two real steps."""
    step, memory = estimated(model, kind(model.parameters(), lr=1e-3, fused=True), batch)
    with torch.profiler.profile(profile_memory=True) as profiler:
        for _ in range(2):
            step.optimizers[0].zero_grad()
            step.loss_fn(*step.forward(model, batch)).backward()
            step.optimizers[0].step()
    changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = (
        torch.tensor([event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())]).cumsum(0).max()
    )
    return memory.total / (memory.weights + peak.item())


@pytest.mark.parametrize("name", list(three_models()))
def test_the_estimate_is_within_a_quarter_of_the_measured_peak(name):
    assert estimate_over_measured(*three_models()[name]) == pytest.approx(1, abs=0.25)


def test_a_model_that_cannot_be_traced_says_so_and_is_left_untouched():
    class Branching(nn.Linear):
        def forward(self, x):
            self.latest = x
            return super().forward(x) if x.sum() > 0 else x

    model = Branching(4, 4)
    _, memory = estimated(
        model, torch.optim.SGD(model.parameters(), momentum=0.9), (torch.ones(2, 4), torch.ones(2, 4))
    )
    assert "rough guess" in memory.notes[0] and memory.optimizer == memory.weights and not hasattr(model, "latest")
