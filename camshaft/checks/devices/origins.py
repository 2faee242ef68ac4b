"""Why a tensor is on the CPU, in the user's terms, and what to do about it."""

import inspect
import os
import site
import sysconfig
from dataclasses import dataclass
from types import FrameType
from typing import Literal

import torch
from torch import nn

from camshaft.checks.devices.report import short_site

Kind = Literal["attribute", "submodule", "field", "array", "made", "numpy", "module", "copied", "outside"]

_CAUSE_AND_FIX: dict[Kind, tuple[str, str]] = {
    "attribute": (
        "{path} is neither a parameter nor a buffer, so .to(device) leaves it on the CPU",
        "Hold it with register_buffer() or nn.Parameter, in an nn.Module that is registered too.",
    ),
    "submodule": (
        "{path} is not a registered submodule, so .to(device) leaves it on the CPU",
        "Hold it in an attribute of a module, an nn.ModuleList or an nn.ModuleDict.",
    ),
    "field": (
        "{path} is inside an object that ToDevice does not move",
        "Hold it in a dict, list, tuple or dataclass, or give its holder a .to(device) method.",
    ),
    "array": (
        "{path} is a numpy array, which ToDevice does not move",
        "If the model needs it, make it a tensor in the collate function.",
    ),
    "made": (
        "the tensor made at {site} is on the CPU",
        "Pass device=x.device there, or use x.new_zeros() and the like.",
    ),
    "numpy": (
        "the tensor made from numpy or Python values at {site} is on the CPU",
        "Use torch.as_tensor(values, device=x.device), or keep a constant in a buffer.",
    ),
    "module": (
        "the module built at {site} is on the CPU",
        "Build it in __init__, so that it moves with the model and is trained.",
    ),
    "copied": (
        "the tensor sent to the CPU at {site} is still there",
        "Leave it on the device (.to(dtype) changes only the type), or move it back with .to(x.device).",
    ),
    "outside": (
        "a tensor that neither the model nor the batch holds (a global, a class attribute or a "
        "closure's variable) is on the CPU",
        "Register it as a buffer of the model, or move it with .to(x.device).",
    ),
}

_TORCH = os.path.dirname(torch.__file__) + os.sep
_CHECKER = os.path.dirname(__file__) + os.sep
_CAMSHAFT = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
_LIBRARIES = (_TORCH, _CAMSHAFT, "<frozen", *(folder + os.sep for folder in _INSTALLED))


@dataclass(frozen=True)
class Origin:
    kind: Kind
    path: str | None = None
    site: str | None = None

    @property
    def cause(self) -> str:
        return _CAUSE_AND_FIX[self.kind][0].format(path=self.path, site=self.site)

    @property
    def fix(self) -> str:
        return _CAUSE_AND_FIX[self.kind][1]


def made_here(kind: Kind) -> Origin:
    """The origin of a tensor that the running operation puts on the CPU."""
    frame = _this_frame()
    while frame.f_back and frame.f_code.co_filename.startswith((_TORCH, _CHECKER)):
        frame = frame.f_back
    maker = frame
    for frame in _callers():
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), nn.Module):
            kind, maker = "module", frame.f_back or frame
    return Origin(kind, site=short_site(maker.f_code.co_filename, maker.f_lineno))


def users_line() -> tuple[str, int]:
    """The innermost line of the user's own code, else of a library's model, else the check's call."""
    frames = _callers()
    for skipped in _LIBRARIES, (_TORCH, _CHECKER):
        for frame in frames:
            if not frame.f_code.co_filename.startswith(skipped):
                return frame.f_code.co_filename, frame.f_lineno
    caller = frames[-1].f_back or frames[-1]
    return caller.f_code.co_filename, caller.f_lineno


def asked_by_torch() -> bool:
    frame = _this_frame()
    while frame.f_back and frame.f_code.co_filename.startswith(_CHECKER):
        frame = frame.f_back
    return frame.f_code.co_filename.startswith(_TORCH)


def _this_frame() -> FrameType:
    frame = inspect.currentframe()
    assert frame is not None and frame.f_back is not None
    return frame.f_back


def _callers() -> list[FrameType]:
    """The stack from here out to `check_devices`."""
    frames = [_this_frame()]
    while frames[-1].f_back and not (
        frames[-1].f_code.co_name == "check_devices" and frames[-1].f_code.co_filename.startswith(_CHECKER)
    ):
        frames.append(frames[-1].f_back)
    return frames
