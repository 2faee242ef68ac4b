"""Keeping passwords and tokens out of what is written down."""

import os
import re
from collections.abc import Mapping
from typing import Any

_HIDDEN = "***"
# Greedy up to the last @, since people do leave one unescaped in a password.
_USER_INFO = re.compile(r"(?<=://)(?:[^\s/@:]*:(?!\d+/)[^\s]{0,2048}|[^\s/]{1,2048})@")
_ASSIGNED = re.compile(
    r"(?i)(\b(?:password|passwd|pwd)=|[?&;][\w-]{0,40}(?:token|secret|key|signature|sig)=)[^\s&;'\"]+"
)
_HEADER = re.compile(r"(?i)(authorization['\"]?\s?[:=]\s?['\"]?(?:bearer|basic) )[\w.~+/=-]+")
# A bare "token" at the end is no sign: pad_token and eos_token are ordinary settings.
_SECRET_WORDS = (
    r"(?:password|passwd|secret|(?:api|access|secret|private|account|master|sas|encryption)[_-]?key|access_key_id"
    r"|(?:api|access|auth|hf|hub|tracking|session|databricks|github|aws|storage|sas|bearer)[_-]?token)"
)
_SECRET_NAME = re.compile(rf"(?i)(?:{_SECRET_WORDS}|(?P<bare>(?:^|[./])token))$")
# As in the text of a dict or a dataclass: {'password': 'hunter2'}, or Config(password='hunter2').
_QUOTED = re.compile(rf"""(?i)((?:{_SECRET_WORDS}|\btoken)(?:['"]: ?|=)(['"]))(?:\\.|(?!\2)[^\\\n])+""")


def names_a_secret(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def scrub(text: str) -> str:
    """Hide credentials in URLs and headers, and the values of secret environment variables."""
    for name in os.environ:
        # Replacing a very short value would mangle ordinary text.
        if names_a_secret(name) and len(os.environ[name]) >= 6:
            text = text.replace(os.environ[name], _HIDDEN)
    text = _USER_INFO.sub(f"{_HIDDEN}@", text)
    return _HEADER.sub(rf"\1{_HIDDEN}", _ASSIGNED.sub(rf"\1{_HIDDEN}", text))


def scrub_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Scrub params or tags into JSON scalars. A nested mapping becomes dotted names."""
    clean: dict[str, Any] = {}
    for key, value in settings.items():
        name = str(key)
        secret = _SECRET_NAME.search(name)
        if secret and not secret["bare"] and not isinstance(value, bool | None):  # a number or a mapping too
            clean[name] = _HIDDEN
        elif isinstance(value, Mapping) and value:
            clean |= scrub_settings({f"{name}.{inner}": item for inner, item in value.items()})
        elif value is None or isinstance(value, int | float):
            clean[name] = value
        else:
            clean[name] = _HIDDEN if secret else scrub(_QUOTED.sub(rf"\1{_HIDDEN}", str(value)))
    return clean


def without_credentials(uri: str) -> str:
    return _ASSIGNED.sub(r"\1", _USER_INFO.sub("", uri))
