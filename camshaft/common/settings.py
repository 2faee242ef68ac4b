"""Options as plain values that may be shown and saved."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import torch

from camshaft.common.credentials import names_a_secret, scrub, without_credentials

_SECRET = re.compile("password|passwd|secret|credential|api_?key|(^|_)token$", re.IGNORECASE)


def plain_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Turn options into numbers and text that may be shown and saved, and that are the same in every process.

    An option is left out if it is None, is an empty list, tuple or mapping, or has a name that suggests a secret,
    such as "password" or "api_key". Passwords and tokens are taken out of URLs. A list becomes one text, and a
    mapping the text of its keys. A function or any other object is given by its name or its class's name.

    Args:
        settings: Options by name, such as a handler's `settings()`.

    Returns:
        The remaining options by name.

    Examples:
        >>> from camshaft.kit import plain_settings
        >>> plain_settings({"betas": (0.9, 0.99), "reduce": max, "limit": None, "api_key": "1234"})
        {'betas': '0.9, 0.99', 'reduce': 'max'}
    """
    return {
        name: _plain(value)
        for name, value in settings.items()
        if value is not None
        and not _is_empty(value)
        and not (names_a_secret(name) or _SECRET.search(name.split(".")[-1]))
    }


def _is_empty(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple) and not value


def _plain(value: Any) -> Any:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool | int | float):
        return value
    if isinstance(value, list | tuple | Mapping):
        return ", ".join(str(_plain(item)) for item in value)
    is_schedule = type(value).__module__ == "camshaft.kit.every"
    if is_schedule or isinstance(value, str | PurePath | torch.device | torch.dtype):
        return scrub(without_credentials(str(value)))
    return getattr(value, "__name__", type(value).__name__)
