import copy
import functools
import json
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from camshaft import AutoTrainer, DeviceConfig, Engine, Every, Loader, TrainerStrategy, auto_trainer
from camshaft.auto.defaults import sample_batch
from camshaft.cli import main
from camshaft.handlers import EventBus
from camshaft.sinks import JsonlSink
from tests.support import (
    Stream,
    assert_same,
    batched,
    plain_tokens,
    plain_training,
    token_loss,
    token_model,
    token_samples,
)

SAMPLES = token_samples(12)
DATA = batched(SAMPLES, 2)


def quiet(model=None, optimizer=torch.optim.AdamW, data=DATA, **options):
    return AutoTrainer(model or token_model(), optimizer, data, **{"device": "cpu", "verbose": False, **options})


class WithLogits(nn.Sequential):
    def forward(self, x):
        return SimpleNamespace(logits=super().forward(x))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: WithLogits(*model)])
@pytest.mark.parametrize("loss", [{}, {"loss": nn.CrossEntropyLoss()}, {"loss": token_loss}])
def test_it_equals_the_same_recipe_in_plain_torch(wrap, loss):
    model, plain = token_model(), token_model()
    options = {"grad_accum_steps": 2, "grad_clip_norm": 0.2, "weight_decay": 0.5, "learning_rate": 0.01}
    trainer = quiet(wrap(model), use_warmup_cosine=False, **options, **loss)
    assert isinstance(trainer, Engine) and trainer.train(epochs=2).step == 6
    groups = [
        {"params": [plain[0].weight, plain[3].weight]},
        {"params": [plain[0].bias, plain[3].bias], "weight_decay": 0},
    ]
    plain_training(plain, torch.optim.AdamW(groups, 0.01, weight_decay=0.5), batched(SAMPLES, 4), clip=0.2, epochs=2)
    assert_same(model, plain, 1e-12)
    assert trainer.state.optimizers[0].defaults["fused"]


def test_another_task_with_frozen_parts_and_a_scheduler():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1))
    plain, data = copy.deepcopy(model), [(torch.randn(3, 2), torch.randn(3, 1))]
    halving = lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)  # noqa: E731
    trainer = quiet(model, torch.optim.SGD, data, loss=nn.MSELoss, scheduler=halving, learning_rate=0.2)
    trainer.train(max_steps=2)
    for rate in (0.2, 0.1):
        plain_training(plain, torch.optim.SGD(plain.parameters(), rate), data, loss_fn=nn.MSELoss())
    assert_same(model, plain, 1e-6)
    assert len(trainer.state.optimizers[0].param_groups[0]["params"]) == 2


def test_validation_checkpoints_mlflow_and_callbacks(capsys):
    import mlflow

    def train():
        bus = EventBus(JsonlSink("log.jsonl"))
        options = {"valid_data": DATA, "checkpoint_dir": "run", "experiment": "auto", "when": Every(steps=2)}
        return auto_trainer(
            token_model(), torch.optim.AdamW, DATA, "cpu:auto", total_steps=4, min_lr=1e-5, callbacks=[bus], **options
        ).train()

    state = train()
    assert (state.step, state.metrics["train/lr"]) == (4, 1e-5) and Path("run/step_00000004").is_dir()
    assert "SINGLE_CPU, full precision" in capsys.readouterr().err
    assert "validation" in [json.loads(line)["topic"] for line in Path("log.jsonl").read_text().splitlines()]
    client = mlflow.MlflowClient(f"sqlite:///{Path('mlflow.db').absolute()}")
    (run,) = client.search_runs([client.get_experiment_by_name("auto").experiment_id])
    assert run.data.metrics["valid/loss"] == state.metrics["valid/loss"]
    assert (run.data.params["effective_batch"], run.data.params["WarmupCosine.min_lr"]) == ("2", "1e-05")


def test_planning_disturbs_neither_the_data_nor_the_random_state():
    generator = torch.Generator()
    before = torch.get_rng_state(), generator.get_state()
    quiet(data=DataLoader(SAMPLES, 2, shuffle=True, generator=generator))
    assert torch.equal(before[0], torch.get_rng_state()) and torch.equal(before[1], generator.get_state())
    assert quiet(data=iter(DATA), total_steps=9).train(epochs=1).step == 6


def test_the_estimate_grows_with_the_context():
    model, tokens = nn.Sequential(nn.Embedding(9, 9)), torch.zeros(2, 4, dtype=torch.long)
    for data in ([(tokens, tokens)], Stream([])):
        short, long = (quiet(model, data=data, context_length=length).plan.memory_bytes for length in (2000, 4000))
        assert long / short == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize(
    "options",
    [
        {"fsdp_backward_prefetch": "BACKWARD_POST"},
        {"fsdp_limit_all_gathers": False},
        {"fsdp_use_orig_params": False},
        {"fsdp_min_num_params": 5},
        {"ddp_bucket_cap_mb": 5},
        {"warmup_steps": 3, "use_warmup_cosine": False},
        {"when": Every(steps=3)},
    ],
)
def test_no_option_is_ignored_in_silence(options):
    with pytest.warns(UserWarning, match=f"{next(iter(options))}=.* has no effect: "):
        quiet(**options)


def test_a_built_optimizer_keeps_its_rate_and_too_little_memory_is_warned_of():
    model = token_model()
    with pytest.warns(UserWarning, match="learning_rate=0.1 has no effect"):
        quiet(model, torch.optim.SGD(model.parameters()), learning_rate=0.1)
    with pytest.warns(UserWarning, match=r"may not fit: it needs about [\d.]+ KiB"):
        quiet(device=DeviceConfig(cuda_available=False, gpu_memory_gb=1e-9))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, "auto, cpu.*cpu:auto"),
        ({"device": "cuda:99"}, "not available"),
        (
            {"device": DeviceConfig(num_gpus=4, strategy=TrainerStrategy.MULTI_GPU_FSDP_FULL, cuda_available=True)},
            "not available|torchrun",
        ),
        ({"preset": "fast"}, "balanced, speed, memory_efficient, conservative"),
        ({"force_strategy": "ddp"}, "multi_gpu_ddp"),
        ({"force_strategy": TrainerStrategy.MULTI_GPU_DDP}, "torchrun"),
        ({"optimizer": "adam"}, "its class"),
    ],
)
def test_errors_at_construction_list_the_choices(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quiet(**options)


def test_doctor(capsys):
    assert main(["doctor"]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert rows["torch"] == torch.__version__ and rows["gloo"] == "available" and "cores" in rows["cpu"]


def test_planning_leaves_nothing_hollow_in_a_cache():
    offset = functools.cache(lambda: torch.zeros(()))
    model = token_model()
    forward = lambda model, batch: (model(batch["x"] + offset()), batch["y"])  # noqa: E731
    options = {"forward": forward, "loss": nn.functional.cross_entropy, "use_warmup_cosine": False}
    quiet(model, torch.optim.SGD, [{"x": x, "y": y} for x, y in DATA], learning_rate=0.1, **options).train()
    assert_same(model, plain_tokens(DATA), 1e-12)


def test_off_the_main_thread_it_trains_and_saves_with_a_notice(capsys):
    trainer = AutoTrainer(token_model(), torch.optim.AdamW, batched(token_samples(4), 2), checkpoint_dir="run")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(trainer.train).result().step == 2
    assert Path("run/step_00000002").is_dir() and "Only the main thread gets signals" in capsys.readouterr().err


@pytest.mark.parametrize("batch_size", [2, 7])
def test_samples_per_step_is_the_same_run_with_any_batch_size(batch_size):
    trainer = quiet(data=Loader(SAMPLES, batch_size), samples_per_step=5, learning_rate=0.1, use_warmup_cosine=False)
    state = trainer.train(epochs=2)
    adamw = functools.partial(torch.optim.AdamW, weight_decay=0)
    assert state.step == state.total_steps == 6
    assert_same(state.model, plain_tokens(batched(SAMPLES, 5), optimizer=adamw, epochs=2), 1e-11)


def test_samples_per_step_is_refused_beside_grad_accum_steps_or_without_a_loader():
    with pytest.raises(ValueError, match="Give only one"):
        quiet(data=Loader(SAMPLES, 2), samples_per_step=4, grad_accum_steps=2)
    with pytest.raises(TypeError, match=r"needs a camshaft\.Loader, not a list"):
        quiet(samples_per_step=4)


def test_memory_is_estimated_for_the_longest_batch_that_a_rank_can_get():
    rows = [torch.zeros(length) for length in (1, 2, 9, 3, 8)]
    loader = Loader(rows, 4, lengths=list(map(len, rows)), collate_fn=nn.utils.rnn.pad_sequence)
    batch, note = sample_batch(loader, 1024, stretch=False, most=2)
    assert batch.shape == (9, 2) and "longest" in note


def test_a_function_builds_a_scheduler_for_each_optimizer():
    model = token_model()
    optimizers = [torch.optim.SGD(model[index].parameters(), lr=1.0) for index in (0, 3)]
    quiet(model, optimizers, scheduler=lambda each: torch.optim.lr_scheduler.ExponentialLR(each, 0.5)).train(
        max_steps=2
    )
    assert [each.param_groups[0]["lr"] for each in optimizers] == [0.25, 0.25]


def test_it_trains_in_a_daemon_such_as_the_worker_of_a_pool(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    trainer = quiet()
    assert "no process could be started" in str(trainer.plan) and trainer.train().step == 6
