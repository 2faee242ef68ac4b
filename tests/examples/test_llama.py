import json
from pathlib import Path
from pydoc_data.topics import topics

import llama as example
import pytest
import torch
import transformers

from tests.distributed.harness import torchrun

MANUAL = "\n".join(topics.values())
TEXTS = {"one.txt": MANUAL[:3000], "two.txt": MANUAL[-1500:]}


def losses(folder):
    lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return {line["step"]: line["valid/loss"] for line in lines if line["topic"] == "validation"}


@torch.no_grad()
def loss_of(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    one, two = (example.rows_of(text, tokenizer, name) for name, text in TEXTS.items())
    held_out = torch.cat([one[-2:], two[-1:]])
    return model(held_out, labels=held_out).loss.item()


@pytest.mark.filterwarnings("error::UserWarning:camshaft")
def test_two_ranks_pretrain_as_one_process_does_and_the_export_loads_and_is_fine_tuned():
    for name, text in TEXTS.items():
        Path(name).write_text(text, encoding="utf-8")
    options = ["--text", *TEXTS, "--weights", "3", "1", "--steps", "3", "--out"]
    job = torchrun(example.__file__, *options, "sharded")
    assert job.returncode == 0, job.stdout
    assert Path("sharded/step_00000003/model.rank_00001.safetensors").exists()
    sharded = losses("sharded")
    assert sharded[3] < sharded[0] - 0.3
    assert loss_of("sharded/pretrained") == pytest.approx(sharded[3], abs=1e-5)

    example.main([*options, "alone"])
    assert losses("alone") == pytest.approx(sharded, abs=1e-4)
    transformers.GenerationConfig(eos_token_id=[1, 7]).save_pretrained("sharded/pretrained")
    example.main(["--model", "sharded/pretrained", *options, "tuned"])
    assert transformers.GenerationConfig.from_pretrained("tuned/pretrained").eos_token_id == [1, 7]
    assert losses("tuned")[0] == pytest.approx(sharded[3], abs=1e-5)
    assert loss_of("tuned/pretrained") < sharded[3]


def test_bad_input_is_named():
    Path("short").write_text("short")
    with pytest.raises(SystemExit, match="'short' has 6 tokens"):
        example.main(["--text", "short"])
    transformers.GPT2Config().save_pretrained("other")
    with pytest.raises(SystemExit, match="is a gpt2 model"):
        example.main(["--model", "other"])
