// Each device draws from a generator of its own, as on CUDA, though with the CPU's algorithm.

static at::CPUGeneratorImpl* generators[kMaxDevices];  // Owned by torch.cuda.default_generators.

// Not every CPU kernel takes a generator, so the device's state stands in for the CPU's during a call.
class DeviceRandomness {
 public:
  explicit DeviceRandomness(Device device) : own_(generators[device.index()]) { exchange(); }
  ~DeviceRandomness() { exchange(); }

 private:
  void exchange() {
    auto* host = at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
    auto engine = host->engine();
    auto spare_float = host->next_float_normal_sample();
    auto spare_double = host->next_double_normal_sample();
    host->set_engine(own_->engine());
    host->set_next_float_normal_sample(own_->next_float_normal_sample());
    host->set_next_double_normal_sample(own_->next_double_normal_sample());
    own_->set_engine(engine);
    own_->set_next_float_normal_sample(spare_float);
    own_->set_next_double_normal_sample(spare_double);
  }

  at::CPUGeneratorImpl* own_;
};

EXPORT void set_generator(int device, c10::GeneratorImpl* generator) {
  generators[device] = static_cast<at::CPUGeneratorImpl*>(generator);
}
