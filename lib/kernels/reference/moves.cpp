#include <cstring>

#include "kernels/attributes.h"
#include "kernels/functor_table.h"
#include "kernels/reference/call.h"

namespace nanhunt::reference {
namespace {

void view(const Call& call) {
  const Layout places{call.node.shape, call.node.strides, call.node.offset};
  for (int64_t i = 0; i < call.result.size(); ++i) {
    copy_element(call.args[0], places.locate(i), call.result, i);
  }
}

// Combines element i of the updates into position targets[i] of the result.
void combine_into_result(const Call& call, Combine combine, const Tensor& updates,
                         const std::vector<int64_t>& targets) {
  visit_wide(updates.dtype, [&]<typename Wide>(Wide) {
    std::vector<Wide> totals(call.result.size());
    for (int64_t i = 0; i < call.result.size(); ++i) {
      totals[i] = call.read<Wide>(call.result, i);
    }
    visit_combiner(combine, call.node.ignore_nan, [&]<typename Functor>(Functor functor) {
      if constexpr (std::invocable<Functor, Wide, Wide>) {
        for (int64_t i = 0; i < updates.size(); ++i) {
          if (targets[i] != kNoIndex) {
            totals[targets[i]] = functor(totals[targets[i]], call.read<Wide>(updates, i));
            call.write(targets[i], totals[targets[i]]);
          }
        }
      }
    });
  });
}

void fold(const Call& call) {
  const Layout places{call.args[0].shape(), call.node.strides, call.node.offset};
  std::vector<int64_t> targets(places.size());
  for (int64_t i = 0; i < places.size(); ++i) {
    targets[i] = places.locate(i);
  }
  combine_into_result(call, Combine::Sum, call.args[0], targets);
}

void bitcast(const Call& call) {
  const Tensor packed = Tensor::zeros(call.args[0].dtype, call.args[0].shape());
  for (int64_t i = 0; i < packed.size(); ++i) {
    copy_element(call.args[0], i, packed, i);
  }
  std::memcpy(call.result.memory.get(), packed.memory.get(), packed.bytes());
  if (call.result.dtype == DType::Bool) {
    for (Flag& flag : std::span(call.result.data<Flag>(), call.result.size())) {
      flag = flag != 0 ? 1 : 0;
    }
  }
}

void place(const Tensor& part, const Shape& corner, const Tensor& whole) {
  for (int64_t i = 0; i < part.size(); ++i) {
    Shape index = unravel(i, part.shape());
    for (size_t axis = 0; axis < index.size(); ++axis) {
      index[axis] += corner[axis];
    }
    copy_element(part, i, whole, ravel(index, whole.shape()));
  }
}

void concat(const Call& call) {
  Shape corner(call.result.shape().size(), 0);
  for (const Tensor& part : call.args) {
    place(part, corner, call.result);
    corner[call.node.axis()] += part.shape()[call.node.axis()];
  }
}

void pad(const Call& call) {
  for (int64_t i = 0; i < call.result.size(); ++i) {
    copy_element(call.args[1], 0, call.result, i);
  }
  place(call.args[0], call.node.low, call.result);
}

// The elements of the first argument that the indexes pick.
struct Picked {
  Shape shape;
  std::vector<int64_t> positions;  // Or kNoIndex.
};

Picked pick(const Call& call) {
  const Shape& source = call.args[0].shape();
  const auto indexes = call.args.subspan(call.node.first_index());
  Shape common;
  for (const Tensor& index : indexes) {
    common = broadcast_shapes(common, index.shape());
  }
  const Shape row(source.begin() + std::ssize(indexes), source.end());
  Picked picked{common, {}};
  picked.shape.insert(picked.shape.end(), row.begin(), row.end());
  for (int64_t i = 0; i < element_count(common); ++i) {
    int64_t start = 0;
    bool valid = true;
    for (size_t axis = 0; axis < indexes.size(); ++axis) {
      const int64_t given = indexes[axis].broadcast_to(common).integer_at(i);
      const int64_t index = resolve_index(call.node, given, source[axis]);
      valid = valid && index != kNoIndex;
      start = start * source[axis] + index;
    }
    for (int64_t j = 0; j < element_count(row); ++j) {
      picked.positions.push_back(valid ? start * element_count(row) + j : kNoIndex);
    }
  }
  return picked;
}

void gather(const Call& call) {
  const Tensor fill = scalar_value(call.node, call.result.dtype);
  const Picked picked = pick(call);
  for (int64_t i = 0; i < call.result.size(); ++i) {
    if (picked.positions[i] == kNoIndex) {
      copy_element(fill, 0, call.result, i);
    } else {
      copy_element(call.args[0], picked.positions[i], call.result, i);
    }
  }
}

void scatter(const Call& call) {
  const Picked picked = pick(call);
  const Tensor updates = call.args[1].broadcast_to(picked.shape);
  for (int64_t i = 0; i < call.result.size(); ++i) {
    copy_element(call.args[0], i, call.result, i);
  }
  if (call.node.combine != Combine::Set) {
    combine_into_result(call, call.node.combine, updates, picked.positions);
    return;
  }
  for (int64_t i = 0; i < updates.size(); ++i) {
    if (picked.positions[i] != kNoIndex) {
      copy_element(updates, i, call.result, picked.positions[i]);
    }
  }
}

void nonzero(const Call& call) {
  std::vector<int64_t> found;
  for (int64_t i = 0; i < call.args[0].size(); ++i) {
    if (call.args[0].integer_at(i) != 0) {
      found.push_back(i);
    }
  }
  require_recorded_size(call.node, std::ssize(found));
  std::ranges::copy(found, call.result.data<int64_t>());
}

}  // namespace

void run_move(const Call& call) {
  switch (call.node.primitive) {
    case Primitive::View:
      return view(call);
    case Primitive::Fold:
      return fold(call);
    case Primitive::Bitcast:
      return bitcast(call);
    case Primitive::Concat:
      return concat(call);
    case Primitive::Pad:
      return pad(call);
    case Primitive::Gather:
      return gather(call);
    case Primitive::Scatter:
      return scatter(call);
    default:
      return nonzero(call);
  }
}

}  // namespace nanhunt::reference
