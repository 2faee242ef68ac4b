import json
from pathlib import Path

import ignite_pipeline


def test_it_learns_and_resumes():
    for epochs in ("2", "5"):
        ignite_pipeline.main(["--epochs", epochs, "--out", "run"])
    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    accuracies = {line["step"]: line["valid/accuracy"] for line in lines if line["topic"] == "validation"}
    assert list(accuracies) == [40, 80, 120, 160, 200] and accuracies[200] > 0.9
