"""A Llama from the meta device, sharded, exported and read back by from_pretrained."""

import peft
import torch
import torch.distributed as dist
import transformers
from huggingface_hub import snapshot_download
from torch._dynamo import lookup_backend
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from camshaft import Engine, Events, Every, Loader, TrainStep
from camshaft.cli import main
from camshaft.handlers import Checkpoint, Compile, GradientSync, Materialize, MixedPrecision, Recompute, Seed, Shard
from tests.distributed.harness import case, rank
from tests.handlers.test_materialize import everything, on_meta
from tests.handlers.test_recompute import Block, trained
from tests.support import assert_same, stop_at, token_samples

TOKENS = torch.randint(3, 31, (8, 6), generator=torch.Generator().manual_seed(0))
TEXTS = [{"input_ids": tokens, "labels": tokens} for tokens in TOKENS]


def llama(tied=False, **options):
    sizes = {"vocab_size": 31, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=tied, **options)
    return transformers.LlamaForCausalLM(config)


def distilgpt2():
    return snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"])


def engine_of(model, *handlers, **options):
    trainable = [each for each in model.parameters() if each.requires_grad]
    return Engine(TrainStep(model, torch.optim.SGD(trainable, lr=0.1, momentum=0.9), **options)).attach(*handlers)


def start(model, *handlers):
    engine = engine_of(model, *handlers)
    engine.add_event_handler(Events.STARTED, engine.request_stop)
    assert engine.run(Loader(TEXTS, 2)).step == 0
    return model


@torch.no_grad()
def logits(model):
    return model.eval()(TOKENS).logits


def on_first_rank(work):
    start(torch.nn.Linear(1, 1), GradientSync())  # which joins the ranks
    if rank() == 0:
        work()
    dist.barrier()


@case(2, tied=True, untied=False)
def a_llama_trains_resumes_and_is_read_by_from_pretrained(tied):
    def train(folder, *more, stop=9):
        model = on_meta(lambda: llama(tied, attention_dropout=0.1))
        engine = engine_of(model, Materialize(), Seed(0), Checkpoint(folder, Every(steps=9)), *more)
        stop_at(engine, stop)
        engine.run(Loader(TEXTS, 2), max_epochs=2)
        return model

    train("run", Shard(LlamaDecoderLayer), Recompute(LlamaDecoderLayer), stop=1)
    model = train("run", Shard(LlamaDecoderLayer), Recompute(LlamaDecoderLayer))
    assert_same(everything(model), everything(train("whole", GradientSync())), 1e-6)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert_same(model.model.rotary_emb.inv_freq, llama().model.rotary_emb.inv_freq)

    on_first_rank(
        lambda: (main(["export", "run", "out", "--max-shard-size", "4KB"]), model.config.save_pretrained("out"))
    )
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    assert_same(logits(model), logits(loaded))


@case(2, float32=[], bf16=["bf16"])
def lora_on_a_meta_base_trains_and_generates(precision):
    def train(sync):
        base = on_meta(llama).to(torch.bfloat16 if precision else torch.float32)  # the adapter is float32 in both
        model = peft.get_peft_model(base, peft.LoraConfig("CAUSAL_LM", r=2))
        handlers = Materialize(weights="base"), Seed(0), Recompute(LlamaDecoderLayer), *map(MixedPrecision, precision)
        engine_of(model, sync, *handlers).run(Loader(TEXTS, 2))
        return model.eval()

    on_first_rank(lambda: llama(initializer_range=0.3).save_pretrained("base"))
    model, whole = train(Shard(LlamaDecoderLayer)), train(GradientSync())
    assert_same(model, whole, 0.01 if precision else 1e-6)
    # The ranks have their own prompts, and finish at different times.
    options = {"input_ids": TOKENS[rank()][None], "max_new_tokens": 3 + 2 * rank(), "do_sample": False}
    with torch.autocast("cpu", enabled=bool(precision)):
        expected = whole.generate(**options, synced_gpus=False)
    assert_same(model.generate(**options), expected)


@case(2)
def an_encoder_and_decoder_generates():
    def build():
        torch.manual_seed(0)
        sizes = {"vocab_size": 31, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
        return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))

    model = build()
    start(model, Shard(type(model.encoder.block[0])))
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    assert_same(*(each.eval().generate(TOKENS[rank()][None], **options).logits for each in (model, build())))


@case(2, ddp=GradientSync, shard=lambda: Shard(Block))
def recomputing_in_a_compiled_model_changes_no_bit(sync):
    def run(*more):
        torch.compiler.reset()
        graphs.clear()
        return trained(sync(), Seed(1), Compile(backend=noting), *more, data=Loader(token_samples(8, torch.float32), 2))

    def noting(graph, inputs):
        graphs.append(graph.code)
        return lookup_backend("aot_eager")(graph, inputs)

    graphs = []
    assert_same(run(), run(Recompute(Block)))
    assert any("tag_activation_checkpoint" in code for code in graphs)


@case(2)
def a_compiled_llama_in_16_bits_trains_and_generates():
    def train(*more):
        torch.compiler.reset()
        model = on_meta(llama)
        handlers = Shard(LlamaDecoderLayer), Materialize(), Seed(0), MixedPrecision("bf16")
        engine_of(model, *handlers, *more, counts=lambda batch: batch["labels"][:, 1:].numel()).run(Loader(TEXTS, 2))
        return model, logits(model), model.generate(TOKENS[:1], max_new_tokens=2)

    compiled, plain = train(Compile(backend="aot_eager"), Recompute(LlamaDecoderLayer)), train()
    assert_same(compiled[0], plain[0], 1e-3)
    assert_same(compiled[1:], plain[1:], 0.01)
    assert not torch.is_autocast_enabled("cpu")
