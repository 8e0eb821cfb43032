// The primitives that take or give indexes. Every index is checked before it is used.
#include <cstring>

#include "cpu/block_kernels.h"
#include "cpu/kernel_call.h"
#include "cpu/strided.h"
#include "kernels/attributes.h"

namespace nanhunt::cpu {
namespace {

// A strided source can have negative positions, so kNoIndex cannot mark a missing one.
constexpr int64_t kMissing = INT64_MIN;

// Turns blocks of int64 indexes into positions in the tensor that they index.
class IndexReader {
 public:
  IndexReader(const Node& node, std::span<const Tensor> indexes, const Layout& indexed)
      : node_(node), indexes_(indexes), indexed_(indexed) {
    for (const Tensor& index : indexes) {
      layouts_.emplace_back(index.layout, DType::Int64);
    }
  }

  void read(int64_t start, int64_t count, int64_t* positions) const {
    std::fill_n(positions, count, indexed_.offset);
    std::array<int64_t, kBlock> block;
    for (size_t axis = 0; axis < indexes_.size(); ++axis) {
      const auto* given = reinterpret_cast<const int64_t*>(layouts_[axis].fetch(
          indexes_[axis].memory.get(), start, count, reinterpret_cast<std::byte*>(block.data())));
      const int64_t length = indexed_.shape[axis];
      const int64_t stride = indexed_.strides[axis];
      for (int64_t i = 0; i < count; ++i) {
        const bool plain = given[i] >= 0 && given[i] < length;
        const int64_t index = plain ? given[i] : resolve_index(node_, given[i], length);
        const bool missing = index == kNoIndex || positions[i] == kMissing;
        positions[i] = missing ? kMissing : positions[i] + index * stride;
      }
    }
  }

 private:
  const Node& node_;
  std::span<const Tensor> indexes_;
  const Layout& indexed_;
  std::vector<Strided> layouts_;
};

// The call's indexes as int64, broadcast together.
std::vector<TensorRef> wide_indexes(const KernelCall& call) {
  const auto given = std::span(call.args).subspan(call.node.first_index());
  Shape shape;
  for (const TensorRef& index : given) {
    shape = broadcast_shapes(shape, index.shape());
  }
  std::vector<TensorRef> indexes;
  for (const TensorRef& index : given) {
    indexes.push_back(converted(call.plan, index, DType::Int64).broadcast_to(shape));
  }
  return indexes;
}

template <typename T>
void gather(ThreadPool& threads, const Node& node, const Tensor& source, const T& fill,
            std::span<const Tensor> indexes, const Tensor& result) {
  const IndexReader reader(node, indexes, source.layout);
  const Layout row_layout = axes_of(source.layout, indexes.size(), source.shape().size());
  const Strided row(row_layout, source.dtype);
  const int64_t length = row_layout.size();
  const T* buffer = reinterpret_cast<const T*>(source.memory.get());
  threads.split(indexes[0].size(), length, [&](int64_t begin, int64_t end) {
    std::array<int64_t, kBlock> positions;
    for (int64_t start = begin; start < end; start += kBlock) {
      const int64_t count = std::min(kBlock, end - start);
      reader.read(start, count, positions.data());
      T* out = result.data<T>() + start * length;
      for (int64_t i = 0; i < count; ++i, out += length) {
        if (positions[i] == kMissing) {
          std::fill_n(out, length, fill);
        } else if (length == 1) {
          *out = buffer[positions[i]];
        } else {
          row.read(reinterpret_cast<const std::byte*>(buffer + positions[i]), 0, length,
                   reinterpret_cast<std::byte*>(out));
        }
      }
    }
  });
}

// On one thread, since the order of updates to an element matters.
void scatter(const Node& node, const Tensor& updates, std::span<const Tensor> indexes,
             const Tensor& result) {
  const ScatterKernel combine = scatter_kernel(node.combine, node.ignore_nan, result.dtype);
  const IndexReader reader(node, indexes, result.layout);
  const Strided source(updates.layout, updates.dtype);
  const int64_t rows = indexes[0].size();
  const int64_t length = rows == 0 ? 0 : updates.size() / rows;
  const int64_t rows_at_once = std::max<int64_t>(kBlock / std::max<int64_t>(length, 1), 1);
  std::byte* block = thread_scratch(rows_at_once * length * source.element_bytes());
  std::array<int64_t, kBlock> positions;
  for (int64_t start = 0; start < rows; start += rows_at_once) {
    const int64_t count = std::min(rows_at_once, rows - start);
    reader.read(start, count, positions.data());
    std::replace(positions.begin(), positions.begin() + count, kMissing, kNoIndex);
    combine(result.memory.get(), positions.data(),
            source.fetch(updates.memory.get(), start * length, count * length, block), count,
            length);
  }
}

void nonzero(const Node& node, const Tensor& flags, const Tensor& result) {
  const int64_t capacity = result.size();
  int64_t found = 0;
  int64_t number = 0;
  for_each_position(flags.layout, [&](int64_t position) {
    if (flags.memory.get()[position] != std::byte{0} && found++ < capacity) {
      result.data<int64_t>()[found - 1] = number;
    }
    ++number;
  });
  require_recorded_size(node, found);
}

}  // namespace

TensorRef plan_gather(const KernelCall& call) {
  std::vector<TensorRef> args = wide_indexes(call);
  args.insert(args.begin(), call.args[0]);
  TensorRef result = call.packed_result(call.type.dtype);
  const Tensor fill = scalar_value(call.node, result.dtype);
  call.plan.add_kernel(
      args, result, [node = call.node, fill](ThreadPool& threads, auto tensors, const Tensor& out) {
        visit_width(info(out.dtype).bytes, [&]<typename T>(std::type_identity<T>) {
          gather(threads, node, tensors[0], *fill.data<T>(), tensors.subspan(1), out);
        });
      });
  return result;
}

TensorRef plan_scatter(const KernelCall& call) {
  const bool sets = call.node.combine == Combine::Set;
  TensorRef result = call.packed_result(sets ? call.type.dtype : compute_type(call.type.dtype));
  copy(call.plan, call.args[0], result);

  std::vector<TensorRef> args = wide_indexes(call);
  Shape picked = args[0].shape();
  picked.insert(picked.end(), result.shape().begin() + std::ssize(args), result.shape().end());
  args.insert(args.begin(), converted(call.plan, call.args[1], result.dtype).broadcast_to(picked));
  call.plan.add_kernel(args, result,
                       [node = call.node](ThreadPool&, auto tensors, const Tensor& out) {
                         scatter(node, tensors[0], tensors.subspan(1), out);
                       });
  return result;
}

TensorRef plan_nonzero(const KernelCall& call) {
  TensorRef result = call.packed_result(DType::Int64);
  call.plan.add_kernel(call.args, result,
                       [node = call.node](ThreadPool&, auto args, const Tensor& out) {
                         nonzero(node, args[0], out);
                       });
  return result;
}

}  // namespace nanhunt::cpu
