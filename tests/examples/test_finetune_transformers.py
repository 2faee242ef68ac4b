import json
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import finetune_transformers as example
import pytest
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

from camshaft.cli import main
from tests.support import assert_same

TEXT = "\n\n".join(topics.values())[:8000]


@pytest.mark.filterwarnings("error::UserWarning:camshaft")
def test_a_small_model_of_the_same_class_learns_resumes_and_loads_with_from_pretrained():
    learner = ByteLevelBPETokenizer()
    learner.train_from_iterator([TEXT], vocab_size=300, special_tokens=["<end>"], show_progress=False)
    learner.save("tokenizer.json")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file="tokenizer.json", eos_token="<end>")
    tokenizer.save_pretrained("small")
    config = transformers.GPT2Config(vocab_size=300, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained("small")
    Path("text").write_text(TEXT, encoding="utf-8")
    for steps in ("3", "6"):
        example.main(["--model", "small", "--text", "text", "--steps", steps, "--out", "run"])

    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    losses = {line["step"]: line["valid/loss"] for line in lines if line["topic"] == "validation"}
    assert list(losses) == [0, 3, 6] and losses[6] < losses[0]
    model, sequences = (
        transformers.AutoModelForCausalLM.from_pretrained("run/pretrained"),
        example.tokenize(TEXT, tokenizer),
    )
    held_out = sequences[-(len(sequences) // 10) :]
    with torch.no_grad():  # unpadded, one at a time, with the model's own loss
        total = sum(model(tokens[None], labels=tokens[None]).loss * (len(tokens) - 1) for tokens in held_out)
    assert len(set(map(len, held_out))) > 1
    assert total / sum(len(tokens) - 1 for tokens in held_out) == pytest.approx(losses[6], abs=1e-5)

    assert main(["export", "run", "exported/model.safetensors"]) == 0
    shutil.copy("small/config.json", "exported")
    assert_same(transformers.AutoModelForCausalLM.from_pretrained("exported"), model)
