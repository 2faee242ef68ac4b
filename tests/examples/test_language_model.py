import json
from pathlib import Path
from pydoc_data.topics import topics

import language_model
import pytest
import torch
from text_files import read_text

from tests.distributed.harness import ROOT, torchrun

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
        [window[1] for window in map(language_model.Windows(torch.arange(200), 64).__getitem__, range(4))]
    )
    assert len(language_model.Windows(torch.arange(200), 64)) == 4 and targets[targets >= 0].tolist() == list(
        range(1, 200)
    )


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
