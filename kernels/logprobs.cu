// The head's log-softmax at each token's target, and its gradient. A block takes one token's fp32 logits, and reads
// them once. Sums have a fixed order, so a token's result depends on no other token.
#include "common.cuh"

// A running maximum starts at the lowest finite float, not at -infinity, since inf - inf is NaN.
constexpr float LEAST = -3.402823466e38f;

KERNEL target_logprobs(const float* logits, const long long* targets, float* logprobs, int vocabulary) {
  const float* row = logits + (long long)blockIdx.x * vocabulary;
  float most = LEAST, total = 0.0f;  // this thread's largest logit, and its sum of exp(logit - most)
  for (int at = threadIdx.x * VEC; at < vocabulary; at += BLOCK * VEC) {
    float values[VEC], before = most, sum = 0.0f;
    load<Float32>(row + at, vocabulary - at, values);
#pragma unroll
    for (int i = 0; i < VEC; ++i) most = i < vocabulary - at ? fmaxf(most, values[i]) : most;
#pragma unroll
    for (int i = 0; i < VEC; ++i) sum += i < vocabulary - at ? expf(values[i] - most) : 0.0f;
    total = total * expf(before - most) + sum;
  }
  float largest = block_reduce(most, [](float a, float b) { return fmaxf(a, b); });
  __syncthreads();  // between two reductions
  total = block_reduce(total * expf(most - largest), [](float a, float b) { return __fadd_rn(a, b); });
  if (threadIdx.x != 0) return;
  long long target = targets[blockIdx.x];
  bool is_token = 0 <= target && target < vocabulary;  // a check on the host would need a sync
  logprobs[blockIdx.x] = is_token ? (row[target] - largest) - logf(total) : __uint_as_float(0x7FC00000);
}

// Computes upstream * (onehot(target) - softmax). The target's logit and logprob give the softmax with no second sum.
template <class T>
__device__ inline void logit_gradient(const float* logits, const long long* targets, const float* logprobs,
                                      const float* upstream, typename T::Stored* gradient, int vocabulary) {
  long long start = (long long)blockIdx.x * vocabulary, target = targets[blockIdx.x];
  float logprob = logprobs[blockIdx.x], slope = upstream[blockIdx.x];
  float at_target = 0 <= target && target < vocabulary ? logits[start + target] : logprob;
  for (int at = threadIdx.x * VEC; at < vocabulary; at += BLOCK * VEC) {
    float values[VEC];
    load<Float32>(logits + start + at, vocabulary - at, values);
#pragma unroll
    for (int i = 0; i < VEC; ++i)
      values[i] = -slope * (at + i == target ? expm1f(logprob) : expf((values[i] - at_target) + logprob));
    store<T>(gradient + start + at, vocabulary - at, values);
  }
}

#define KERNEL_FOR(T, NAME)                                                                             \
  KERNEL logit_gradient_##NAME(const float* logits, const long long* targets, const float* logprobs,    \
                               const float* upstream, T::Stored* gradient, int vocabulary) {            \
    logit_gradient<T>(logits, targets, logprobs, upstream, gradient, vocabulary);                       \
  }

KERNEL_FOR(Float32, float32)
KERNEL_FOR(BFloat16, bfloat16)
