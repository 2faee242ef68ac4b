"""Options as plain values that may be shown and saved."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import torch

from camshaft.common.credentials import scrub, without_credentials

_SECRET = re.compile("password|passwd|secret|credential|api_?key|(^|_)token$", re.IGNORECASE)


def plain_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return numbers and text that are the same in every process, without secrets and what is None or empty."""
    return {
        name: _plain(value)
        for name, value in settings.items()
        if value is not None and not _is_empty(value) and not _SECRET.search(name.split(".")[-1])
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
