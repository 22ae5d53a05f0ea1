// Casts a matrix to FP8 and transposes it, since an FP8 matmul needs both operands contiguous in the inner dimension.
//
// A block takes a square tile. The transpose's rows are `padded_rows` long, and end in zeros.
#include "fp8.cuh"

constexpr int TILE = 128;
constexpr int ROW_THREADS = TILE / VEC;

// Reads the block's tile of FP8 values from codes_at(offset, left), and writes it to `transposed` unless that is null.
template <class CodesAt>
__device__ inline void by_tile(unsigned char* transposed, int rows, int columns, int padded_rows, CodesAt codes_at) {
  __shared__ unsigned char tile[TILE][TILE + 4];  // the padding avoids bank conflicts down a column
  int across = (columns + TILE - 1) / TILE, top = blockIdx.x / across * TILE, left = blockIdx.x % across * TILE;
  int first = threadIdx.x / ROW_THREADS, at = threadIdx.x % ROW_THREADS * VEC;
  for (int row = first; row < TILE; row += BLOCK / ROW_THREADS) {
    bool inside = top + row < rows && left + at < columns;
    Codes codes = inside ? codes_at((long long)(top + row) * columns + left + at, columns - left - at) : 0;
#pragma unroll
    for (int i = 0; i < VEC; ++i) tile[row][at + i] = codes >> 8 * i;
  }
  if (!transposed) return;
  __syncthreads();  // the tile is whole

  for (int column = first; column < TILE && left + column < columns; column += BLOCK / ROW_THREADS) {
    Codes codes = 0;
#pragma unroll
    for (int i = 0; i < VEC; ++i) codes |= (Codes)tile[at + i][column] << 8 * i;
    store_codes(transposed + (long long)(left + column) * padded_rows + top + at, padded_rows - top - at, codes);
  }
}

KERNEL transpose(const unsigned char* data, unsigned char* transposed, int rows, int columns, int padded_rows) {
  by_tile(transposed, rows, columns, padded_rows, [&](long long offset, int left) {
    if (left >= VEC && (unsigned long long)(data + offset) % VEC == 0) return *(const Codes*)(data + offset);
    Codes codes = 0;
    for (int i = 0; i < VEC && i < left; ++i) codes |= (Codes)data[offset + i] << 8 * i;
    return codes;
  });
}

#define KERNEL_FOR(T, F, NAME)                                                                                  \
  KERNEL cast_##NAME(const T::Stored* x, const float* scale, unsigned char* data, unsigned* amax_bits,          \
                     unsigned long long* workspace, unsigned char* transposed, int rows, int columns,           \
                     int padded_rows) {                                                                         \
    Tally tally = {};                                                                                           \
    by_tile(transposed, rows, columns, padded_rows, [&, factor = *scale](long long offset, int left) {          \
      float values[VEC];                                                                                        \
      load<T>(x + offset, left, values);                                                                        \
      Codes codes = tally.cast<F>(values, factor);                                                              \
      store_codes(data + offset, left, codes);                                                                  \
      return codes;                                                                                             \
    });                                                                                                         \
    tally.publish(amax_bits, workspace);                                                                        \
  }

KERNEL_FOR(Float32, E4M3, float32_float8_e4m3fn)
KERNEL_FOR(Float32, E5M2, float32_float8_e5m2)
KERNEL_FOR(BFloat16, E4M3, bfloat16_float8_e4m3fn)
KERNEL_FOR(BFloat16, E5M2, bfloat16_float8_e5m2)
