"""The operators that only CUDA has, on host tensors. Each refuses what torch's CUDA source refuses."""

import itertools
import math

import torch

from tests.simulated_gpu import IS_DRY

aten = torch.ops.aten
BLAS = {"library": "cublas"}
HALVES = (torch.bfloat16, torch.float16)


def _require(holds, message):
    if not holds:
        raise RuntimeError(message)


def _check_flash(q, k, v, q_ends, k_ends):
    _require(q.dtype in HALVES and q.dtype == k.dtype == v.dtype, "FlashAttention only support fp16 and bf16")
    _require(q_ends.dtype == k_ends.dtype == torch.int32 and len(q_ends) == len(k_ends), "cu_seqlens must be int32")
    _require(q.stride(2) == k.stride(2) == v.stride(2) == 1, "Input tensor must have contiguous last dimension")
    _require(q.shape[2] % 8 == 0 and q.shape[2] <= 256, "head_size must be a multiple of 8, and at most 256")
    _require(k.shape == v.shape and k.shape[2] == q.shape[2] and q.shape[1] % k.shape[1] == 0, "shapes differ")


def visible_pairs(q_ends, k_ends, window_left):
    """How many (query, key) pairs a causal call computes."""
    total = 0
    for queries, keys in zip(q_ends.diff().tolist(), k_ends.diff().tolist(), strict=True):
        seen = torch.arange(keys - queries, keys) + 1
        total += int((seen if window_left in (None, -1) else seen.clamp(max=window_left + 1)).sum())
    return total


def _sequences(q, k, q_ends, k_ends, most_q, most_k, is_causal, scale, window_size_left=None, window_size_right=None):
    """Yields each sequence's queries and keys as slices, and its masked scores. The mask is aligned bottom-right."""
    _require((q_ends[-1], k_ends[-1]) == (len(q), len(k)), "cu_seqlens do not cover the tensors")
    _require(q_ends.diff().max() <= most_q and k_ends.diff().max() <= most_k, "a sequence is longer than max_seqlen")
    for (a, b), (c, d) in zip(itertools.pairwise(q_ends.tolist()), itertools.pairwise(k_ends.tolist()), strict=True):
        behind = torch.arange(a - b, 0)[:, None] - torch.arange(c - d, 0)
        hidden = (behind < 0) & (is_causal or window_size_right == 0)
        if window_size_left not in (None, -1):
            hidden |= behind > window_size_left
        scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]) * scale
        yield slice(a, b), slice(c, d), scores.masked_fill(hidden, -math.inf)


def _widened(q, *tensors):
    return [tensor.float().repeat_interleave(q.shape[1] // tensor.shape[1], 1) for tensor in (q, *tensors)]


def _gather_pages(k, v, k_ends, seqused_k, block_table, num_splits):
    _require(k.shape[1] % 256 == 0, "Paged KV cache block size must be divisible by 256")
    _require(block_table.dtype == seqused_k.dtype == torch.int32, "block_table and seqused_k must have dtype int32")
    _require(block_table.stride(1) == 1, "block_table must have contiguous last dimension")
    _require(num_splits == 1, "only one split is simulated")
    lengths = seqused_k.tolist()
    _require(k_ends.diff().tolist() == lengths, "cu_seqlens_k does not match seqused_k")
    rows = list(zip(block_table, lengths, strict=True))
    return [torch.cat([pool[row].flatten(0, 1)[:length] for row, length in rows]) for pool in (k, v)]


def flash_forward(q, k, v, q_ends, k_ends, most_q, most_k, dropout, is_causal, debug, *, scale, **options):
    """It computes in fp64, so that after rounding a query's result depends on no other, as the real kernel's."""
    if "block_table" in options:
        k, v = _gather_pages(k, v, k_ends, *(options.pop(name) for name in ("seqused_k", "block_table", "num_splits")))
    _check_flash(q, k, v, q_ends, k_ends)
    output, logsumexp = torch.empty_like(q), q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    if not IS_DRY:
        q, k, v = (tensor.double() for tensor in _widened(q, k, v))
        for queries, keys, scores in _sequences(q, k, q_ends, k_ends, most_q, most_k, is_causal, scale, **options):
            logsumexp[:, queries] = scores.logsumexp(-1)
            output[queries] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[keys])
    return output, logsumexp, q.new_zeros(2, dtype=torch.uint64), q.new_zeros((), dtype=torch.uint64), q.new_zeros(0)


def flash_backward(
    dy, q, k, v, output, logsumexp, q_ends, k_ends, most_q, most_k, dropout, is_causal, rng, unused, *, scale, **window
):
    """As the real kernel does, it trusts the output and the logsumexp that it is given."""
    _check_flash(q, k, v, q_ends, k_ends)
    _require(dy.shape == output.shape == q.shape and dy.dtype == output.dtype == q.dtype, "dout must be like query")
    _require(logsumexp.shape == (q.shape[1], len(q)) and logsumexp.is_contiguous(), "lse must be (heads, total_q)")
    gradients = dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
    if IS_DRY:
        return gradients
    q, k, v, dy, output = _widened(q, k, v, dy, output)
    for queries, keys, scores in _sequences(q, k, q_ends, k_ends, most_q, most_k, is_causal, scale, **window):
        shares = (scores - logsumexp[:, queries, None]).exp()
        mean = (dy[queries] * output[queries]).sum(-1).T[..., None]
        d_scores = shares * (torch.einsum("qhd,khd->hqk", dy[queries], v[keys]) - mean) * scale
        dq[queries] = torch.einsum("hqk,khd->qhd", d_scores, k[keys])
        for total, weights, rows in ((dk, d_scores, q), (dv, shares, dy)):
            total[keys] = torch.einsum("hqk,qhd->khd", weights, rows[queries]).unflatten(1, (dk.shape[1], -1)).sum(2)
    return gradients


def flash_backward_scratch(q, k, sequences):
    """The bytes that the real backward allocates for a while: dq in fp32, and dk and dv for every query head."""
    widened = 2 * len(k) * q[0].nbytes if k.shape[1] != q.shape[1] else 0
    return 4 * (len(q) + 128 * sequences) * q[0].numel() + widened


def scaled_mm(a, b, a_scale, b_scale, bias=None, result_scale=None, out_dtype=None, use_fast_accum=False):
    _require(a.stride(1) == 1 and b.stride(0) == 1, "Only multiplication of row-major and column-major matrices")
    _require(not (a.shape[1] % 16 or b.shape[1] % 16), "Expected trailing dimensions to be divisible by 16")
    _require(not a.dtype == b.dtype == torch.float8_e5m2, "Multiplication of two Float8_e5m2 matrices")
    _require(bias is None or out_dtype != torch.float32, "Bias is not supported when out_dtype is set to Float32")
    _require(a_scale.dtype == b_scale.dtype == torch.float32, "Both scales must be float")
    result = (a.float() @ b.float()) * (a_scale * b_scale)
    return (result if bias is None else result + bias).to(out_dtype)


def _sum_dtype(dtype):
    """Without split-K, cuBLASLt sums in one order whatever the batch. Rounding a sum in fp64 stands in for that."""
    if dtype != torch.bfloat16 or torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction_split_k:
        return torch.promote_types(dtype, torch.float32)
    _require(BLAS["library"] == "cublaslt", "allow_splitk=False requires the cuBLASLt backend")
    return torch.float64


def preferred_blas_library(backend=None):
    BLAS["library"] = backend or BLAS["library"]
    return BLAS["library"]


def mm(a, b, out_dtype=None):
    _require(a.dtype == b.dtype, f"expected mat1 and mat2 to have the same dtype, but got {a.dtype} and {b.dtype}")
    _require(out_dtype in (None, a.dtype, torch.float32), "out_dtype must be the same as input dtype or fp32")
    wide = _sum_dtype(a.dtype)
    return (a.to(wide) @ b.to(wide)).to(out_dtype or a.dtype)


def addmm(bias, a, b, **factors):
    _require(bias.dtype == a.dtype == b.dtype, "self, mat1 and mat2 must have the same dtype")
    wide = _sum_dtype(a.dtype)
    return torch.addmm(bias.to(wide), a.to(wide), b.to(wide), **factors).to(a.dtype)


def addmm_out(total, a, b, out_dtype, *, out):
    _require(out.dtype == out_dtype and total.dtype in (out_dtype, a.dtype), "self dtype must match out_dtype or mat1")
    return out.copy_(total + mm(a, b, out_dtype))


def grouped_mm(a, b, offs=None, bias=None, out_dtype=None):
    """As on some real cards, the weight gradient of a group with no rows is left unwritten."""
    _require(a.dtype == b.dtype == torch.bfloat16, "Expected mat_a and mat_b to be BFloat16")
    _require(offs.dtype == torch.int32, "Offsets have to be int32")
    for matrix in (a, b):
        _require(1 in matrix.stride()[-2:], "Invalid strides/sizes")
        _require(max(matrix.stride()[-2:]) % 8 == 0, "strides should be multiple of 16 bytes")
    shape = (len(a), b.shape[2]) if b.dim() == 3 else (len(offs), len(a), b.shape[1])
    result = a.new_full(shape, math.nan)
    for group, (start, stop) in enumerate(itertools.pairwise([0] if IS_DRY else [0, *offs.tolist()])):
        if b.dim() == 3:
            result[start:stop] = mm(a[start:stop], b[group])
        elif stop > start:
            result[group] = mm(a[:, start:stop], b[start:stop])
    return result


STAND_INS = {
    aten._grouped_mm.default: grouped_mm,
    aten._flash_attention_forward.default: flash_forward,
    aten._flash_attention_backward.default: flash_backward,
    aten._scaled_mm.default: scaled_mm,
    aten.mm.default: mm,
    aten.mm.dtype: mm,
    aten.addmm.default: addmm,
    aten.addmm.dtype_out: addmm_out,
    aten.histc.default: lambda x, *bins: torch.histc(x.float(), *bins).to(x.dtype),  # CUDA's takes integers
}
