// Tells torch that there are CUDA devices. Each has one stream, whose work is done when it is launched.
// torch caches these hooks while it is imported, so the library has to be loaded first.

struct EmulatedGuard final : c10::impl::DeviceGuardImplInterface {
  using Stream = c10::Stream;
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return Device(c10::kCUDA, current_device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getDefaultStream(Device device) const override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getStream(Device device) const override { return getDefaultStream(device); }
  Stream getNewStream(Device device, int) const override { return getDefaultStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return finish_copies(), true; }
  void synchronizeStream(const Stream&) const override { wait_for_device("Stream.synchronize"); }
  void synchronizeDevice(const DeviceIndex) const override { wait_unchecked("synchronize"); }

  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return finish_copies(), true; }
  void synchronizeEvent(void*) const override { wait_unchecked("Event.synchronize"); }
};
C10_REGISTER_GUARD_IMPL(CUDA, EmulatedGuard);

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return device_count; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex current_device() const override { return ::current_device; }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return ::is_pinned(data); }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

EXPORT void set_device_count(int count) { device_count = count; }
EXPORT void set_device(int index) { current_device = index; }
EXPORT int get_device() { return current_device; }
