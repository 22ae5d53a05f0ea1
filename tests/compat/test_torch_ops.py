"""Checks each of torch's private APIs that the operators use against the installed torch."""

import platform
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_rl_lite.utils.compat import torch_ops
from nemo_rl_lite.utils.compat.torch import all_threads_profiler


@pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="reads x86 flags in /proc")
def test_bf16_instructions_are_those_that_linux_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    assert torch_ops.cpu_has_bf16_instructions() == bool(flags & {"avx512_bf16", "amx_tile"})
    assert torch_ops.cpu_has_amx() == ("amx_tile" in flags)


@pytest.mark.parametrize("profiler", [torch.profiler.profile, all_threads_profiler])
def test_the_profiler_is_enabled_only_while_it_records(profiler):
    assert not torch_ops.profiler_is_enabled()
    with profiler():
        assert torch_ops.profiler_is_enabled()
    assert not torch_ops.profiler_is_enabled()


def test_the_version_changes_only_with_a_write_even_through_a_view():
    x = torch.ones(4)
    before = torch_ops.tensor_version(x)
    x.mul(2)
    assert torch_ops.tensor_version(x) == before
    x[:2].mul_(2)
    assert torch_ops.tensor_version(x) > before


def test_an_untracked_view_copies_nothing():
    x = torch.ones(6)
    view = torch_ops.untracked_view(x, (2, 3))
    assert view.shape == (2, 3)
    assert view.data_ptr() == x.data_ptr()


def test_an_untracked_view_from_a_custom_function_can_be_changed_in_place():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch_ops.untracked_view(2 * x, (2, 3))

        @staticmethod
        def backward(ctx, dy):
            return 2 * dy.flatten()

    x = torch.ones(6, requires_grad=True)
    Double.apply(x).mul_(3).sum().backward()
    assert x.grad.tolist() == [6.0] * 6


@pytest.mark.parametrize("a_dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_scaled_mm_multiplies_by_both_scales_and_then_adds_the_bias(a_dtype):
    generator = torch.Generator().manual_seed(0)
    # Small integers, so that every result is exact in bf16.
    a = torch.randint(-2, 3, (3, 16), generator=generator).float()
    b = torch.randint(-2, 3, (32, 16), generator=generator).float()
    bias = torch.arange(32, dtype=torch.bfloat16)
    scales = (torch.tensor(0.5), torch.tensor(4.0))
    result = torch_ops.scaled_mm(a.to(a_dtype), b.to(torch.float8_e4m3fn).T, *scales, bias, torch.bfloat16)
    assert result.dtype == torch.bfloat16
    assert torch.equal(result.float(), 2 * a @ b.T + bias)


@pytest.mark.parametrize("needs_bias_grad", [False, True])
def test_layer_norm_backward_matches_autograd(needs_bias_grad):
    generator = torch.Generator().manual_seed(0)
    x, dy = torch.randn(2, 3, 5, 8, generator=generator)
    weight, bias = torch.randn(2, 8, generator=generator)
    leaves = [tensor.clone().requires_grad_() for tensor in (x, weight, bias)]
    y = F.layer_norm(leaves[0], (8,), leaves[1], leaves[2], eps=0.0)
    dx, dw, db = torch.autograd.grad(y, leaves, dy)

    variance, mean = torch.var_mean(x, dim=-1, correction=0, keepdim=True)
    results = torch_ops.layer_norm_backward(dy, x, mean, variance.rsqrt(), weight, needs_bias_grad)
    torch.testing.assert_close(results, (dx, dw, db if needs_bias_grad else None))


class FlashCalls(TorchDispatchMode):
    """Records each FlashAttention call's arguments under the names in torch's schema."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if "flash_attention" in operator.name():
            names = [argument.name for argument in operator._schema.arguments]
            self.calls.append(dict(zip(names, args, strict=False)) | kwargs)
        return operator(*args, **kwargs)


@pytest.mark.parametrize(("window", "is_causal", "window_size_left"), [(None, True, -1), (5, False, 4)])
def test_flash_attention_gets_each_argument_under_its_name(window, is_causal, window_size_left):
    """The kernels need a GPU, so this runs on the meta device. tests/gpu/test_attention.py checks the values."""
    q = torch.empty(7, 4, 16, dtype=torch.bfloat16, device="meta")
    k = q.new_empty(12, 2, 16)
    v = q.new_empty(12, 2, 16)
    d_output = torch.empty_like(q)
    seqlens = torch_ops.Seqlens(q.new_empty(3, dtype=torch.int32), q.new_empty(3, dtype=torch.int32), 4, 9)
    with FlashCalls() as recorded:
        output, logsumexp = torch_ops.flash_attention_forward(q, k, v, seqlens, 0.25, window)
        gradients = torch_ops.flash_attention_backward(d_output, q, k, v, output, logsumexp, seqlens, 0.25, window)

    assert output.shape == q.shape
    assert logsumexp.dtype == torch.float32
    assert [gradient.shape for gradient in gradients] == [q.shape, k.shape, v.shape]
    tensors = {"query": q, "key": k, "value": v, "cum_seq_q": seqlens.cu_seqlens_q, "cum_seq_k": seqlens.cu_seqlens_k}
    scalars = {"max_q": 4, "max_k": 9, "dropout_p": 0.0, "scale": 0.25}
    mask = {"is_causal": is_causal, "window_size_left": window_size_left, "window_size_right": 0}
    forward, backward = recorded.calls
    for call in (forward, backward):
        assert all(call[name] is tensor for name, tensor in tensors.items())
        assert {name: call[name] for name in scalars | mask} == scalars | mask
    assert backward["grad_out"] is d_output
    assert backward["out"] is output
    assert backward["logsumexp"] is logsumexp
