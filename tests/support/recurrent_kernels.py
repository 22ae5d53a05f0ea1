"""Stand-ins for fla, mamba_ssm and causal_conv1d. Each has the real signature, and refuses what the real source does.

They follow fla at commit bc3b101d, mamba at e9594ce and causal-conv1d at 0d2252d.
"""

import itertools
import math
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import torch

from nemo_rl_lite.ops.recurrence import choice
from tests.support.recurrence import plain_convolution, plain_delta_rule, plain_mamba2


def _on_host(*tensors):
    assert all(tensor.is_cuda for tensor in tensors if tensor is not None)
    return [None if tensor is None else tensor.cpu().double() for tensor in tensors]


def chunk_gated_delta_rule(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False,
    cu_seqlens=None, chunk_indices=None, **kwargs,
):  # fmt: skip
    assert len(q) == 1
    assert cu_seqlens.is_cuda
    assert cu_seqlens[-1] == q.shape[1]
    assert initial_state is None or (len(initial_state), initial_state.dtype) == (len(cu_seqlens) - 1, torch.float32)
    assert scale is None
    assert output_final_state
    assert use_qk_l2norm_in_kernel
    assert set(kwargs) <= {"chunk_size"}
    spans = [slice(*ends) for ends in itertools.pairwise(cu_seqlens.tolist())]
    counts = [math.ceil((span.stop - span.start) / kwargs.get("chunk_size", 64)) for span in spans]
    assert chunk_indices.tolist() == [[n, chunk] for n, count in enumerate(counts) for chunk in range(count)]
    *inputs, first = _on_host(q, k, v, g, beta, initial_state)
    first = [None] * len(spans) if first is None else first
    results = [plain_delta_rule(*(x[0, span] for x in inputs), state) for span, state in zip(spans, first, strict=True)]
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs)[None].to(q), torch.stack(states).to(q.device, torch.float32)


def mamba_chunk_scan_combined(
    x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None, initial_states=None, seq_idx=None, cu_seqlens=None,
    dt_softplus=False, dt_limit=(0.0, math.inf), return_final_states=False,
):  # fmt: skip
    batch, tokens, heads, width = x.shape
    assert B.shape == C.shape
    assert B.shape[:2] == (batch, tokens)
    assert heads % B.shape[2] == 0
    assert dt.shape == (batch, tokens, heads)
    assert A.shape == D.shape == (heads,)
    assert x.dtype == B.dtype == C.dtype
    assert initial_states is None or initial_states.shape == (batch, heads, width, B.shape[3])
    assert z is dt_bias is seq_idx is cu_seqlens is None
    assert not dt_softplus
    assert return_final_states
    *inputs, a, d, first = _on_host(x, dt.clamp(*dt_limit), B, C, A, D, initial_states)
    first = [None] * batch if first is None else first
    results = [plain_mamba2(*own, a, d, state) for *own, state in zip(*inputs, first, strict=True)]
    outputs, states = zip(*results, strict=True)
    return torch.stack(outputs).to(x), torch.stack(states).to(x.device, torch.float32)


def causal_conv1d_fn(
    x, weight, bias=None, seq_idx=None, initial_states=None, return_final_states=False, final_states_out=None,
    activation=None,
):  # fmt: skip
    assert x.stride(1) == 1  # the real one also takes channels first, after a copy
    assert x.shape[1] % 8 == x.stride(2) % 8 == x.stride(0) % 8 == 0
    assert 2 <= weight.shape[1] <= 4
    assert bias is None or bias.dtype == weight.dtype
    assert activation == "silu"
    assert len(x) == 1
    assert seq_idx is initial_states is None
    return plain_convolution(*_on_host(x[0].T, weight, bias)).to(x).T[None]


STAND_INS = {
    "fla.ops.gated_delta_rule": chunk_gated_delta_rule,
    "mamba_ssm.ops.triton.ssd_combined": mamba_chunk_scan_combined,
    "causal_conv1d": causal_conv1d_fn,
}


def install(monkeypatch, change=lambda function: function):
    """Makes the packages importable for one test, with each function passed through `change`."""
    monkeypatch.setattr(choice, "_checked", {})
    for path, function in STAND_INS.items():
        for name in (path.partition(".")[0], path):
            monkeypatch.setitem(sys.modules, name, module_from_spec(ModuleSpec(name, None)))
        setattr(sys.modules[path], function.__name__, change(function))
