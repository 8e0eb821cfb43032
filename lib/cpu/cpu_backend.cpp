#include "cpu/cpu_backend.h"

#include <cstring>
#include <numeric>
#include <unordered_map>

#include "cpu/kernel_call.h"
#include "cpu/planner.h"
#include "cpu/scan.h"
#include "kernels/attributes.h"
#include "tensor/denormals.h"

namespace nanhunt {
namespace cpu {
namespace {

// What-if replays make new bodies without end, so the cache starts over at this size.
constexpr size_t kMaxPlans = 1 << 14;

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads) : threads_(threads) {}

  std::string_view name() const override { return "cpu"; }

  Tensor allocate(DType dtype, const Shape& shape) override {
    const int64_t bytes = element_count(shape) * info(dtype).bytes;
    const auto release = [pool = pool_, bytes](std::byte* memory) { pool->release(memory, bytes); };
    return {dtype, Layout::row_major(shape), {pool_->acquire(bytes), release}};
  }

  void copy(const Tensor& from, const Tensor& to) override {
    if (from.layout.is_row_major() && to.layout.is_row_major()) {
      const int64_t width = info(from.dtype).bytes;
      threads_.split(from.size(), 1, [&](int64_t begin, int64_t end) {
        std::memcpy(to.memory.get() + (to.layout.offset + begin) * width,
                    from.memory.get() + (from.layout.offset + begin) * width,
                    (end - begin) * width);
      });
      return;
    }
    Plan plan({&from, 1}, {&to, 1});
    cpu::copy(plan, plan.operand(0), plan.destinations()[0]);
    plan.finish();
    plan.run(threads_, *pool_, {&from, 1}, {&to, 1});
  }

  Counts scan(const Tensor& tensor) override { return scan_tensor(threads_, tensor); }

  Tensor evaluate(const Body& body, int slot, std::span<const Tensor> args) override {
    const Node& node = body.node(slot);
    const TensorType& type = body.type(slot);
    if (node.primitive == Primitive::Constant) {
      return scalar_value(node, type.dtype).broadcast_to(type.shape);
    }
    if (node.primitive == Primitive::View) {
      if (auto composed = args[0].layout.compose({node.shape, node.strides, node.offset})) {
        return args[0].with_layout(std::move(*composed));
      }
    }
    Tensor result = allocate(type.dtype, type.shape);
    const DenormalMode mode(body.flush_denormals);
    make_plan(body_of(node, args, body.flush_denormals), args, {&result, 1})
        .run(threads_, *pool_, args, {&result, 1});
    return result;
  }

  std::vector<Counts> run(const Body& body, std::span<const Tensor> operands,
                          std::span<const Tensor> destinations) override {
    Plan& plan = plan_for(body, operands, destinations);
    const DenormalMode mode(body.flush_denormals);
    return plan.run(threads_, *pool_, operands, destinations);
  }

 private:
  static Body body_of(Node node, std::span<const Tensor> args, bool flush_denormals) {
    std::vector<TensorType> types;
    for (const Tensor& arg : args) {
      types.push_back(arg.type());
    }
    Body body(std::move(types));
    body.flush_denormals = flush_denormals;
    std::iota(node.args.begin(), node.args.end(), 0);
    body.add_output(body.add(std::move(node)));
    return body;
  }

  Plan& plan_for(const Body& body, std::span<const Tensor> operands,
                 std::span<const Tensor> destinations) {
    const uint64_t key = 2 * body.id() + (body.flush_denormals ? 1 : 0);
    for (auto [entry, end] = plans_.equal_range(key); entry != end; ++entry) {
      if (entry->second.accepts(operands, destinations)) {
        return entry->second;
      }
    }
    if (plans_.size() >= kMaxPlans) {
      plans_.clear();
    }
    return plans_.emplace(key, make_plan(body, operands, destinations))->second;
  }

  ThreadPool threads_;
  std::shared_ptr<BufferPool> pool_ = std::make_shared<BufferPool>();
  std::unordered_multimap<uint64_t, Plan> plans_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> make_cpu_backend(int threads) {
  return std::make_unique<cpu::CpuBackend>(threads);
}

}  // namespace nanhunt
