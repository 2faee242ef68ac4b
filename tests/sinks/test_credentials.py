import pytest

from camshaft.common.credentials import scrub, scrub_settings, without_credentials


@pytest.mark.parametrize(
    "text",
    [
        "https://me:hunter2@host:5000/a",
        "https://hunter2@host",
        "postgresql://me:a@b/hunter2@host/db",
        "postgresql://host/db?user=me&password=hunter2",
        "https://host/file?X-Amz-Signature=hunter2&x=1",
    ],
)
def test_uris_lose_their_secrets(text):
    for clean in (scrub(text), without_credentials(text)):
        assert "hunter2" not in clean
        assert "host" in clean


@pytest.mark.parametrize("text", ["sqlite:////home/a@b/mlflow.db", "http://host:5000/a@b", "token=the a@b.c"])
def test_harmless_text_is_left_alone(text):
    assert scrub(text) == without_credentials(text) == text


def test_headers_and_the_environments_secrets_are_hidden(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "abc123xyz")
    assert scrub("bad abc123xyz {'Authorization': 'Basic bWU6'}") == "bad *** {'Authorization': 'Basic ***'}"


def test_settings_are_flattened_and_hidden_by_name():
    settings = {"hub": {"hf_token": "x", "pad_token": "<pad>"}, "max_tokens": 3}
    assert scrub_settings(settings) == {"hub.hf_token": "***", "hub.pad_token": "<pad>", "max_tokens": 3}
