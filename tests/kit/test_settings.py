"""Secrets among options are neither shown nor saved."""

import dataclasses

import pytest

from camshaft.common.credentials import scrub_settings
from camshaft.kit import plain_settings


@dataclasses.dataclass
class Login:
    token: str = "hunter2"
    pad_token: str = "kept"


@pytest.mark.parametrize(
    "settings",
    [
        {"password": 4242, "use_secret": True, "pad_token": "kept"},
        {"secret": {"first": "hunter2"}, "token": {"dim": "kept"}},
        {"servers": [{"password": 'it\'s "hunter2"', "user": "kept"}]},
        {"login": Login()},
    ],
)
def test_a_secret_that_is_a_number_or_inside_another_value_is_hidden(settings):
    shown = str(scrub_settings(settings))
    assert "hunter2" not in shown and "4242" not in shown and "kept" in shown


def test_a_key_among_a_handlers_options_is_not_recorded():
    assert plain_settings({"Upload.access_key": "a", "Upload.private_key": "b", "sort_key": "c"}) == {"sort_key": "c"}
