// Registers a CUDA device with torch's CPU build: its memory, its views, and the hooks that autograd asks for.
// operators.py registers every kernel that computes something.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <mutex>

namespace {
using namespace at;
using std::optional;

const Device GPU(kCUDA, 0);
const DispatchKeySet KEYS(DispatchKey::CUDA);
constexpr size_t GRAIN = 512;  // as in the caching allocator
constexpr int64_t FREED = -1;

bool is_dry;
std::atomic<uintptr_t> next_address = 1ull << 50;  // a dry device hands out addresses with no memory behind them

// Never destroyed, since tensors are freed until the process ends.
auto& events_lock = *new std::mutex;
auto& events = *new std::deque<std::pair<void*, int64_t>>;

void note(void* address, int64_t bytes) {
  std::lock_guard<std::mutex> held(events_lock);
  events.emplace_back(address, bytes);
}

void release(void* address) {
  note(address, FREED);
  if (!is_dry) free(address);
}

struct Memory : c10::Allocator {
  DataPtr allocate(size_t bytes) override {
    if (!bytes) return {nullptr, GPU};
    bytes = (bytes + GRAIN - 1) / GRAIN * GRAIN;
    void* address = is_dry ? (void*)next_address.fetch_add(bytes) : aligned_alloc(GRAIN, bytes);
    if (!is_dry) memset(address, 0xFF, bytes);  // NaN in every float format, if it is read before it is written
    note(address, bytes);
    return {address, address, release, GPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    if (!is_dry) memcpy(to, from, bytes);
  }
} memory;

// C++ sees one stream. streams.py has those that Python code makes.
struct Guard : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  c10::Stream getStream(Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, GPU); }
  c10::Stream getDefaultStream(Device) const override { return getStream(GPU); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(GPU); }
  void record(void**, const c10::Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

Tensor empty(IntArrayRef size, optional<ScalarType> dtype, optional<Layout>, optional<Device>, optional<bool>,
             optional<MemoryFormat> format) {
  return at::detail::empty_generic(size, &memory, KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> dtype, optional<Layout>,
                     optional<Device>, optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &memory, KEYS, c10::dtype_or_default(dtype));
}
}  // namespace

extern "C" void set_dry(int value) { is_dry = value; }

extern "C" int next_memory_event(int64_t* event) {
  std::lock_guard<std::mutex> held(events_lock);
  if (events.empty()) return 0;
  event[0] = (int64_t)events.front().first;
  event[1] = events.front().second;
  events.pop_front();
  return 1;
}

extern "C" void resize_storage(c10::StorageImpl* storage, size_t bytes) {
  DataPtr fresh = memory.allocate(bytes);
  if (size_t kept = std::min(bytes, storage->nbytes())) memory.copy_data(fresh.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(fresh));
  storage->set_nbytes(bytes);
}

namespace {
const Tensor& resize(const Tensor& tensor, IntArrayRef size, optional<MemoryFormat>) {
  if (tensor.sizes() != size) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t bytes = (tensor.numel() + tensor.storage_offset()) * tensor.itemsize();
  if (tensor.numel() && bytes > tensor.storage().nbytes()) resize_storage(tensor.storage().unsafeGetStorageImpl(), bytes);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  stride.data() ? impl->set_sizes_and_strides(size, stride) : impl->set_sizes_contiguous(size);
  return tensor;
}

// A CPU tensor over the same memory.
Tensor on_host(const Tensor& tensor) {
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(kCPU));
}
}  // namespace

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return detail::getDefaultCPUGenerator(); }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

C10_REGISTER_GUARD_IMPL(CUDA, Guard);
REGISTER_ALLOCATOR(kCUDA, &memory);

TORCH_LIBRARY(simulated_gpu, library) {
  library.def("on_host(Tensor tensor) -> Tensor");
  library.impl("on_host", torch::dispatch(DispatchKey::CUDA, on_host));
  library.impl("on_host", torch::dispatch(DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", ::empty);
  library.impl("empty_strided", ::empty_strided);
  library.impl("resize_", ::resize);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(at::native::set_));
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
}
