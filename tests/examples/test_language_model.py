import json
from pathlib import Path
from pydoc_data.topics import topics

import language_model
import pytest
import torch
from text_files import read_text

from tests.distributed.harness import ROOT, torchrun
from tests.support import Recorder

TEXT = "“Café” — naïve\n\nsecond line\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_text_reads_the_same_however_it_was_saved(encoding, line_end):
    Path("text").write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert read_text(Path("text")) == TEXT


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        ("plain".encode("utf-16-le"), "no byte order mark"),
        (TEXT.encode() + b"\xff", "not valid utf-8"),
        (b"short", "at least 128"),
        (None, "No such file"),
    ],
)
def test_otherwise_the_message_names_the_cause(raw, cause):
    if raw is not None:
        Path("text").write_bytes(raw)
    with pytest.raises(SystemExit, match=cause):
        language_model.main(["--text", "text"])


def test_validation_scores_every_held_out_character_once():
    targets = torch.cat(
        [window[1] for window in map(language_model.windows(torch.arange(200), 64).__getitem__, range(4))]
    )
    assert len(language_model.windows(torch.arange(200), 64)) == 4 and targets[targets >= 0].tolist() == list(
        range(1, 200)
    )


def test_several_texts_are_mixed_by_their_weights(monkeypatch):
    Path("a").write_text("ab" * 100)
    Path("x").write_text("xyz" * 900)
    seen, loss = [], language_model.token_loss
    monkeypatch.setattr(language_model, "MLflowSink", lambda *_, **__: Recorder())
    monkeypatch.setattr(language_model, "sample", lambda *_: [])
    monkeypatch.setattr(language_model, "token_loss", lambda logits, y: seen.append(y[:, 0]) or loss(logits, y))
    language_model.main(["--text", "a", "x", "--weights", "3", "1", "--steps", "2"])
    assert [(int((first < 2).sum()), len(first)) for first in seen[:2]] == [(9, 12), (9, 12)]


@pytest.mark.parametrize(("weights", "cause"), [(["1"], "each of the 2"), (["1", "nan"], "--weights[1] is nan")])
def test_bad_weights_are_refused_by_name(weights, cause, capsys):
    Path("text").write_text("ab" * 100)
    with pytest.raises(SystemExit):
        language_model.main(["--text", "text", "--text", "text", "--weights", *weights])
    assert cause in capsys.readouterr().err


def test_it_learns_resumes_is_in_mlflow_and_is_the_same_on_two_ranks(capsys):
    import mlflow

    Path("text").write_text("\n".join(topics.values())[:5000], encoding="utf-8")
    for steps in ("10", "20"):
        language_model.main(["--text", "text", "--steps", steps, "--out", "one"])
    printed = capsys.readouterr()
    assert "resuming from" in printed.err and "mlflow ui" in printed.out and "A sample" in printed.out
    lines = [json.loads(line) for line in Path("one/metrics.jsonl").read_text().splitlines()]
    losses = {line["step"]: line["valid/loss"] for line in lines if line["topic"] == "validation"}
    assert list(losses) == [10, 20] and losses[20] < losses[10] < 4

    result = torchrun(ROOT / "examples/language_model.py", "--text", "text", "--steps", 10, "--out", "two")
    assert result.returncode == 0 and result.stdout.count("A sample") == 1, result.stdout
    client = mlflow.MlflowClient(f"sqlite:///{Path('mlflow.db').absolute()}")
    two, one = client.search_runs([client.get_experiment_by_name("language-model").experiment_id])
    assert {point.step: point.value for point in client.get_metric_history(one.info.run_id, "valid/loss")} == losses
    assert one.info.status == two.info.status == "FINISHED"
    assert two.data.metrics["valid/loss"] == pytest.approx(losses[10], abs=1e-4)
    assert (two.data.params["world_size"], two.data.params["effective_batch"]) == ("2", "12")
