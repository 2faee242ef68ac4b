"""Matching a file's keys to a model's, where Hugging Face or peft names one weight in two ways."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn

from camshaft.common.models import plain_key, unwrapped

#: What peft adds to the key of a layer that it wraps or copies.
_PEFT = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
#: Older releases of transformers saved these buffers, which follow from the config.
_ONCE_SAVED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.attn\.(masked_)?bias$")


def under_own_keys(model: nn.Module, stored: Mapping[str, Any]) -> dict[str, Any]:
    """What is stored, under the model's keys where it has one. What the model says it does not need is left out."""
    model = unwrapped(model)
    base = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]
    prefix = getattr(base, "base_model_prefix", None)
    if base is model and not isinstance(prefix, str):
        return dict(stored)
    stored = {plain_key(key): value for key, value in stored.items()}
    outside = next((f"{name}." for name, module in model.named_modules() if module is base and name), "")
    prefix = f"{prefix}." if prefix else ""
    model_has_it, file_has_it = prefix[:-1] in base._modules, any(key.startswith(prefix) for key in stored)

    def names(key: str) -> Iterator[str]:
        yield key
        key = _PEFT.sub("", key).removeprefix(outside)
        keys = [key]
        if model_has_it != file_has_it:
            keys.append(key.removeprefix(prefix) if model_has_it else prefix + key)
        yield from keys
        yield from (k.removesuffix(new) + old for k in keys for new, old in _OLD_NAMES.items() if k.endswith(new))

    own = map(plain_key, model.state_dict(keep_vars=True))
    found = {key: name for key in own if (name := next((n for n in names(key) if n in stored), None))}
    needless: Collection[str] = (*_ONCE_SAVED, *(getattr(base, "_keys_to_ignore_on_load_unexpected", None) or ()))
    used = set(found.values())
    rest = [key for key in stored if key not in used and not any(re.search(each, key) for each in needless)]
    return {key: stored[name] for key, name in found.items()} | {key: stored[key] for key in rest}
