"""What can be published, and the form in which the sinks get it."""

import copy
import enum
import os
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch

from camshaft.kit import warn
from camshaft.sinks.pictures import Picture, draw_matrix, is_image, is_pil_image
from camshaft.sinks.values import LARGEST_FILE, is_figure

_MOST_CELLS = 2**20  # of a matrix whose numbers are kept beside its picture
_TAKES = "numbers, text, arrays, images, figures, files (as a Path), and lists or dicts of numbers and text"


def for_sinks(name: str, value: Any) -> Any:
    """Return a value as a message holds it, or raise a TypeError that names it.

    Messages wait and sinks keep them, so all but a figure is a copy, which the user's later changes do not reach.
    """
    if type(value) in (float, int, str) or is_figure(value):
        return value
    if is_pil_image(value):
        return Picture.of_pil_image(value)
    if isinstance(value, os.PathLike):
        _check_file(name, Path(value))
        return value
    if _is_list_of_images(value):
        return Picture.of_images(np.stack([_array(name, each) for each in value]), _is_tensor(value[0]))
    if _is_array(value) and value.ndim:
        array = _array(name, value)
        if is_image(array):
            return Picture.of_images(array, _is_tensor(value))
        is_huge = array.ndim > 1 and array.size > _MOST_CELLS and array.dtype.kind in "biuf"
        return Picture(draw_matrix(array)) if is_huge else array.tolist()
    return _plain(name, value)


def showable(values: Mapping[str, Any], refused: set[str]) -> dict[str, Any]:
    """Return a handler's values for the sinks. One that cannot be shown is named once, and must not end the run."""
    shown = {}
    for name, value in values.items():
        try:
            shown[name] = for_sinks(name, value)
        except TypeError as error:
            if name not in refused:
                refused.add(name)
                warn(f"{error} It is left out of the sinks.")
    return shown


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple | set | frozenset):
        items = [_plain(name, item) for item in value]
        is_unchanged = not isinstance(value, list) and all(new is old for new, old in zip(items, value, strict=True))
        return copy.copy(value) if is_unchanged else items
    if isinstance(value, Mapping):
        return {key: _plain(name, item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        if not _is_array(value) or not value.ndim:
            return value.tolist()
        return value.detach().clone() if _is_tensor(value) else value.copy()
    if value is None or isinstance(value, Real | str | enum.Enum):
        return value
    if is_figure(value) or is_pil_image(value):
        raise TypeError(f"{name} holds a picture within a list or a dict. Publish each picture under its own name.")
    # By convention, a repr in angle brackets says that the object has no form as text.
    if isinstance(value, bytes | bytearray) or ((text := repr(value)).startswith("<") and text.endswith(">")):
        raise TypeError(
            f"{name} is of the type {type(value).__name__}, which no sink can show. publish takes {_TAKES}."
        )
    try:
        return str(value) if isinstance(value, torch.nn.Module) else copy.deepcopy(value)
    except Exception:  # it holds something such as a lock, and sinks show only its text
        return str(value)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _is_list_of_images(value: Any) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    alike = all(_is_array(each) and each.ndim == 3 and each.shape == value[0].shape for each in value)
    return alike and is_image(_array("", value[0]))


def _array(name: str, value: Any) -> np.ndarray:
    if _is_tensor(value):
        try:
            dense = value.detach().cpu().to_dense()
            value = (dense.float() if dense.is_floating_point() and dense.itemsize < 4 else dense).numpy()
        except (RuntimeError, TypeError) as error:
            raise TypeError(f"{name} is a tensor whose numbers cannot be read here: {error}") from error
    if value.dtype.kind == "c":
        raise TypeError(f"{name} holds complex numbers, which no sink can show. Publish their abs() or their parts.")
    return np.asarray(value)


def _check_file(name: str, path: Path) -> None:
    if not os.path.exists(path):
        warn(f"There is no file {path}, so only its path is published as {name}.")
    elif path.is_file() and path.stat().st_size > LARGEST_FILE:
        warn(f"{path} is over {LARGEST_FILE // 2**20} MiB, so only its path is published as {name}.")
