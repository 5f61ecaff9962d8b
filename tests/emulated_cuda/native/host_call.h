// Shows device tensors to a CPU kernel as CPU tensors, and its results to the caller as device tensors.

static void copy_layout(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

static Tensor tensor_over(Storage storage, const Tensor& like, DispatchKey key) {
  auto result = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  copy_layout(result, like);
  if (like.is_conj()) result._set_conj(true);
  if (like.is_neg()) result._set_neg(true);
  return result;
}

// Nothing that watches the caller's operations may see the ones that emulate them.
struct Unobserved {
  c10::impl::ExcludeDispatchKeyGuard guard{
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | c10::python_ks};
};

class HostCall {
 public:
  Storage on_host(const Storage& storage) {
    for (auto& pair : storages_)
      if (pair.device.is_alias_of(storage)) return pair.host;
    c10::DataPtr borrowed(address_of(storage), Device(c10::kCPU));
    Storage host(Storage::use_byte_size_t(), storage.nbytes(), std::move(borrowed), c10::GetDefaultCPUAllocator(), true);
    storages_.push_back({storage, host});
    return host;
  }

  Tensor on_host(const Tensor& tensor) {
    for (auto& pair : tensors_)
      if (pair.device.is_same(tensor)) return pair.host;
    bool stays = !tensor.is_cuda();
    tensors_.push_back({tensor, stays ? tensor : tensor_over(on_host(tensor.storage()), tensor, DispatchKey::CPU)});
    return tensors_.back().host;
  }

  Tensor on_device(const Tensor& host, Device device) {
    for (auto& pair : tensors_)
      if (pair.host.is_same(host)) return pair.device;
    return tensor_over(on_device(host.storage(), device), host, DispatchKey::CUDA);
  }

  // A kernel may have resized an argument, or pointed it at other memory.
  void write_back() {
    for (auto& [device, host] : storages_)
      if (address_of(host) != address_of(device)) {
        device.set_data_ptr_noswap(adopt(host, device.device()));
        device.set_nbytes(host.nbytes());
      }
    for (auto& [device, host] : tensors_) {
      if (!device.is_cuda()) continue;
      Storage storage = on_device(host.storage(), device.device());
      if (!storage.is_alias_of(device.storage())) device.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      if (device.sizes() != host.sizes() || device.strides() != host.strides() ||
          device.storage_offset() != host.storage_offset())
        copy_layout(device, host);
    }
  }

 private:
  Storage on_device(const Storage& host, Device device) {
    for (auto& pair : storages_)
      if (pair.host.is_alias_of(host)) return pair.device;
    storages_.push_back({Storage(Storage::use_byte_size_t(), host.nbytes(), adopt(host, device), &device_allocator, true), host});
    return storages_.back().device;
  }

  template <class T>
  struct Pair {
    T device, host;
  };
  std::vector<Pair<Storage>> storages_;
  std::vector<Pair<Tensor>> tensors_;
};

// For code that reads or writes a device tensor's values at once.
static Tensor host_view(const Tensor& tensor) { return HostCall().on_host(tensor); }

static bool is_freed(const Tensor& tensor) { return tensor.numel() && !tensor.storage().nbytes(); }

template <class Function>
static IValue map_tensors(const IValue& value, const Function& function) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& each : value.toListRef()) mapped.push_back(map_tensors(each, function));
  return mapped;
}
