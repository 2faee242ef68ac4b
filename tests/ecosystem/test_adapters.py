"""peft's LoRA with `save_frozen=False`, and a Llama that `AutoTrainer` must recompute."""

from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from camshaft import AutoTrainer, CheckpointError, DeviceConfig, Engine, TrainStep, load_model
from camshaft.handlers import EMA, Checkpoint, Materialize, Recompute, Seed
from tests.support import assert_same, stop_at

pytestmark = pytest.mark.filterwarnings("error::UserWarning:camshaft")

TOKENS = torch.randint(2000, (4, 4, 64), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": each, "labels": each} for each in TOKENS]


def llama(seed=0, vocabulary=2000):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 6, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=vocabulary, **sizes, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


def adapted(base):
    return peft.get_peft_model(base, peft.LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"]))


def quantized(seed=0):
    model = adapted(llama(seed))
    quantize_(model, Int8WeightOnlyConfig(), lambda module, name: name.endswith("up_proj"))
    return model


def on_meta(seed=0):
    llama(seed).save_pretrained("base")
    with torch.device("meta"):
        return adapted(llama())


def train(model, folder, stop=99):
    """Returns the logits of the averaged weights."""
    engine, ema = Engine(TrainStep(model, torch.optim.AdamW(model.parameters(), lr=0.01))), EMA(0.5)
    engine.attach(Seed(0), ema, Checkpoint(folder, save_frozen=False))
    engine.attach(*[Materialize(weights="base")] * next(model.parameters()).is_meta)
    stop_at(engine, stop)
    engine.run(DATA)
    with ema.applied(), torch.no_grad():
        return model.eval()(TOKENS[0]).logits


@pytest.mark.parametrize(
    "build", [lambda seed=0: adapted(llama(seed)), quantized, on_meta], ids=["plain", "int8", "meta"]
)
def test_a_lora_run_is_small_resumes_exactly_and_knows_its_base(build):
    train(model := build(), "run", stop=2)
    adapter = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    saved = [
        tensor for file in Path("run/step_00000002").glob("[mes]*.safetensors") for tensor in load_file(file).values()
    ]
    assert sum(tensor.nbytes for tensor in saved if tensor.ndim) == 4 * adapter  # with two moments and the average
    with pytest.raises(CheckpointError, match="is not the one that was trained on"):
        train(build(seed=1), "run")
    logits = train(build(), "run")
    assert_same(logits, train(build(), "straight"))
    load_model(fresh := quantized() if build is quantized else adapted(llama()), "run")
    with torch.no_grad():
        assert_same(fresh.eval()(TOKENS[0]).logits, logits)


def test_autotrainer_recomputes_a_llamas_layers():
    def trainer(gib=None):
        data = [{key: tokens % 50 for key, tokens in batch.items()} for batch in DATA]
        device = DeviceConfig(cuda_available=False, gpu_memory_gb=gib)
        made = AutoTrainer(llama(vocabulary=50), torch.optim.AdamW, data, device, verbose=False)
        made.train()
        return made

    plain = trainer()
    short = trainer(plain.plan.memory_bytes * 0.9 / 2**30)
    [layers] = [handler.layers for handler in short.handlers if isinstance(handler, Recompute)]
    assert layers == tuple(short.state.model.model.layers)
    assert_same(short.state.model, plain.state.model)
