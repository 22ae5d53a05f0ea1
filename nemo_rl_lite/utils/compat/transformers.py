"""transformers' private APIs that we use. Tested with the versions that pyproject.toml allows."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import Transpose, WeightConverter, rename_source_key, revert_weight_conversion
from transformers.masking_utils import sliding_window_causal_mask_function
from transformers.modeling_utils import _get_resolved_checkpoint_files

_SET_BY_LOADING = ("generation_config", "_weight_conversions")
_ROPE = "apply_rotary_pos_emb"


def attention_implementation(model: PreTrainedModel) -> str:
    """Returns the attention implementation in use. Its setter is public, but may ignore a request."""
    return model.config._attn_implementation


def supports_sdpa(model: PreTrainedModel) -> bool:
    """Tells whether the model has an SDPA path. The public way to find out is an error."""
    return model._supports_sdpa


def attributes_set_by_loading(model: PreTrainedModel) -> dict[str, Any]:
    """Returns what `from_pretrained` sets and `from_config` does not. Saving needs them to undo renames."""
    return {name: value for name, value in vars(model).items() if name in _SET_BY_LOADING}


def as_in_checkpoint(model: PreTrainedModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undoes the fusing and renaming of weights at load time. Only `save_pretrained` does so publicly."""
    return revert_weight_conversion(model, weights)


def match_conversions_to_files(model: PreTrainedModel, stored: dict[str, Tensor]) -> None:
    """Makes `as_in_checkpoint` give the names and shapes of the stored tensors that the model was loaded from.

    transformers counts a conversion as used if it matched any name, even of a tensor that it then ignored. And it
    never undoes a transposition that it chose by a tensor's shape.
    """
    converters = [entry for entry in model._weight_conversions if isinstance(entry, WeightConverter)]
    renamings = [entry for entry in model._weight_conversions if entry not in converters]
    weights = model.state_dict()
    unused = list(converters)
    for name, tensor in stored.items():
        loaded_name, pattern = rename_source_key(name, renamings, converters)
        for converter in [entry for entry in unused if pattern in entry.source_patterns]:
            unused.remove(converter)
            first = converter.operations[0]
            if isinstance(first, Transpose) and weights.get(loaded_name, tensor).shape != tensor.shape:
                first.check_dims = False
    model._weight_conversions = [entry for entry in model._weight_conversions if entry not in unused]


def weight_paths(name: str, revision: str | None, config: PreTrainedConfig) -> list[str]:
    """Returns the files that `from_pretrained` would read, downloaded if need be. Only it chooses them publicly."""
    paths, _ = _get_resolved_checkpoint_files(
        name,
        variant=None,
        gguf_file=None,
        use_safetensors=None,
        user_agent=None,
        is_remote_code=False,
        transformers_explicit_filename=getattr(config, "transformers_weights", None),
        download_kwargs={"revision": revision, "commit_hash": config._commit_hash},
    )
    return paths


def _captured(function: object) -> dict[str, Any]:
    """Returns the variables in a function's closure."""
    if not isinstance(function, FunctionType):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def unwrap_kernel_layer(entry: object) -> object:
    """Returns the function inside a module that the `kernels` package made of it. Only a closure holds it."""
    if isinstance(entry, nn.Module):
        return _captured(type(entry).forward).get("func")
    return entry


def torch_fallback(function: object) -> Callable[..., Any] | None:
    """Returns the PyTorch function that `use_kernel_func_from_hub_with_fallback` replaced with a kernel, if it did.

    The decorator chooses once, at import, and keeps the function only in a closure.
    """
    captured = _captured(function)
    return captured.get("torch_function") if captured.get("is_new_implementation") else None


def _mask_fingerprint(mask_function: Callable[..., Tensor]) -> list[Any]:
    """Returns a mask function's code, with the functions and numbers that it has captured."""
    fingerprint: list[Any] = [mask_function.__code__]
    for value in inspect.getclosurevars(mask_function).nonlocals.values():
        if isinstance(value, tuple):
            fingerprint += [_mask_fingerprint(part) for part in value]
        else:
            fingerprint.append(value if isinstance(value, int) else id(value))
    return fingerprint


def is_sliding_window_mask(mask_function: Callable[..., Tensor], size: int) -> bool:
    """Tells whether a mask is a causal sliding window and nothing more. Masks are closures that carry no label."""
    return _mask_fingerprint(mask_function) == _mask_fingerprint(sliding_window_causal_mask_function(size))


def rope_function(forward: Callable[..., Any]) -> Callable[..., Any] | None:
    """Returns the RoPE function that an attention's forward calls, if any. It is a global of the model's file."""
    if isinstance(forward, FunctionType) and _ROPE in forward.__code__.co_names:
        return forward.__globals__.get(_ROPE)
    return None


def with_rope_function(forward: Any, rope: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a copy of an attention's forward that calls `rope`. Setting the global would change every model."""
    names = forward.__globals__ | {_ROPE: rope}
    copy = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return functools.update_wrapper(copy, forward)
