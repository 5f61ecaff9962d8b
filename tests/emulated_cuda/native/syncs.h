// The moments at which the host waits for the device, and what tests are told about them.

using Listener = void (*)(const char* kind, const char* name, int64_t bytes);
static std::atomic<Listener> listener = nullptr;
static std::atomic<int> sync_debug_mode = 0;

static void report(const char* kind, const char* name, int64_t bytes = 0) {
  if (Listener listen = listener) listen(kind, name, bytes);
}

// A non-blocking copy to pinned memory arrives only when the host next waits for the device.
static std::mutex copies_mutex;
static auto& copies_in_flight = *new std::vector<std::pair<Tensor, Tensor>>;

EXPORT void finish_copies() {
  std::vector<std::pair<Tensor, Tensor>> copies;
  {
    Lock lock(copies_mutex);
    copies.swap(copies_in_flight);
  }
  for (auto& [to, from] : copies) memcpy(to.mutable_data_ptr(), from.const_data_ptr(), to.nbytes());
}

static void hold_back(const Tensor& arrived) {
  Tensor values = arrived.clone();
  fill_with_junk(arrived.mutable_data_ptr(), arrived.nbytes());
  Lock lock(copies_mutex);
  copies_in_flight.emplace_back(arrived, values);
}

// `set_sync_debug_mode` does not see a wait for an event or for the whole device, on CUDA either.
EXPORT void wait_unchecked(const char* cause) {
  finish_copies();
  report("sync", cause);
}

static void wait_for_device(const char* cause) {
  TORCH_CHECK(sync_debug_mode != 2, "called a synchronizing CUDA operation");
  if (sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation");
  wait_unchecked(cause);
}

EXPORT void set_listener(Listener listen) { listener = listen; }
EXPORT void set_sync_debug_mode(int mode) { sync_debug_mode = mode; }
EXPORT int get_sync_debug_mode() { return sync_debug_mode; }
