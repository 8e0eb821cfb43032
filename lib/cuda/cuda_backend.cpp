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
        Work(*gpu_, counters_, false).write(Formula(to_device(from)), to);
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
        Work work(*gpu_, counters_, false);
        const Tallied tallied = write_and_count(work, Formula(tensor), {});
        return tallied.read(settle());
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
      Work work(*gpu_, counters_, body.flush_denormals);
      result = queue_node(work, body, slot, on_device(args));
      if (!work.fault_tests.empty()) {
        test_for_faults(work.fault_tests, settle());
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
    settle();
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
      Work work(*gpu_, counters_, body.flush_denormals);
      std::vector<Tallied> tallies = queue_body(work, body, on_device(operands), destinations);
      awaited_.push_back({completions_.size(), std::move(tallies), std::move(work.fault_tests)});
      completions_.emplace_back();
    } catch (const Unsupported& lack) {
      ++host_runs_[lack.what()];
      completions_.push_back(run_on_host(body, operands, destinations));
    }
  }

  std::vector<Completion> finish() override {
    settle();
    return std::exchange(completions_, {});
  }

 private:
  // A completion that is still to be read from the counters.
  struct Awaited {
    size_t completion;
    std::vector<Tallied> tallies;
    std::vector<FaultTest> fault_tests;
  };

  static void test_for_faults(const std::vector<FaultTest>& tests, std::span<const Word> words) {
    for (const FaultTest& test : tests) {
      test(words);
    }
  }

  // Waits, fills in the completions, and gives the counters's words.
  std::vector<Word> settle() {
    std::vector<Word> words = counters_.close();
    for (const Awaited& awaited : std::exchange(awaited_, {})) {
      Completion& completion = completions_[awaited.completion];
      try {
        test_for_faults(awaited.fault_tests, words);
      } catch (const KernelFault& fault) {
        completion.fault = fault;
      }
      for (const Tallied& tallied : awaited.tallies) {
        completion.counts.push_back(tallied.read(words));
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
  std::vector<Awaited> awaited_;
  std::map<std::string, int> host_runs_;
};

std::unique_ptr<Device> open(int number, std::unique_ptr<Backend> host) {
  return std::make_unique<CudaBackend>(number, std::move(host));
}

}  // namespace
}  // namespace nanhunt::cuda

extern "C" const nanhunt::Plugin nanhunt_plugin = {nanhunt::kPluginInterface, nanhunt::cuda::open};
