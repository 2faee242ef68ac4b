import gc
import os

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# One thread gives the same bits in every process, and leaves a core to the next test.
os.environ["OMP_NUM_THREADS"] = "1"
for name in [name for name in os.environ if name.startswith("MLFLOW_") and "TELEMETRY" not in name]:
    del os.environ[name]

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=1000)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Only a power cut could tell, and it is most of a small save's time. Jobs that tests start do sync.
    monkeypatch.setattr(os, "fsync", os.fstat)
    torch.manual_seed(0)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all that has been imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
