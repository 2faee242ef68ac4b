"""GuardNonFinite on other libraries' models, and in a job whose replay fails."""

import math

import pytest
import torch

from camshaft import Engine, Every, Loader, TrainStep
from camshaft.handlers import Accumulate, Compile, GradientStats, GuardNonFinite, MixedPrecision, Recompute, Seed
from tests.distributed.harness import torchrun
from tests.handlers.planting import PLACES, Published, Trapped, engine_of, samples
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:The gradients of step")
RARE = 31


def language_model(family, attention):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(family, vocab_size=32, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).train()


def texts():
    """Padded on the left, so that attention is masked. Only sample 5 has the rare token."""
    tokens = torch.randint(1, RARE, (12, 6), generator=torch.Generator().manual_seed(0))
    tokens[5, 4], real = RARE, torch.arange(6) >= torch.arange(12)[:, None] % 3
    rows = zip(tokens, real.long(), tokens.where(real, -100), strict=True)
    return [dict(zip(("input_ids", "attention_mask", "labels"), row, strict=True)) for row in rows]


def plant(model, block, place):
    """Make the block's MLP fail on the batch that has the rare token."""
    batch = {}
    model.register_forward_pre_hook(lambda module, args, kwargs: batch.update(kwargs), with_kwargs=True)

    def spoil(module, args, output):
        is_rare = (batch["input_ids"] == RARE)[..., None]
        return output + (
            torch.where(is_rare, -1.0, 1.0).log() if place == "forward" else (output * 0 + ~is_rare).sqrt()
        )

    model.get_submodule(f"{block}.mlp").register_forward_hook(spoil)


@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.parametrize(
    ("family", "block", "attention", "features"),
    [
        ("gpt2", "transformer.h.1", "eager", ""),
        ("gpt2", "transformer.h.1", "sdpa", "its own checkpointing"),
        ("llama", "model.layers.1", "sdpa", "bf16 and Recompute"),
    ],
)
def test_a_hugging_face_model(family, block, attention, features, place):
    models = []
    for replay_mb in (0, 1):
        models.append(model := language_model(family, attention))
        plant(model, block, place)
        engine, published = Engine(TrainStep(model, torch.optim.AdamW(model.parameters()))), Published()
        if features == "its own checkpointing":
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        elif features:
            engine.attach(MixedPrecision("bf16"), Recompute(type(model.get_submodule(block))))
        engine.attach(Seed(0), Accumulate(2), GuardNonFinite(1, replay_mb=replay_mb), published)
        assert engine.run(Loader(texts(), 2)).step == 2
    assert_same(*models)
    (incident,) = published.messages
    assert (incident["place"], incident["batch"]) == (place, 3)
    assert f"the model's module '{block}.mlp'" in incident["text"] and "samples 4, 5." in incident["text"]


def test_a_frozen_weight_under_an_adapter_and_the_adapters_statistics():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(language_model("llama", "sdpa"), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    model.get_input_embeddings().weight[RARE] = math.nan
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    engine, published = Engine(TrainStep(model, optimizer)), Published("gradient_stats")
    with pytest.raises(FloatingPointError, match=r"in the weight '.*embed_tokens.weight', on rank 0, in batch 3"):
        engine.attach(GuardNonFinite(), GradientStats(Every(steps=2)), published).run(Loader(texts(), 2))
    (report,) = published.messages
    assert len(report) == 1 + 2 * 4 and all("lora_" in name and report[name] > 0 for name in report if name != "step")


def test_a_model_whose_backward_pass_is_compiled():
    engine = engine_of(Trapped(), Compile(backend="aot_eager"), GuardNonFinite())
    with pytest.raises(FloatingPointError) as raised:
        engine.run(Loader(samples(4, forward=3), 2))
    assert PLACES["forward"] in str(raised.value)


FAILING_REPLAY = """
import os
from torch import nn
from camshaft import Events, Loader
from camshaft.handlers import GuardNonFinite, Shard
from tests.handlers.planting import Trapped, engine_of, samples

for replay_mb in (0, 1):
    engine, passes = engine_of(Trapped(), Shard(nn.Linear), GuardNonFinite(1, replay_mb=replay_mb)), [1, 2]
    if os.environ["RANK"] == "1":
        engine.add_event_handler(Events.FORWARD_STARTED, lambda: passes.pop())
    print(f"steps: {engine.run(Loader(samples(8, input=7), 2)).step}", flush=True)  # one write, so that none is torn
"""


def test_a_replay_that_fails_on_one_rank_ends_the_job_and_the_remedy(tmp_path):
    (script := tmp_path / "job.py").write_text(FAILING_REPLAY)
    job = torchrun(script, timeout=200)
    assert job.returncode == 1 and job.stdout.count("steps: 1") == 2
    assert "failed on rank 1. To go on without a replay, use GuardNonFinite(replay_mb=0)" in job.stdout
