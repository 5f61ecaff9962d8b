// Device memory and pinned memory. Both are host memory with a record of who holds it.
#include <cstring>
#include <map>

struct Usage {
  int64_t current = 0, peak = 0;
};
static std::mutex memory_mutex;
static Usage usage[kMaxDevices];

static void account(DeviceIndex device, int64_t bytes) {
  Lock lock(memory_mutex);
  usage[device].current += bytes;
  usage[device].peak = std::max(usage[device].peak, usage[device].current);
}

// NaN in every float type and -1 in every integer, so that a read of unwritten memory shows.
static void fill_with_junk(void* data, size_t bytes) {
  if (bytes) memset(data, 0xff, bytes);
}

static Storage host_storage(size_t bytes) {
  return Storage(Storage::use_byte_size_t(), bytes, c10::GetDefaultCPUAllocator(), true);
}

static void* address_of(const Storage& storage) {
  return storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
}

// Hands host memory to a device, which counts it as the caching allocator would.
static c10::DataPtr adopt(const Storage& host, Device device) {
  struct Block {
    Storage host;
    DeviceIndex device;
    int64_t bytes;
  };
  auto* block = new Block{host, device.index(), int64_t(host.nbytes() + 511) / 512 * 512};
  account(block->device, block->bytes);
  auto release = [](void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    account(block->device, -block->bytes);
  };
  return {address_of(host), block, release, device};
}

static c10::DataPtr allocate_on(Device device, size_t bytes) {
  Storage host = host_storage(bytes);
  fill_with_junk(address_of(host), bytes);
  return adopt(host, device);
}

struct HostBacked : c10::Allocator {
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};

static struct : HostBacked {
  c10::DataPtr allocate(size_t bytes) override { return allocate_on(Device(c10::kCUDA, current_device), bytes); }
} device_allocator;

static auto& pinned_blocks = *new std::map<const void*, Storage>;  // Tensors outlive static destructors.

static struct : HostBacked {
  c10::DataPtr allocate(size_t bytes) override {
    Storage host = host_storage(std::max<size_t>(bytes, 1));
    Lock lock(memory_mutex);
    pinned_blocks[address_of(host)] = host;
    auto release = [](void* data) {
      Lock lock(memory_mutex);
      pinned_blocks.erase(data);
    };
    return {address_of(host), address_of(host), release, Device(c10::kCPU)};
  }
} pinned_allocator;

static bool is_pinned(const void* data) {
  Lock lock(memory_mutex);
  return pinned_blocks.count(data);
}

EXPORT int64_t memory_in_use(int device) { return usage[device].current; }
EXPORT int64_t peak_memory(int device) { return usage[device].peak; }
EXPORT void reset_peak_memory(int device) { usage[device].peak = usage[device].current; }

EXPORT void resize_storage(c10::StorageImpl* storage, size_t bytes) {
  c10::DataPtr fresh = allocate_on(storage->device(), bytes);
  if (size_t kept = std::min(bytes, storage->nbytes())) memcpy(fresh.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(fresh));
  storage->set_nbytes(bytes);
}
