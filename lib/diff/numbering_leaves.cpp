// The numbers that the two steps start from.
#include "diff/numbering.h"

#include <utility>

namespace nanhunt {

void Numbering::number_leaves() {
  std::unordered_map<int, std::vector<Both<ValueRef>>> shared;  // By B's leaf.
  std::unordered_set<int> shared_in_a;
  for (const auto* pairs : {&step_->shared_leaves, &std::as_const(substitution_.leaves)}) {
    for (const Both<ValueRef>& pair : *pairs) {
      shared[pair[kB].value].push_back(pair);
      shared_in_a.insert(pair[kA].value);
    }
  }
  for (const size_t side : kSides) {
    const Trace& trace = step_->trace(side);
    for (int value = 0; trace.is_leaf(value); ++value) {
      if (value == substitution_.ones[side]) {
        assign(side, value, number_of_one(side));
      } else if (side == kB && shared.contains(value)) {
        number_shared_leaf(value, shared.at(value));
      } else {
        number_own_leaf(side, value, side == kA && shared_in_a.contains(value));
      }
    }
  }
}

int Numbering::number_of_one(size_t side) {
  return number_for(side, Tensor::from_values(DType::Float64, {1}, {1}), 0);
}

int Numbering::number_for(size_t side, const Tensor& buffer, double slack) {
  if (!computes() || !buffer) {
    return table_.add();
  }
  const int found = table_.find_or_add(sketch_of(step_->cpu(), buffer), side, slack);
  table_[found].buffer = PatchedBuffer(buffer);
  return found;
}

void Numbering::number_own_leaf(size_t side, int value, bool is_shared) {
  const Trace& trace = step_->trace(side);
  const Tensor buffer = computes() ? step_->buffer_of_leaf(side, value) : Tensor{};
  const uint64_t signature = content_hash(trace, value);
  int found = table_.find(signature);
  if (is_shared && trace.values[value].size >= kLargeElements) {
    // Nothing needs to recognise large state by its elements.
    found = table_.add();
    table_[found].buffer = PatchedBuffer(buffer);
  } else if (is_shared) {
    found = number_for(side, buffer, 0);
  } else if (found == kNone) {
    // The other run may compute what this one was given.
    const bool is_rounded = trace.values[value].dtype == DType::Float32;
    const bool is_scalar =
        is_rounded && buffer && buffer.size() == 1 && std::isfinite(buffer.at(0));
    found = number_for(
        side,
        is_scalar ? Tensor::from_values(DType::Float64, {1}, {unrounded(buffer.at(0))}) : buffer,
        is_rounded ? slack_of_constants() : 0);
  }
  table_.remember(signature, found);
  assign(side, value, found);
}

void Numbering::number_shared_leaf(int value, std::span<const Both<ValueRef>> pairs) {
  const int source = pairs[0][kA].value;
  const bool has_one_layout = std::ranges::all_of(pairs, [&](const Both<ValueRef>& pair) {
    return pair[kA].value == source && pair[kA].layout == pair[kB].layout;
  });
  if (has_one_layout &&
      step_->trace(kA).values[source].size == step_->trace(kB).values[value].size) {
    assign(kB, value, number(kA, source));
    return;
  }
  Backend& cpu = step_->cpu();
  PatchedBuffer buffer(computes() ? step_->buffer_of_leaf(kB, value) : Tensor{});
  for (const Both<ValueRef>& pair : pairs) {
    if (const Tensor whole = step_->buffer_of_leaf(kA, pair[kA].value); whole && buffer) {
      buffer = buffer.with(pair[kB].layout, whole.with_layout(pair[kA].layout));
    }
  }
  const int found = number_for(kB, buffer.whole(cpu), 0);
  table_[found].group = group(kA, source);
  assign(kB, value, found);
}

}  // namespace nanhunt
