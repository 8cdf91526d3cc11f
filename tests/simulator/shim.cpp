// Gives a CPU-only torch real "cuda" or "mps" tensors whose bytes are in host memory. The kernels are in kernels.py.
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>
#include <chrono>
#include <cstring>
#include <mutex>
#include <set>
#include <thread>
using namespace c10;
namespace {
DeviceType kind;
DeviceIndex count;
thread_local DeviceIndex current = 0;  // per thread and starting at 0, as in CUDA

// Kernels take no time. A test queues time instead, and events and the host's reads then wait as on a real device.
double busy_until[8];
double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }
void sleep_until(double time) { std::this_thread::sleep_for(std::chrono::duration<double>(time - now())); }
double reached_at(void* event) { return *static_cast<double*>(event); }

struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kind; }
  Device getDevice() const override { return {kind, current}; }
  Device exchangeDevice(Device d) const override { auto old = getDevice(); setDevice(d); return old; }
  void setDevice(Device d) const override {
    TORCH_CHECK(d.index() < count, "invalid device ordinal");
    uncheckedSetDevice(d);
  }
  void uncheckedSetDevice(Device d) const noexcept override { if (d.has_index()) current = d.index(); }
  Stream getStream(Device d) const override { return Stream(Stream::DEFAULT, d.has_index() ? d : getDevice()); }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getStream(d); }
  Stream getNewStream(Device d, int) const override { return getStream(d); }
  Stream exchangeStream(Stream s) const override { return s; }
  void record(void** event, const Stream& s, const DeviceIndex, const EventFlag) const override {
    if (!*event) *event = new double;
    *static_cast<double*>(*event) = std::max(now(), busy_until[s.device_index()]);
  }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override { delete static_cast<double*>(event); }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void* event) const override { return !event || reached_at(event) <= now(); }
  void synchronizeEvent(void* event) const override { if (event) sleep_until(reached_at(event)); }
  double elapsedTime(void* start, void* end, const DeviceIndex) const override {
    TORCH_CHECK(queryEvent(end), "Both events must be completed before calculating elapsed time.");
    return 1000 * (reached_at(end) - reached_at(start));
  }
  bool queryStream(const Stream& s) const override { return busy_until[s.device_index()] <= now(); }
  void synchronizeStream(const Stream& s) const override { synchronizeDevice(s.device_index()); }
  void synchronizeDevice(const DeviceIndex index) const override { sleep_until(busy_until[index]); }
  DeviceIndex deviceCount() const noexcept override { return count; }
};
struct Memory : Allocator {
  DataPtr allocate(size_t n) override {
    void* p = n ? std::aligned_alloc(64, (n + 63) / 64 * 64) : nullptr;
    return {p, p, std::free, Device(kind, current)};
  }
  void copy_data(void* to, const void* from, size_t n) const override { std::memcpy(to, from, n); }
} memory;
// FSDP2's offloading pins a shard again if it does not seem pinned, and then gathers from the old one.
auto& pinned_blocks = *new std::set<const void*>;
auto& pinned_lock = *new std::mutex;
struct Pinned : Memory {
  DataPtr allocate(size_t n) override {
    void* p = std::aligned_alloc(64, n / 64 * 64 + 64);
    std::lock_guard lock(pinned_lock);
    pinned_blocks.insert(p);
    return {p, p, [](void* p) { std::lock_guard lock(pinned_lock); pinned_blocks.erase(p); std::free(p); }, kCPU};
  }
} pinned;
template <class Base> struct Hooks : Base {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return count; }
  DeviceIndex getCurrentDevice() const override { return current; }
  bool isPinnedPtr(const void* p) const override { std::lock_guard lock(pinned_lock); return pinned_blocks.count(p); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
};
struct Cuda : Hooks<at::CUDAHooksInterface> { bool hasCUDA() const override { return true; } };
struct Mps : Hooks<at::MPSHooksInterface> { bool hasMPS() const override { return true; } };

// The same bytes as a tensor of another device.
at::Tensor alias(const at::Tensor& t, Device device) {
  auto* owner = new Storage(t.storage());
  DataPtr data(owner->mutable_data(), owner, [](void* p) { delete static_cast<Storage*>(p); }, device);
  auto* allocator = device.is_cpu() ? GetCPUAllocator() : &memory;
  Storage storage(Storage::use_byte_size_t(), owner->nbytes(), std::move(data), allocator, true);
  auto key = device.is_cpu() ? DispatchKey::CPU : kind == kCUDA ? DispatchKey::CUDA : DispatchKey::MPS;
  auto twin = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), t.dtype());
  twin.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  twin._set_conj(t.is_conj());
  twin._set_neg(t.is_neg());
  return twin;
}
}  // namespace

extern "C" void occupy(int index, double seconds) { busy_until[index] = std::max(now(), busy_until[index]) + seconds; }
extern "C" void drain(int index) { sleep_until(busy_until[index]); }
extern "C" void resize_storage(StorageImpl* storage, int64_t n) {  // for FSDP2
  auto data = memory.allocate(n);
  data.unsafe_set_device(storage->device());
  if (auto kept = std::min<size_t>(n, storage->nbytes())) std::memcpy(data.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(n);
}
extern "C" void install(int mps, int devices) {
  kind = mps ? kMPS : kCUDA, count = devices;
  impl::DeviceGuardImplRegistrar(kind, new Guard);
  SetAllocator(kind, &memory);
  auto make_mps = [] { return std::unique_ptr<at::MPSHooksInterface>(new Mps); };
  auto make_cuda = [](at::CUDAHooksArgs) { return std::unique_ptr<at::CUDAHooksInterface>(new Cuda); };
  if (mps) at::MPSHooksRegistry()->Register("MPSHooks", make_mps);
  else at::CUDAHooksRegistry()->Register("CUDAHooks", make_cuda);
  auto* library = new torch::Library(torch::Library::DEF, "simulator", std::nullopt, __FILE__, __LINE__);
  library->def("alias(Tensor t, Device device) -> Tensor", alias);
}
