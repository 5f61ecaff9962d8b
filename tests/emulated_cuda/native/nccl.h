// An "nccl" backend whose bytes Gloo moves. What it keeps of NCCL:
// - It takes only dense tensors on the current GPU, ignores tags, and runs a group's operations in order.
// - A result holds junk until it is waited for, and an input may be neither changed nor freed before then.
// - A lost peer raises no error. The wait lasts until `abort`, or until the timeout ends the process.
#include <csignal>
#include <deque>
#include <iostream>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

using Tensors = std::vector<Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

static bool overlap(const Tensor& a, const Tensor& b) {
  auto *x = static_cast<const char*>(a.const_data_ptr()), *y = static_cast<const char*>(b.const_data_ptr());
  return a.is_alias_of(b) && x < y + b.nbytes() && y < x + a.nbytes();
}

// One operation. Gloo works on copies of its tensors.
struct Transfer {
  std::string name;
  Tensors inputs, outputs, sent, received;
  WorkPtr work;

  // Where an output covers an input, as in a gather in place, that part stays readable.
  void stage(bool in_place) {
    for (auto& each : inputs) sent.push_back(host_view(each).clone());
    for (auto& each : outputs) received.push_back(host_view(each).clone());
    for (auto& each : outputs) fill_with_junk(each.mutable_data_ptr(), each.nbytes());
    if (in_place) inputs.clear(), sent.clear();
    for (size_t i = 0; i < inputs.size(); i++) host_view(inputs[i]).copy_(sent[i]);
  }

  void deliver() {
    for (auto* tensors : {&inputs, &outputs})
      for (auto& each : *tensors) TORCH_CHECK(!is_freed(each), "A tensor of ", name, " was freed before the wait for it");
    for (size_t i = 0; i < inputs.size(); i++)
      TORCH_CHECK(!sent[i].numel() || !memcmp(inputs[i].const_data_ptr(), sent[i].const_data_ptr(), sent[i].nbytes()),
                  "The input of ", name, " was changed before the wait for it");
    for (size_t i = 0; i < outputs.size(); i++) host_view(outputs[i]).copy_(received[i]);
  }

  bool writes_where(const Transfer& other) const {
    for (auto& output : outputs)
      for (auto* tensors : {&other.inputs, &other.outputs})
        for (auto& each : *tensors)
          if (overlap(output, each)) return true;
    return false;
  }
};

class EmulatedNccl final : public c10d::Backend {
 public:
  EmulatedNccl(c10::intrusive_ptr<c10d::Backend> gloo, std::chrono::milliseconds timeout)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)), timeout_(timeout) {}

  const std::string getBackendName() const override { return "nccl"; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return started_; }
  void setTimeout(std::chrono::milliseconds timeout) override { gloo_->setTimeout(timeout_ = timeout); }

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { in_batch_ = true; }
  WorkPtr endCoalescing() override { return in_batch_ = false, handle(); }

  WorkPtr send(Tensors& tensors, int peer, int) override {
    return start("send", tensors, {}, true, [&](Transfer& t) { return gloo_->send(t.sent, peer, 0); });
  }
  WorkPtr recv(Tensors& tensors, int peer, int) override {
    return start("recv", {}, tensors, true, [&](Transfer& t) { return gloo_->recv(t.received, peer, 0); });
  }
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const bool is_root = options.rootRank == rank_;
    return start("broadcast", is_root ? tensors : Tensors(), is_root ? Tensors() : tensors, options.asyncOp,
                 [&](Transfer& t) { return gloo_->broadcast(is_root ? t.sent : t.received, options); });
  }
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return start("all_reduce", tensors, tensors, options.asyncOp,
                 [&](Transfer& t) { return gloo_->allreduce(t.received, options); }, true);
  }
  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    for (Tensors one; auto& each : tensors) allreduce(one = {each}, options);
    return handle();
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    const bool is_root = options.rootRank == rank_;
    return start("reduce", tensors, is_root ? tensors : Tensors(), options.asyncOp, [&](Transfer& t) {
      Tensors sum = {is_root ? t.received[0] : t.sent[0].clone()};
      return gloo_->reduce(sum, options);
    }, is_root);
  }
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    return start("all_gather", inputs, outputs[0], options.asyncOp, [&](Transfer& t) {
      std::vector<Tensors> parts = {t.received};
      return gloo_->allgather(parts, t.sent, options);
    });
  }
  WorkPtr _allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions& options) override {
    check_shards(output, input);
    return start("all_gather", {input}, {output}, options.asyncOp, [&](Transfer& t) {
      Tensor whole = t.received[0].view(-1), part = t.sent[0].view(-1);
      return gloo_->_allgather_base(whole, part, options);
    });
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    for (size_t i = 0; i < inputs.size(); i++) _allgather_base(outputs[i], inputs[i], options);
    return handle();
  }
  WorkPtr _reduce_scatter_base(Tensor& output, Tensor& input, const c10d::ReduceScatterOptions& options) override {
    check_shards(input, output);
    return start("reduce_scatter", {input}, {output}, options.asyncOp, [&](Transfer& t) {
      Tensor part = t.received[0].view(-1), whole = t.sent[0].view(-1);
      return gloo_->_reduce_scatter_base(part, whole, options);
    });
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) override {
    for (size_t i = 0; i < inputs.size(); i++) _reduce_scatter_base(outputs[i], inputs[i], options);
    return handle();
  }
  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs, const c10d::ReduceScatterOptions& options) override {
    return start("reduce_scatter", inputs[0], outputs, options.asyncOp, [&](Transfer& t) {
      std::vector<Tensors> parts(1);
      for (auto& each : t.sent) parts[0].push_back(each.clone());
      return gloo_->reduce_scatter(t.received, parts, options);
    });
  }
  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    return start("gather", inputs, outputs.empty() ? Tensors() : outputs[0], options.asyncOp, [&](Transfer& t) {
      std::vector<Tensors> parts(options.rootRank == rank_, t.received);
      return gloo_->gather(parts, t.sent, options);
    });
  }
  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs, const c10d::ScatterOptions& options) override {
    return start("scatter", inputs.empty() ? Tensors() : inputs[0], outputs, options.asyncOp, [&](Transfer& t) {
      std::vector<Tensors> parts(options.rootRank == rank_, t.sent);
      return gloo_->scatter(t.received, parts, options);
    });
  }
  WorkPtr alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_sizes,
                        std::vector<int64_t>& input_sizes, const c10d::AllToAllOptions& options) override {
    return start("all_to_all", {input}, {output}, options.asyncOp, [&](Transfer& t) {
      return gloo_->alltoall_base(t.received[0], t.sent[0], output_sizes, input_sizes, options);
    });
  }
  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    wait_unchecked("barrier");
    return start("barrier", {}, {}, options.asyncOp, [&](Transfer&) { return gloo_->barrier(options); });
  }

  // Like NCCL's, it waits for the group's other ranks.
  void shutdown() override {
    if (!started_ || aborted_ || std::exchange(closed_, true)) return;
    start("destroy", {}, {}, false, [&](Transfer&) { return gloo_->barrier(); });
  }

  void abort() override {
    {
      Lock lock(abort_mutex_);
      aborted_ = true;
    }
    abort_signal_.notify_all();
    // Gloo has no abort, but fails everything in flight when one receive times out.
    for (int peer = 0; peer < size_; peer++) try {
        Tensors nothing = {at::empty({1})};
        if (peer != rank_) gloo_->recv(nothing, peer, 1)->wait(std::chrono::milliseconds(1));
      } catch (const std::exception&) {
      }
  }

 private:
  struct Handle final : c10d::Work {
    Handle(c10::intrusive_ptr<EmulatedNccl> group, uint64_t count) : group(std::move(group)), count(count) {}
    bool wait(std::chrono::milliseconds) override { return group->finish(count), true; }
    void synchronize() override { group->finish(count); }
    bool isCompleted() override { return group->finished_ >= count; }
    c10::intrusive_ptr<EmulatedNccl> group;
    uint64_t count;
  };

  WorkPtr handle() { return c10::make_intrusive<Handle>(c10::intrusive_ptr<EmulatedNccl>::reclaim_copy(this), started_); }

  void check_shards(const Tensor& whole, const Tensor& part) const {
    TORCH_CHECK(whole.dtype() == part.dtype(), "NCCL needs the same dtype in the input and the output");
    TORCH_CHECK(whole.numel() == part.numel() * size_, "NCCL needs one tensor to be world_size times the other");
  }

  template <class Launch>
  WorkPtr start(const char* name, Tensors inputs, Tensors outputs, bool is_async, Launch launch, bool in_place = false) {
    TORCH_CHECK_WITH(DistBackendError, !aborted_, "NCCL communicator was aborted on rank ", rank_, ".");
    Unobserved unobserved;
    int64_t bytes = 0;
    for (auto& each : inputs) bytes += each.nbytes();
    for (auto* tensors : {&inputs, &outputs})
      for (auto& each : *tensors) {
        TORCH_CHECK(each.device() == Device(c10::kCUDA, current_device), name, " got a tensor on ", each.device(),
                    ", not on the current GPU");
        TORCH_CHECK(each.is_contiguous(), name, ": Tensors must be contiguous");
        TORCH_CHECK(each.scalar_type() != at::kShort, name, ": NCCL has no int16");
        TORCH_CHECK(!is_freed(each), name, " got a tensor whose storage was freed");
      }
    report("transfer", name, bytes);

    std::lock_guard lock(queue_mutex_);
    Transfer transfer{name, std::move(inputs), std::move(outputs)};
    for (size_t i = queue_.size(); i--;)
      if (queue_[i].writes_where(transfer) || transfer.writes_where(queue_[i])) {
        finish(finished_ + i + 1);
        break;
      }
    transfer.stage(in_place);
    try {
      transfer.work = launch(transfer);
    } catch (const c10::Error&) {
      throw;
    } catch (const std::runtime_error&) {  // Gloo has noticed a lost peer, which NCCL would not.
    }
    queue_.push_back(std::move(transfer));
    started_++;
    if (!is_async && !in_batch_) finish(started_);
    return handle();
  }

  // Completes the group's first `count` operations.
  void finish(uint64_t count) {
    Unobserved unobserved;
    std::lock_guard lock(queue_mutex_);
    while (finished_ < count) {
      Transfer transfer = std::move(queue_.front());
      queue_.pop_front();
      finished_++;
      if (arrives(transfer)) transfer.deliver();
    }
  }

  bool arrives(Transfer& transfer) {
    const auto deadline = std::chrono::steady_clock::now() + timeout_;
    std::string cause = "a peer has gone";
    try {
      if (transfer.work && !aborted_) return transfer.work->wait();
    } catch (const std::exception& error) {
      cause = error.what();
    }
    std::unique_lock lock(abort_mutex_);
    if (abort_signal_.wait_until(lock, deadline, [&] { return aborted_.load(); })) return false;
    std::cerr << "Emulated NCCL: the watchdog caught a timeout in " << transfer.name << " (" << cause << ")\n";
    std::_Exit(128 + SIGABRT);
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::chrono::milliseconds timeout_;
  std::recursive_mutex queue_mutex_;
  std::deque<Transfer> queue_;
  std::atomic<uint64_t> started_ = 0, finished_ = 0;
  bool in_batch_ = false, closed_ = false;
  std::mutex abort_mutex_;
  std::condition_variable abort_signal_;
  std::atomic<bool> aborted_ = false;
};

// A process group carries the backends to and from Python, which spares this library pybind11.
static void add_nccl(const c10::intrusive_ptr<c10d::ProcessGroup>& group, int64_t timeout_ms) {
  auto backend = c10::make_intrusive<EmulatedNccl>(group->getBackend(c10::kCPU), std::chrono::milliseconds(timeout_ms));
  group->setBackend(c10::kCUDA, c10d::ProcessGroup::BackendType::NCCL, backend);
}

EXPORT void register_nccl() {
  auto& library = *new torch::Library(torch::Library::DEF, "emulated_cuda", std::nullopt, __FILE__, __LINE__);
  library.def("add_nccl", &add_nccl);
}
