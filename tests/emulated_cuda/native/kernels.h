// Gives CUDA every kernel that the CPU has, with CUDA's rules on where arguments live and when the host waits.
#include <set>

using Names = std::set<std::string>;
static const Names kProducts = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_"};
// Their generic kernels would pick a CUDA library, or copy to the host where CUDA's own kernel does not.
static const Names kAlsoOnHost = {"copy_", "convolution", "convolution_backward", "_grouped_mm"};
static const Names kIndexing = {"index", "_index_put_impl_"};
// Others take a CPU tensor of no dimensions as a number.
static const Names kNoHostScalars = {"index_select", "gather", "cat", "mm", "bmm", "addmm"};
// The host needs the value, or the size of the result depends on values.
static const Names kAlwaysWait = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount",
                                  "_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"};

class HostKernel final : public c10::OperatorKernel {
 public:
  explicit HostKernel(const c10::OperatorHandle& op)
      : name_(op.schema().name().substr(strlen("aten::"))),
        is_copy_(name_ == "copy_"),
        is_product_(kProducts.count(name_)),
        is_indexing_(kIndexing.count(name_)),
        is_random_(op.hasTag(at::Tag::nondeterministic_seeded)),
        is_empty_(name_ == "empty" || name_ == "empty_strided"),
        reads_values_(name_ != "set_" && name_ != "resize_" && name_ != "is_set_to"),
        takes_host_scalars_(!kNoHostScalars.count(name_)),
        always_waits_(kAlwaysWait.count(name_)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const auto& schema = op.schema();
    const size_t first = stack->size() - schema.arguments().size();
    IValue* arguments = stack->data() + first;
    const Device device = device_of(schema, arguments);
    if (const char* cause = wait_in(arguments)) wait_for_device(cause);
    const Tensor late = is_copy_ ? note_copy(arguments) : Tensor();

    HostCall call;
    for (IValue* each = arguments; each != stack->data() + stack->size(); each++) {
      if (each->isDevice()) *each = Device(c10::kCPU);
      else if (each->isStorage()) *each = call.on_host(each->toStorage());
      else *each = map_tensors(*each, [&](const Tensor& tensor) { return call.on_host(tensor); });
    }
    {
      Unobserved unobserved;
      std::optional<DeviceRandomness> randomness;
      if (is_random_) randomness.emplace(device);
      compute(op, *stack, first);
      if (late.defined()) hold_back(late);
    }
    if (schema.is_mutable()) call.write_back();
    for (size_t i = first; i < stack->size(); i++)
      (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& host) { return call.on_device(host, device); });
  }

 private:
  void compute(const c10::OperatorHandle& op, torch::jit::Stack& stack, size_t first) const {
    if (is_product_ && multiply_in_fp32(op.schema(), stack)) return;
    // Only CUDA's histc takes integers.
    const auto counted = name_ == "histc" ? stack[first].toTensor().scalar_type() : at::kFloat;
    if (!c10::isFloatingType(counted)) stack[first] = stack[first].toTensor().to(at::kDouble);
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack);
    if (!c10::isFloatingType(counted)) stack[first] = stack[first].toTensor().to(counted);
    if (is_empty_) fill_with_junk(address_of(stack[first].toTensor().storage()), stack[first].toTensor().storage().nbytes());
  }

  // The one GPU that the arguments are on.
  Device device_of(const c10::FunctionSchema& schema, const IValue* arguments) const {
    std::optional<Device> found;
    for (size_t i = 0; i < schema.arguments().size(); i++) {
      const auto& argument = schema.arguments()[i];
      if (arguments[i].isDevice() && arguments[i].toDevice().has_index()) found = arguments[i].toDevice();
      const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
      map_tensors(arguments[i], [&](const Tensor& tensor) {
        if (tensor.is_cuda()) {
          TORCH_CHECK(!reads_values_ || !is_freed(tensor), name_, " uses a tensor whose storage was freed");
          TORCH_CHECK(is_copy_ || !found || *found == tensor.device(),
                      "Expected all tensors to be on the same device, but found ", *found, " and ", tensor.device(), " in ", name_);
          found = tensor.device();
        } else {
          const bool is_number = takes_host_scalars_ && !tensor.dim() && !is_written;
          TORCH_CHECK(is_copy_ || is_number || (is_indexing_ && argument.name() == "indices"),
                      "Expected all tensors to be on the same device, but found cuda and ", tensor.device(), " in ", name_,
                      " (argument ", argument.name(), ")");
        }
        return tensor;
      });
    }
    TORCH_CHECK(!found || found->index() < device_count, "CUDA error: invalid device ordinal");
    return found.value_or(Device(c10::kCUDA, current_device));
  }

  // Why CUDA's kernel would make the host wait, if it would.
  const char* wait_in(const IValue* arguments) const {
    if (is_copy_) {
      const Tensor &to = arguments[0].toTensor(), &from = arguments[1].toTensor();
      const bool blocks = to.is_cuda() != from.is_cuda() && to.numel() && !arguments[2].toBool();
      return !blocks ? nullptr : to.is_cuda() ? "copy to device" : "copy to host";
    }
    if (is_indexing_) return wait_in_indexing(arguments);
    const bool waits = always_waits_ || (name_ == "repeat_interleave" && arguments[1].isNone()) ||
                       (name_ == "masked_fill_" && arguments[2].isTensor() && arguments[2].toTensor().is_cuda()) ||
                       (name_ == "_grouped_mm" && arguments[0].toTensor().scalar_type() != at::kBFloat16);
    return waits ? name_.c_str() : nullptr;
  }

  const char* wait_in_indexing(const IValue* arguments) const {
    int count = 0, masks = 0, on_host = 0;
    map_tensors(arguments[1], [&](const Tensor& index) {
      count++;
      masks += index.is_cuda() && index.scalar_type() == at::kBool;
      on_host += !index.is_cuda();
      return index;
    });
    const bool puts_number = name_ != "index" && !arguments[2].toTensor().is_cuda();
    if (puts_number && count == 1 && masks == 1) return nullptr;  // It becomes masked_fill.
    return masks ? "boolean index" : on_host || puts_number ? "copy to device" : nullptr;
  }

  // Reports a copy between host and device. Returns its target if the host must wait before reading it.
  static Tensor note_copy(const IValue* arguments) {
    const Tensor &to = arguments[0].toTensor(), &from = arguments[1].toTensor();
    if (to.is_cuda() == from.is_cuda()) return {};
    report("copy", to.is_cuda() ? "to device" : "to host", to.nbytes());
    if (to.is_cuda()) {
      if (is_pinned(address_of(from.storage()))) finish_copies();  // The stream keeps copies in order.
      return {};
    }
    const bool is_late = arguments[2].toBool() && to.is_contiguous() && is_pinned(address_of(to.storage()));
    return is_late ? to : Tensor();
  }

  const std::string name_;
  const bool is_copy_, is_product_, is_indexing_, is_random_, is_empty_, reads_values_, takes_host_scalars_, always_waits_;
};

// A view's kernel reads no values, and is the same on every device.
static void make_view(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

EXPORT void register_kernels() {
  c10::SetAllocator(c10::kCUDA, &device_allocator);
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || name.getNamespace() != "aten" || op->hasKernelForDispatchKey(DispatchKey::CUDA)) continue;
    const std::string base = name.name.substr(strlen("aten::")), full = c10::toString(name);
    const bool is_wanted = op->hasKernelForDispatchKey(DispatchKey::CPU) ||
                           (kProducts.count(base) && name.overload_name.starts_with("dtype")) ||
                           (kAlsoOnHost.count(base) && name.overload_name.empty());
    if (!is_wanted) continue;
    const auto& results = op->schema().returns();
    const bool is_view = results.size() == 1 && results[0].alias_info() && !results[0].alias_info()->isWrite();
    aten.impl(full.c_str(), is_view ? torch::CppFunction::makeFromBoxedFunction<&make_view>()
                                    : torch::CppFunction::makeFromBoxedFunctor(std::make_unique<HostKernel>(*op)));
  }
  aten.impl("record_stream", [](Tensor&, c10::Stream) {});
}
