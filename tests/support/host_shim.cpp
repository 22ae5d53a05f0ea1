// Runs a CUDA source on the CPU. Compile with -DSOURCE='"path.cu"' -DKERNELS='X(name) X(name)'.
//
// Threads are coroutines. One warp runs as far as it can before the next starts, so a missing __syncthreads reads
// shared memory too early, as it could on a GPU.
#undef _FORTIFY_SOURCE  // it forbids a longjmp to another stack
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>
#include <vector>

#define HOST_SHIM
#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)

static struct { unsigned x; } threadIdx, blockIdx, gridDim;

namespace shim {
enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };
struct Thread {
  jmp_buf place;  // swapcontext would make a system call at every switch
  State state;
  unsigned long long offered;
  char stack[1 << 16];
};
static std::vector<Thread> threads;
static jmp_buf scheduler;
static std::function<void()> body;

__attribute__((noinline)) static void wait(State state) {
  threads[threadIdx.x].state = state;
  if (!_setjmp(threads[threadIdx.x].place)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) static void resume() {
  if (!_setjmp(scheduler)) _longjmp(threads[threadIdx.x].place, 1);
}

static void serve() {
  for (;;) {
    wait(DONE);
    body();
  }
}

// Starts the thread at threadIdx.x, which then waits for a block to run.
__attribute__((noinline)) static void start() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {threads[threadIdx.x].stack, 0, sizeof threads[0].stack};
  makecontext(&context, serve, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Returns where the warp stopped. Its threads must agree, since every shuffle names the full warp.
static State run_warp(unsigned first) {
  do {
    for (threadIdx.x = first; threadIdx.x < first + 32; ++threadIdx.x) resume();
    for (unsigned i = first; i < first + 32; ++i)
      if (threads[i].state != threads[first].state) return READY;
  } while (threads[first].state == AT_SHUFFLE);
  return threads[first].state;
}

static bool run_block() {
  for (;;) {
    State state = run_warp(0);
    for (unsigned first = 32; first < threads.size(); first += 32)
      if (run_warp(first) != state) return false;
    if (state != AT_BARRIER) return state == DONE;
  }
}

template <class... Args, size_t... I>
void call(void (*kernel)(Args...), void** parameters, std::index_sequence<I...>) {
  kernel(*(Args*)parameters[I]...);
}

template <class... Args>
int launch(void (*kernel)(Args...), unsigned blocks, unsigned block_size, void** parameters) {
  if (threads.size() != block_size) {
    threads.resize(block_size);
    for (threadIdx.x = 0; threadIdx.x < block_size; ++threadIdx.x) start();
  }
  gridDim.x = blocks;
  body = [&] { call(kernel, parameters, std::index_sequence_for<Args...>()); };
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
    if (!run_block()) {
      threads.clear();  // they are stuck inside the kernel
      return 1;
    }
  return 0;
}

// A letter for each parameter: a pointer that is (r)ead or (w)ritten, a (f)loat, an (i)nt or a (l)ong long.
template <class T>
constexpr char letter() {
  if (std::is_pointer_v<T>) return std::is_const_v<std::remove_pointer_t<T>> ? 'r' : 'w';
  return std::is_same_v<T, float> ? 'f' : std::is_same_v<T, int> ? 'i' : std::is_same_v<T, long long> ? 'l' : '?';
}

template <class... Args>
const char* signature(void (*)(Args...)) {
  static const char letters[] = {letter<Args>()..., 0};
  return letters;
}

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}
}  // namespace shim

inline void __syncthreads() { shim::wait(shim::AT_BARRIER); }
inline void __syncwarp() { shim::wait(shim::AT_SHUFFLE); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  std::memcpy(&shim::threads[threadIdx.x].offered, &value, sizeof value);
  shim::wait(shim::AT_SHUFFLE);
  T taken = shim::bit_cast<T>(shim::threads[threadIdx.x ^ mask].offered);
  shim::wait(shim::AT_SHUFFLE);
  return taken;
}

// One thread runs at a time, so these are atomic as they stand. There is none for floats.
inline void atomicMax(unsigned* to, unsigned value) { *to = std::max(*to, value); }
inline void atomicAdd(unsigned long long* to, unsigned long long value) { *to += value; }

using std::max;
using std::min;
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fmaf_rn(float a, float b, float c) { return std::fma(a, b, c); }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fsqrt_rn(float a) { return std::sqrt(a); }
inline float __uint_as_float(unsigned bits) { return shim::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return shim::bit_cast<unsigned>(value); }
inline float half_to_float(unsigned short bits) { return shim::bit_cast<_Float16>(bits); }
inline unsigned short float_to_half(float value) { return shim::bit_cast<unsigned short>((_Float16)value); }

#include SOURCE

// Returns 1 if threads diverged at a shuffle or barrier, and 2 for an unknown kernel.
extern "C" int launch(const char* name, unsigned blocks, unsigned block_size, void** parameters) {
#define X(kernel) \
  if (!std::strcmp(name, #kernel)) return shim::launch(kernel, blocks, block_size, parameters);
  KERNELS
#undef X
  return 2;
}

extern "C" const char* signature(const char* name) {
#define X(kernel) \
  if (!std::strcmp(name, #kernel)) return shim::signature(kernel);
  KERNELS
  return "";
}
