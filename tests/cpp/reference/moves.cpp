#include <cstring>

#include "kernels/attributes.h"
#include "kernels/functor_table.h"
#include "reference/evaluation.h"

namespace nanhunt::reference {
namespace {

void view(const Evaluation& eval) {
  const Layout positions{eval.node.shape, eval.node.strides, eval.node.offset};
  for (int64_t i = 0; i < eval.result.size(); ++i) {
    copy_element(eval.args[0], positions.locate(i), eval.result, i);
  }
}

// Combines element i of the updates into position targets[i] of the result.
void combine_into_result(const Evaluation& eval, Combine combine, const Tensor& updates,
                         const std::vector<int64_t>& targets) {
  visit_wide(updates.dtype, [&]<typename Wide>(Wide) {
    std::vector<Wide> totals(eval.result.size());
    for (int64_t i = 0; i < eval.result.size(); ++i) {
      totals[i] = eval.read<Wide>(eval.result, i);
    }
    visit_combiner(combine, eval.node.ignore_nan, [&]<typename Functor>(Functor functor) {
      if constexpr (std::invocable<Functor, Wide, Wide>) {
        for (int64_t i = 0; i < updates.size(); ++i) {
          if (targets[i] != kNoIndex) {
            totals[targets[i]] = functor(totals[targets[i]], eval.read<Wide>(updates, i));
            eval.write(targets[i], totals[targets[i]]);
          }
        }
      }
    });
  });
}

void fold(const Evaluation& eval) {
  const Layout positions{eval.args[0].shape(), eval.node.strides, eval.node.offset};
  std::vector<int64_t> targets(positions.size());
  for (int64_t i = 0; i < positions.size(); ++i) {
    targets[i] = positions.locate(i);
  }
  combine_into_result(eval, Combine::Sum, eval.args[0], targets);
}

void bitcast(const Evaluation& eval) {
  const Tensor packed = Tensor::zeros(eval.args[0].dtype, eval.args[0].shape());
  for (int64_t i = 0; i < packed.size(); ++i) {
    copy_element(eval.args[0], i, packed, i);
  }
  std::memcpy(eval.result.memory.get(), packed.memory.get(), packed.bytes());
  if (eval.result.dtype == DType::Bool) {
    for (Flag& flag : std::span(eval.result.data<Flag>(), eval.result.size())) {
      flag = flag != 0 ? 1 : 0;
    }
  }
}

void insert(const Tensor& part, const Shape& corner, const Tensor& whole) {
  for (int64_t i = 0; i < part.size(); ++i) {
    Shape index = unravel(i, part.shape());
    for (size_t axis = 0; axis < index.size(); ++axis) {
      index[axis] += corner[axis];
    }
    copy_element(part, i, whole, ravel(index, whole.shape()));
  }
}

void concat(const Evaluation& eval) {
  Shape corner(eval.result.shape().size(), 0);
  for (const Tensor& part : eval.args) {
    insert(part, corner, eval.result);
    corner[eval.node.axis()] += part.shape()[eval.node.axis()];
  }
}

void pad(const Evaluation& eval) {
  for (int64_t i = 0; i < eval.result.size(); ++i) {
    copy_element(eval.args[1], 0, eval.result, i);
  }
  insert(eval.args[0], eval.node.low, eval.result);
}

// The elements of the first argument that the indexes pick.
struct Picked {
  Shape shape;
  std::vector<int64_t> positions;  // Or kNoIndex.
};

Picked pick(const Evaluation& eval) {
  const Shape& source = eval.args[0].shape();
  const auto indexes = eval.args.subspan(eval.node.first_index());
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
      const int64_t index = resolve_index(eval.node, given, source[axis]);
      valid = valid && index != kNoIndex;
      start = start * source[axis] + index;
    }
    for (int64_t j = 0; j < element_count(row); ++j) {
      picked.positions.push_back(valid ? start * element_count(row) + j : kNoIndex);
    }
  }
  return picked;
}

void gather(const Evaluation& eval) {
  const Tensor fill = scalar_value(eval.node, eval.result.dtype);
  const Picked picked = pick(eval);
  for (int64_t i = 0; i < eval.result.size(); ++i) {
    if (picked.positions[i] == kNoIndex) {
      copy_element(fill, 0, eval.result, i);
    } else {
      copy_element(eval.args[0], picked.positions[i], eval.result, i);
    }
  }
}

void scatter(const Evaluation& eval) {
  const Picked picked = pick(eval);
  const Tensor updates = eval.args[1].broadcast_to(picked.shape);
  for (int64_t i = 0; i < eval.result.size(); ++i) {
    copy_element(eval.args[0], i, eval.result, i);
  }
  if (eval.node.combine != Combine::Set) {
    combine_into_result(eval, eval.node.combine, updates, picked.positions);
    return;
  }
  for (int64_t i = 0; i < updates.size(); ++i) {
    if (picked.positions[i] != kNoIndex) {
      copy_element(updates, i, eval.result, picked.positions[i]);
    }
  }
}

void nonzero(const Evaluation& eval) {
  std::vector<int64_t> found;
  for (int64_t i = 0; i < eval.args[0].size(); ++i) {
    if (eval.args[0].integer_at(i) != 0) {
      found.push_back(i);
    }
  }
  require_recorded_size(eval.node, std::ssize(found));
  std::ranges::copy(found, eval.result.data<int64_t>());
}

}  // namespace

void run_move(const Evaluation& eval) {
  switch (eval.node.primitive) {
    case Primitive::View:
      return view(eval);
    case Primitive::Fold:
      return fold(eval);
    case Primitive::Bitcast:
      return bitcast(eval);
    case Primitive::Concat:
      return concat(eval);
    case Primitive::Pad:
      return pad(eval);
    case Primitive::Gather:
      return gather(eval);
    case Primitive::Scatter:
      return scatter(eval);
    default:
      return nonzero(eval);
  }
}

}  // namespace nanhunt::reference
