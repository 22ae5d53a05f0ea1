// Batch-invariant forward kernels for what cuBLAS and FlashAttention have none for: an fp32 matmul, and attention in
// fp32 or with a softcap. Each sum has one order, whatever else is in the batch. They use no tensor cores.
#include "common.cuh"

constexpr int TILE = 64, DEPTH = 16, OWN = 4;  // a block takes TILE x TILE results, and a thread OWN x OWN of them

// Computes c[m, n] = a[m, k] @ b[n, k]^T, all contiguous. Each result is one chain of FMAs.
KERNEL matmul_float32(const float* a, const float* b, float* c, int m, int n, int k) {
  __shared__ float left[DEPTH][TILE + 1], right[DEPTH][TILE + 1];
  constexpr int SIDE = TILE / OWN;
  int row_tiles = (m + TILE - 1) / TILE, x = threadIdx.x % SIDE, y = threadIdx.x / SIDE;
  long long row = blockIdx.x % row_tiles * TILE + y, column = blockIdx.x / row_tiles * TILE;
  float sums[OWN][OWN] = {};
  for (int start = 0; start < k; start += DEPTH) {
#pragma unroll
    for (int i = 0; i < TILE; i += SIDE) {
      left[x][y + i] = row + i < m && start + x < k ? a[(row + i) * k + start + x] : 0.0f;
      right[x][y + i] = column + y + i < n && start + x < k ? b[(column + y + i) * k + start + x] : 0.0f;
    }
    __syncthreads();
#pragma unroll
    for (int term = 0; term < DEPTH; ++term)
#pragma unroll
      for (int i = 0; i < OWN; ++i)
#pragma unroll
        for (int j = 0; j < OWN; ++j) sums[i][j] = __fmaf_rn(left[term][y + i * SIDE], right[term][x + j * SIDE], sums[i][j]);
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < OWN; ++i)
#pragma unroll
    for (int j = 0; j < OWN; ++j)
      if (row + i * SIDE < m && column + x + j * SIDE < n) c[(row + i * SIDE) * n + column + x + j * SIDE] = sums[i][j];
}

constexpr int MOST_WIDTH = 512, WARPS = BLOCK / WARP;

// Returns the index of the last of `count` rising starts that is at most `value`.
__device__ inline int last_at_most(const int* starts, int count, int value) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    int middle = (low + high) / 2;
    if (starts[middle] <= value) low = middle;
    else high = middle;
  }
  return low;
}

// Computes causal attention from each sequence's last tokens. q and out: [queries, heads, width].
// A warp takes one query and head. Its lanes score WARP keys at a time, counted from the first that is visible.
// A sequence's page numbers start at pages[page_starts[sequence]]; a pack is given as pages of one token.
template <class T, class S = typename T::Stored>
__device__ inline void attention(const S* q, const S* k, const S* v, S* out, const int* query_starts, const int* lengths,
                                 const int* pages, const int* page_starts, int sequences, int page_size, int heads,
                                 int key_heads, int width, int window, float scale, float softcap, long long page_stride,
                                 long long token_stride, long long head_stride) {
  __shared__ float queries[WARPS][MOST_WIDTH], weights[WARPS][WARP];
  __shared__ long long offsets[WARPS][WARP];
  int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  long long index = (long long)blockIdx.x * WARPS + warp;
  int token = index / heads, key_head = index % heads / (heads / key_heads);
  if (token >= query_starts[sequences]) return;
  int sequence = last_at_most(query_starts, sequences, token);
  int end = lengths[sequence] - (query_starts[sequence + 1] - 1 - token);
  for (int d = lane; d < width; d += WARP) queries[warp][d] = T::widen(q[index * width + d]);

  float most = -3.402823466e38f, total = 0.0f, sums[MOST_WIDTH / WARP] = {};
  for (int start = max(0, end - window); start < end; start += WARP) {
    __syncwarp();
    int position = min(start + lane, end - 1);  // spare lanes repeat the last key, which changes no maximum
    long long offset = pages[page_starts[sequence] + position / page_size] * page_stride;
    offset += position % page_size * token_stride + key_head * head_stride;
    float score = 0.0f;
#pragma unroll 4
    for (int d = 0; d < width; ++d) score = __fmaf_rn(queries[warp][d], T::widen(k[offset + d]), score);
    score = softcap ? tanhf(score * scale / softcap) * softcap : score * scale;
    float before = most;
    most = fmaxf(most, score);
    for (int step = 1; step < WARP; step *= 2) most = fmaxf(most, __shfl_xor_sync(0xFFFFFFFF, most, step));
    weights[warp][lane] = expf(score - most);
    offsets[warp][lane] = offset;
    __syncwarp();
    float kept = expf(before - most);
    total *= kept;
#pragma unroll
    for (int i = 0; i < MOST_WIDTH / WARP; ++i) sums[i] *= kept;
#pragma unroll 1
    for (int key = 0; key < min(WARP, end - start); ++key) {
      total += weights[warp][key];
#pragma unroll
      for (int i = 0; i < MOST_WIDTH / WARP; ++i)
        if (i * WARP + lane < width) sums[i] += weights[warp][key] * T::widen(v[offsets[warp][key] + i * WARP + lane]);
    }
  }
#pragma unroll
  for (int i = 0; i < MOST_WIDTH / WARP; ++i)
    if (i * WARP + lane < width) out[index * width + i * WARP + lane] = T::narrow(sums[i] / total);
}

#define ATTENTION_FOR(T, NAME)                                                                                          \
  KERNEL attention_##NAME(const T::Stored* q, const T::Stored* k, const T::Stored* v, T::Stored* out,                   \
                          const int* query_starts, const int* lengths, const int* pages, const int* page_starts,        \
                          int sequences, int page_size, int heads, int key_heads, int width, int window, float scale,   \
                          float softcap, long long page_stride, long long token_stride, long long head_stride) {        \
    attention<T>(q, k, v, out, query_starts, lengths, pages, page_starts, sequences, page_size, heads, key_heads, width, \
                 window, scale, softcap, page_stride, token_stride, head_stride);                                       \
  }

ATTENTION_FOR(Float32, float32)
ATTENTION_FOR(BFloat16, bfloat16)
