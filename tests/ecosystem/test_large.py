"""Hugging Face models from the meta device."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from camshaft import load_model
from camshaft.handlers import Materialize, Seed
from tests.distributed.harness import as_test
from tests.ecosystem.cases_large import TOKENS, distilgpt2, llama, logits, start
from tests.handlers.test_materialize import everything, on_meta
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning:camshaft")

SIZES = {
    "vocab_size": 400,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, pad_token_id=0, tie_word_embeddings=True),
    "gpt2": lambda: transformers.GPT2Config(vocab_size=400, n_embd=64, n_layer=3, n_head=2),
    "bert": lambda: transformers.BertConfig(**SIZES),
    "mixtral": lambda: transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=8),
    "t5": lambda: transformers.T5Config(vocab_size=400, d_model=64, d_kv=32, d_ff=64, num_layers=1, num_heads=2),
}

test_on_real_ranks = as_test(["tests.ecosystem.cases_large"])


@pytest.fixture
def downloaded():
    try:
        return distilgpt2()
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")


_on_two_ranks = as_test(["tests.ecosystem.cases_distilgpt2"])


@pytest.mark.timeout(400)
def test_distilgpt2_on_two_ranks(downloaded, tmp_path_factory):
    _on_two_ranks(tmp_path_factory, 2, "the_logits_are_those_of_from_pretrained")


@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_starts_as_its_own_constructor_would_start_it(name):
    def build():
        return transformers.AutoModel.from_config(CONFIGS[name]())

    ours, theirs = everything(start(on_meta(build), Materialize())), everything(build())
    again = everything(build())
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        if torch.equal(expected, again[key]):
            assert torch.equal(ours[key], expected), key
        else:
            assert abs(ours[key].std() / expected.std() - 1) < 4 / expected.numel() ** 0.5 + 0.01, key
            assert torch.equal(ours[key].eq(0).all(-1), expected.eq(0).all(-1)), key  # the padding's row


def test_keys_may_lack_or_have_the_base_models_prefix_and_be_of_another_type():
    saved = llama(tied=True).bfloat16()
    saved.model.save_pretrained("bare", max_shard_size="3KB")
    saved.save_pretrained("headed")
    expected = transformers.LlamaForCausalLM.from_pretrained("bare", dtype=torch.float32)
    assert_same(logits(start(on_meta(lambda: llama(tied=True)), Materialize(weights="bare"))), logits(expected))
    assert_same(start(on_meta(lambda: llama(tied=True).model), Materialize(weights="headed")), expected.model)
    load_model(model := llama(tied=True), "bare")
    assert_same(model, expected)


def test_a_model_whose_keys_transformers_converts_is_warned_of_and_loads_once_saved_as_it_is():
    def build():
        return transformers.MixtralForCausalLM(CONFIGS["mixtral"]())

    (saved := build()).save_pretrained("original")
    with pytest.warns(UserWarning, match="lacks .*experts.*has no"):
        start(on_meta(build), Materialize(weights="original"))
    saved.save_pretrained("converted", save_original_format=False)
    assert_same(start(on_meta(build), Materialize(weights="converted")), saved)


def test_an_old_bert_with_a_new_head():
    transformers.BertForMaskedLM(CONFIGS["bert"]()).save_pretrained("bert")
    saved = {key: torch.randn_like(value) for key, value in load_file("bert/model.safetensors").items()}
    old = {k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v for k, v in saved.items()}
    save_file(old, "bert/model.safetensors", {"format": "pt"})
    model = on_meta(lambda: transformers.BertForSequenceClassification(CONFIGS["bert"]()))
    with pytest.warns(UserWarning, match=r"lacks bert\.pooler.*classifier\.bias.*has no cls\."):
        start(model, Materialize(weights="bert"))
    expected = transformers.BertForSequenceClassification.from_pretrained("bert")
    assert_same(model.bert.encoder, expected.bert.encoder)
    assert_same(everything(model.bert.embeddings), everything(expected.bert.embeddings))


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (lambda: peft.IA3Config("CAUSAL_LM"), "ia3_l"),
        (lambda: peft.LoraConfig("CAUSAL_LM", r=2, use_dora=True), "lora_magnitude_vector"),
    ],
)
def test_an_adapter_whose_start_is_unknown_is_named(config, name):
    llama().save_pretrained("base")
    with pytest.raises(ValueError, match=f"Nothing has given a value to .*{name}"):
        start(peft.get_peft_model(on_meta(llama), config()), Materialize(weights="base"))


def test_an_adapter_starts_by_changing_nothing_and_a_copied_head_is_loaded():
    (base := llama()).save_pretrained("base")
    config = peft.LoraConfig("CAUSAL_LM", r=2, target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"])
    model = start(peft.get_peft_model(on_meta(llama), config), Materialize(weights="base"), Seed(0))
    assert_same(logits(model), logits(base))
    model(TOKENS, labels=TOKENS).loss.backward()
    assert model.model.model.layers[0].self_attn.q_proj.lora_B["default"].weight.grad.any()
