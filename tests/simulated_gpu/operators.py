"""Gives each of torch's operators a CUDA kernel, which checks devices, runs the CPU's kernel and counts the launch."""

import functools
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map

from tests.simulated_gpu import IS_DRY, cost, stand_ins
from tests.simulated_gpu.ledger import LEDGER

GPU = torch.device("cuda:0")
_HOST = torch.device("meta" if IS_DRY else "cpu")
# CUDA has one kernel for each of these, where the CPU runs several others.
_ALSO = ("copy_", "_foreach_copy_", "_chunk_cat.out", "split_with_sizes_copy.out", "_grouped_mm")
_ALSO += ("convolution", "convolution_backward")
_LEFT_OUT = ("_fused_sdp_choice",)  # so SDPA takes its plain path
# The host needs their result, or its size.
_WAITING = ("nonzero", "_local_scalar_dense", "equal", "masked_select", "_unique2", "unique_consecutive", "bincount")
_INDEXING = ("index", "index_put_", "_index_put_impl_")  # they take indices on the host, and copy them
_TAKE_NUMBERS = ("add", "sub", "mul", "div")  # in place of a tensor

_library = torch.library.Library("aten", "IMPL")
_shapes = {}
_offsets = {}  # by address. A dry run has no values, but attention's cost depends on these


def _check_storage(tensor):
    if tensor.is_cuda and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RuntimeError("a kernel was given freed storage")


def on_host(value):
    """The same memory as a CPU tensor or, in a dry run, the same shape as a meta tensor."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return _HOST
    if not isinstance(value, torch.Tensor):
        return value
    _check_storage(value)
    if IS_DRY or not value.numel():
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_HOST)
    return torch.ops.simulated_gpu.on_host(value) if value.is_cuda else value


def _on_device(value):
    if not isinstance(value, torch.Tensor):
        return value
    result = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=GPU)
    if not IS_DRY:
        on_host(result).copy_(value)
    return result


def tensors_in(values):
    if isinstance(values, torch.Tensor):
        return [values]
    if isinstance(values, dict):
        values = list(values.values())
    return [tensor for value in values for tensor in tensors_in(value)] if isinstance(values, list | tuple) else []


def _copy(target, source, non_blocking=False):
    LEDGER.launch("copy_", [source], [target], cost.of_kernel(cost.size(source) + cost.size(target)))
    if target.device != source.device and target.numel() and not non_blocking:
        LEDGER.wait(f"a copy to the {target.device.type}")
    if not IS_DRY:
        on_host(target).copy_(on_host(source))
    elif target.is_cpu and target.numel() < 1 << 16:  # a large one is left untouched, so that it takes no memory
        target.fill_(1)
    elif source.is_cpu and source.dtype == torch.int32:
        _offsets[target.data_ptr()] = source.clone()
    return target


def _flash_cost(name, arguments, options, tensors):
    is_forward = name.endswith("forward")
    q, k = arguments[:2] if is_forward else arguments[1:3]
    ends = arguments[3:5] if is_forward else arguments[6:8]
    ends = [_offsets[offsets.data_ptr()] if IS_DRY else on_host(offsets) for offsets in ends]
    if not is_forward:
        torch.empty(stand_ins.flash_backward_scratch(q, k, len(ends[0]) - 1), dtype=torch.uint8, device=GPU)
    pairs = stand_ins.visible_pairs(*ends, options.get("window_size_left"))
    flops = (4 if is_forward else 10) * pairs * q.shape[1] * q.shape[2]
    return cost.of_kernel(sum(map(cost.size, tensors)), flops, cost.FLASH_FLOPS)


def _check_devices(operator, name, arguments, tensors):
    strays = any(not tensor.is_cuda and tensor.dim() for tensor in tensors)
    if strays and not (name in _INDEXING and arguments[0].is_cuda):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
    masks = name in _INDEXING and any(index.dtype == torch.bool for index in tensors_in(arguments[1]))
    if strays or masks or name in _WAITING:
        LEDGER.wait(name)


@functools.cache
def _parameters(operator):
    return [
        SimpleNamespace(
            name=p.name, is_tensor=str(p.type) == "Tensor", is_written=p.alias_info and p.alias_info.is_write
        )
        for p in operator._schema.arguments
    ]


def _with_numbers_wrapped(operator, arguments):
    """A kernel in Python gets a plain number where the caller gave one for a tensor."""
    return [
        torch.tensor(value, dtype=torch.result_type(*arguments[:2]))
        if type(value) in (int, float, bool) and parameter.is_tensor
        else value
        for value, parameter in zip(arguments, _parameters(operator), strict=False)
    ]


def _written(operator, arguments, options):
    given = dict(zip((parameter.name for parameter in _parameters(operator)), arguments, strict=False)) | options
    return [given[p.name] for p in _parameters(operator) if p.is_written and p.name in given]


def _signature(value):
    """Returns all that a dry kernel's result depends on."""
    if isinstance(value, torch.Tensor):
        _check_storage(value)
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _compute(operator, arguments, options):
    """Runs the kernel on the host. Returns its result, and the arguments that it wrote."""
    host_arguments, host_options = tree_map(on_host, (arguments, options))
    result = None
    if operator._schema.returns or not IS_DRY:
        result = stand_ins.STAND_INS.get(operator, operator)(*host_arguments, **host_options)
    return result, _written(operator, host_arguments, host_options)


def _compute_shapes(operator, arguments, options):
    """Meta kernels are slow, and every layer asks them the same."""
    key = operator, _signature(arguments), _signature(list(options.items()))
    if key not in _shapes:
        _shapes[key] = _compute(operator, arguments, options)
    return _shapes[key]


def _run(operator, /, *arguments, **options):
    name, returns = operator._schema.name.removeprefix("aten::"), operator._schema.returns
    read = tensors_in((arguments, {key: value for key, value in options.items() if key != "out"}))
    _check_devices(operator, name, arguments, tensors_in((arguments, options)))
    if IS_DRY and name == "_local_scalar_dense":
        return torch.ones((), dtype=arguments[0].dtype).item()
    if name.rstrip("_") not in _TAKE_NUMBERS:
        arguments = _with_numbers_wrapped(operator, arguments)

    result, host_written = (_compute_shapes if IS_DRY else _compute)(operator, arguments, options)
    written = _written(operator, arguments, options)
    for tensor, host_tensor in zip(tensors_in(written), tensors_in(host_written), strict=True):
        if tensor.shape != host_tensor.shape:  # an empty `out`
            on_host(tensor.resize_(host_tensor.shape)).copy_(host_tensor)
    if written and returns and returns[0].alias_info:
        result = written[0] if len(returns) == 1 else tuple(written)
    else:
        result = tree_map(_on_device, result)
        written.append(result)

    written = tensors_in(written)
    if name in ("fill_", "zero_"):
        read = []
    elif name == "_foreach_copy_":
        read = list(arguments[1])
    price = _flash_cost if name.startswith("_flash_attention") else cost.of_operator
    LEDGER.launch(name, read, written, price(name, arguments, options, read + written))
    return result


def install():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        base, _, overload = name.partition(".")
        if namespace != "aten" or base in _LEFT_OUT or has_kernel(full_name, "CUDA"):
            continue
        operator = getattr(getattr(torch.ops.aten, base), overload or "default", None)
        if has_kernel(full_name, "CPU") or name in _ALSO or operator in stand_ins.STAND_INS:
            _library.impl(name, _copy if name == "copy_" else functools.partial(_run, operator), "CUDA")
