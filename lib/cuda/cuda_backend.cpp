// The backend, and the symbol by which the command finds it.
#include <utility>

#include "cuda/bodies.h"
#include "cuda/transfers.h"
#include "kernels/plugin.h"

namespace nanhunt::cuda {
namespace {

class CudaBackend final : public Device {
 public:
  CudaBackend(int number, std::unique_ptr<Backend> host)
      : gpu_(std::make_shared<Gpu>(number)), host_(std::move(host)), counters_(*gpu_) {}

  std::string_view name() const override { return gpu_->name(); }
  std::map<std::string, int> host_runs() const override { return host_runs_; }
  bool holds(const Tensor& tensor) const override { return gpu_->holds(tensor); }

  Tensor allocate(DType dtype, const Shape& shape) override { return gpu_->allocate(dtype, shape); }

  Tensor to_device(const Tensor& tensor) override {
    return holds(tensor) ? tensor : uploaded(*gpu_, tensor);
  }

  Tensor to_host(const Tensor& tensor) override {
    return holds(tensor) ? downloaded(*gpu_, tensor, *host_) : tensor;
  }

  void copy(const Tensor& from, const Tensor& to) override {
    if (holds(to) && !is_complex(to.dtype)) {
      try {
        KernelQueue(*gpu_, counters_, false).write(LazyTensor(to_device(from)), to);
        return;
      } catch (const Unsupported&) {
        // The host can copy anything.
      }
    }
    const Tensor target = to_host(to);
    host_->copy(to_host(from), target);
    if (holds(to)) {
      upload_into(*gpu_, target, to);
    }
  }

  Counts scan(const Tensor& tensor) override {
    if (holds(tensor)) {
      try {
        KernelQueue queue(*gpu_, counters_, false);
        const PendingCounts pending = write_and_count(queue, LazyTensor(tensor), {});
        return pending.read(synchronize());
      } catch (const Unsupported&) {
        // The host can scan anything.
      }
    }
    return host_->scan(to_host(tensor));
  }

  Tensor evaluate(const Body& body, int slot, std::span<const Tensor> args) override {
    const bool stays = std::ranges::any_of(args, [&](const Tensor& arg) { return holds(arg); });
    Tensor result;
    try {
      KernelQueue queue(*gpu_, counters_, body.flush_denormals);
      result = queue_node(queue, body, slot, on_device(args));
      if (!queue.fault_tests.empty()) {
        test_for_faults(queue.fault_tests, synchronize());
      }
    } catch (const Unsupported&) {
      result = host_->evaluate(body, slot, on_host(args));
    }
    return stays ? to_device(result) : to_host(result);
  }

  std::vector<Counts> run(const Body& body, std::span<const Tensor> operands,
                          std::span<const Tensor> destinations) override {
    const std::vector<Tensor> targets = on_device(destinations);
    start(body, operands, targets);
    synchronize();
    Completion completion = std::move(completions_.back());
    completions_.pop_back();
    if (completion.fault) {
      throw KernelFault(*completion.fault);
    }
    for (size_t i = 0; i < targets.size(); ++i) {
      if (!holds(destinations[i])) {
        download_into(*gpu_, targets[i], destinations[i]);
      }
    }
    return std::move(completion.counts);
  }

  void start(const Body& body, std::span<const Tensor> operands,
             std::span<const Tensor> destinations) override {
    try {
      KernelQueue queue(*gpu_, counters_, body.flush_denormals);
      std::vector<PendingCounts> pending_counts =
          queue_body(queue, body, on_device(operands), destinations);
      pending_bodies_.push_back(
          {completions_.size(), std::move(pending_counts), std::move(queue.fault_tests)});
      completions_.emplace_back();
    } catch (const Unsupported& unsupported) {
      ++host_runs_[unsupported.what()];
      completions_.push_back(run_on_host(body, operands, destinations));
    }
  }

  std::vector<Completion> finish() override {
    synchronize();
    return std::exchange(completions_, {});
  }

 private:
  // A started body whose counts and faults have not been read back yet.
  struct PendingBody {
    size_t completion;
    std::vector<PendingCounts> pending_counts;
    std::vector<FaultTest> fault_tests;
  };

  static void test_for_faults(const std::vector<FaultTest>& tests, std::span<const Word> words) {
    for (const FaultTest& test : tests) {
      test(words);
    }
  }

  // Waits for the device, fills in the completions, and gives the counters.
  std::vector<Word> synchronize() {
    std::vector<Word> words = counters_.close();
    for (const PendingBody& body : std::exchange(pending_bodies_, {})) {
      Completion& completion = completions_[body.completion];
      try {
        test_for_faults(body.fault_tests, words);
      } catch (const KernelFault& fault) {
        completion.fault = fault;
      }
      for (const PendingCounts& pending : body.pending_counts) {
        completion.counts.push_back(pending.read(words));
      }
    }
    return words;
  }

  Completion run_on_host(const Body& body, std::span<const Tensor> operands,
                         std::span<const Tensor> destinations) {
    const std::vector<Tensor> targets = on_host(destinations);
    Completion completion;
    try {
      completion.counts = host_->run(body, on_host(operands), targets);
    } catch (const KernelFault& fault) {
      completion.fault = fault;
    }
    for (size_t i = 0; i < targets.size(); ++i) {
      upload_into(*gpu_, targets[i], destinations[i]);
    }
    return completion;
  }

  std::vector<Tensor> on_device(std::span<const Tensor> tensors) {
    std::vector<Tensor> moved(tensors.size());
    std::ranges::transform(tensors, moved.begin(), [&](const Tensor& t) { return to_device(t); });
    return moved;
  }

  std::vector<Tensor> on_host(std::span<const Tensor> tensors) {
    std::vector<Tensor> moved(tensors.size());
    std::ranges::transform(tensors, moved.begin(), [&](const Tensor& t) { return to_host(t); });
    return moved;
  }

  std::shared_ptr<Gpu> gpu_;
  std::unique_ptr<Backend> host_;
  DeviceCounters counters_;
  std::vector<Completion> completions_;
  std::vector<PendingBody> pending_bodies_;
  std::map<std::string, int> host_runs_;
};

std::unique_ptr<Device> open(int number, std::unique_ptr<Backend> host) {
  return std::make_unique<CudaBackend>(number, std::move(host));
}

}  // namespace
}  // namespace nanhunt::cuda

extern "C" const nanhunt::Plugin nanhunt_plugin = {nanhunt::kPluginInterface, nanhunt::cuda::open};
