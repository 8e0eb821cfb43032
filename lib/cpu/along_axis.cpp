// arg_reduce, scan and argsort. Each works on lines: the 1-D slices of a tensor along one axis.
#include <numeric>

#include "cpu/block_kernels.h"
#include "cpu/kernel_call.h"
#include "cpu/strided.h"
#include "kernels/functor_table.h"

namespace nanhunt::cpu {
namespace {

// Takes `count` packed lines of that length, and writes their results packed.
using LineKernel = void (*)(const Node& node, const void* lines, int64_t count, int64_t length,
                            void* results);

Layout with_axis_last(const Layout& layout, int64_t axis) {
  return permuted(layout, axis_last_order(layout.shape.size(), axis));
}

void run_lines(ThreadPool& threads, const Node& node, LineKernel kernel, const Tensor& input,
               const Tensor& result) {
  const Strided source(with_axis_last(input.layout, node.axis()), input.dtype);
  const Strided target(with_axis_last(result.layout, node.axis()), result.dtype);
  const int64_t length = input.shape()[node.axis()];
  const int64_t result_length = result.shape()[node.axis()];
  threads.split(input.size() / length, length, [&](int64_t begin, int64_t end) {
    const int64_t count = end - begin;
    const int64_t input_bytes = divide_up(count * length * source.element_bytes(), 64) * 64;
    std::byte* block = thread_scratch(input_bytes + count * result_length * target.element_bytes());
    const std::byte* lines =
        source.fetch(input.memory.get(), begin * length, count * length, block);
    kernel(node, lines, count, length, block + input_bytes);
    target.write(result.memory.get(), begin * result_length, count * result_length,
                 block + input_bytes);
  });
}

TensorRef plan_lines(const KernelCall& call, DType input_dtype, DType result_dtype,
                     LineKernel kernel) {
  TensorRef result = call.packed_result(result_dtype);
  call.plan.add_kernel({converted(call.plan, call.args[0], input_dtype)}, result,
                       [node = call.node, kernel](ThreadPool& threads, auto args, auto& out) {
                         run_lines(threads, node, kernel, args[0], out);
                       });
  return result;
}

template <typename T, typename Beats>
void find_extremes(const Node& node, const void* lines, int64_t count, int64_t length,
                   void* results) {
  const bool nan_wins = !node.ignore_nan;
  for (int64_t number = 0; number < count; ++number) {
    const T* line = static_cast<const T*>(lines) + number * length;
    // Written for conditional moves: which element wins cannot be predicted.
    T best = line[0];
    int64_t position = 0;
    bool any_nan = is_nan(best);
    for (int64_t i = 1; i < length; ++i) {
      const bool wins = Beats{}(line[i], best);
      position += (i - position) & -static_cast<int64_t>(wins);
      best = wins ? line[i] : best;
      any_nan |= is_nan(line[i]);
    }
    if (any_nan) {
      const auto beats = [&](T x, T y) {
        return is_nan(x) != is_nan(y) ? is_nan(x) == nan_wins : Beats{}(x, y);
      };
      position = std::min_element(line, line + length, beats) - line;
    }
    static_cast<int64_t*>(results)[number] = position;
  }
}

template <typename T, typename Functor>
void running_totals(const Node& /*node*/, const void* lines, int64_t count, int64_t length,
                    void* results) {
  const T* in = static_cast<const T*>(lines);
  T* out = static_cast<T*>(results);
  for (int64_t number = 0; number < count; ++number, in += length, out += length) {
    std::partial_sum(in, in + length, out, Functor{});
  }
}

template <typename T>
void sort_positions(const Node& node, const void* lines, int64_t count, int64_t length,
                    void* results) {
  const auto below = [](T x, T y) { return x < y || (is_nan(y) && !is_nan(x)); };
  for (int64_t number = 0; number < count; ++number) {
    const T* line = static_cast<const T*>(lines) + number * length;
    int64_t* order = static_cast<int64_t*>(results) + number * length;
    std::iota(order, order + length, int64_t{0});
    std::stable_sort(order, order + length, [&](int64_t i, int64_t j) {
      return node.descending ? below(line[j], line[i]) : below(line[i], line[j]);
    });
  }
}

}  // namespace

TensorRef plan_arg_reduce(const KernelCall& call) {
  const DType dtype = compute_type(call.args[0].dtype);
  const bool largest = call.node.combine == Combine::Max;
  const auto kernel = visit_compute_type(dtype, [&]<typename T>(std::type_identity<T>) {
    if constexpr (OrderedValue<T>) {
      return largest ? &find_extremes<T, std::greater<T>> : &find_extremes<T, std::less<T>>;
    }
    return LineKernel{};
  });
  return plan_lines(call, dtype, DType::Int64, kernel);
}

TensorRef plan_scan(const KernelCall& call) {
  const Node& node = call.node;
  // A long running sum would drift in float32.
  const bool sums = node.combine == Combine::Sum || node.combine == Combine::LogSumExp;
  const DType dtype =
      sums && is_float(call.type.dtype) ? DType::Float64 : compute_type(call.type.dtype);
  const auto kernel = visit_combiner(node.combine, node.ignore_nan, [&]<typename Functor>(Functor) {
    return visit_compute_type(dtype, []<typename T>(std::type_identity<T>) {
      if constexpr (std::is_invocable_v<Functor, T, T>) {
        return &running_totals<T, Functor>;
      }
      return LineKernel{};
    });
  });
  return plan_lines(call, dtype, dtype, kernel);
}

TensorRef plan_argsort(const KernelCall& call) {
  const DType dtype = compute_type(call.args[0].dtype);
  const auto kernel = visit_compute_type(dtype, []<typename T>(std::type_identity<T>) {
    if constexpr (OrderedValue<T>) {
      return &sort_positions<T>;
    }
    return LineKernel{};
  });
  return plan_lines(call, dtype, DType::Int64, kernel);
}

}  // namespace nanhunt::cpu
