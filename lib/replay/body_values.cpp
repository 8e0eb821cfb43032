#include "replay/body_values.h"

#include <algorithm>
#include <numeric>

#include "graph/chunks.h"

namespace nanhunt {

BodyValues::BodyValues(Replay& replay, int op, int block)
    : replay_(replay), op_(op), whole_(replay.body(op)), blocks_(Blocks::of(*whole_)) {
  open(block);
}

std::vector<int> BodyValues::blocks() const {
  std::vector<int> all(blocks_ ? blocks_->count() : 1);
  std::iota(all.begin(), all.end(), blocks_ ? 0 : kNone);
  return all;
}

void BodyValues::open(int block) {
  if (block == block_ && !values_.empty()) {
    return;
  }
  if (block != kNone && (!blocks_ || block >= blocks_->count())) {
    throw Unavailable("an edit has changed the op's blocks");
  }
  block_ = block;
  values_.assign(whole_->slot_count(), {});
  cut_.reset();
  block_body_.reset();
  if (block != kNone) {
    block_body_ = cut_.emplace(blocks_->cut(block)).build_in_place();
  }
}

bool BodyValues::in_any_block(const std::function<bool()>& test) {
  return std::ranges::any_of(blocks(), [&](int block) {
    open(block);
    return test();
  });
}

Box BodyValues::part(int slot) const {
  const Shape& shape = whole_->type(slot).shape;
  const Shape none(std::max<size_t>(shape.size(), 1), 0);
  return cut_ ? cut_->part(slot).value_or(Box::whole(none)) : Box::whole(shape);
}

std::optional<Box> BodyValues::output_part(int block, size_t output) const {
  return block == kNone ? Box::whole(whole_->type(whole_->outputs()[output]).shape)
                        : blocks_->output_part(block, output);
}

Tensor BodyValues::operand(int input) {
  const std::optional<Box> box = cut_ ? cut_->part(input) : std::nullopt;
  if (cut_ && !box) {
    return Tensor::zeros(whole_->type(input).dtype, {0});
  }
  const auto known = provided_.find(input);
  if (known == provided_.end()) {
    return replay_.operand(op_, input, box ? &*box : nullptr);
  }
  const Tensor& whole = known->second;
  return box ? part_of(whole, *box) : whole;
}

Tensor BodyValues::flag(int slot) {
  if (!provided_.contains(slot)) {
    const BodyCut cut = blocks_->cut_for_flag(slot);
    std::vector<Tensor> operands;
    for (int input = 0; input < whole_->input_count(); ++input) {
      if (const std::optional<Box> box = cut.part(input)) {
        operands.push_back(replay_.operand(op_, input, &*box));
        replay_.charge(operands.back().size());
      }
    }
    const Tensor result = Tensor::zeros(DType::Bool, whole_->type(slot).shape);
    replay_.backend().run(blocks_->body_to_run(cut), operands, {&result, 1});
    provided_[slot] = result;
  }
  return provided_[slot];
}

bool BodyValues::throughout(int slot, bool (*test)(const Tensor&)) {
  if (!test(at(slot))) {
    return false;
  }
  const auto [known, is_new] = tested_.try_emplace({slot, test}, true);
  if (is_new && block_ != kNone) {
    BodyValues other(replay_, op_);
    known->second = !other.in_any_block([&] { return !test(other.at(slot)); });
  }
  return known->second;
}

const Tensor& BodyValues::at(int slot) {
  const Body& code = body();
  // A list rather than recursion, since a body can be long.
  std::vector<int> pending = {slot};
  while (!pending.empty()) {
    const int next = pending.back();
    if (values_[next]) {
      pending.pop_back();
      continue;
    }
    if (code.is_input(next)) {
      values_[next] = operand(next);
      continue;
    }
    if (cut_ && cut_->part(next) && std::ranges::binary_search(blocks_->flags(), next)) {
      values_[next] = flag(next);
      continue;
    }
    const std::vector<int>& args = code.node(next).args;
    const auto missing = std::ranges::find_if(args, [&](int arg) { return !values_[arg]; });
    if (missing != args.end()) {
      pending.push_back(*missing);
      continue;
    }
    std::vector<Tensor> tensors;
    tensors.reserve(args.size());
    for (const int arg : args) {
      tensors.push_back(values_[arg]);
    }
    replay_.charge(work_of(code, next));
    try {
      values_[next] = replay_.backend().evaluate(code, next, tensors);
    } catch (const KernelFault& fault) {
      throw Unavailable(fault.what());
    }
  }
  return values_[slot];
}

Box part_at(Replay& replay, const Place& place) {
  return BodyValues(replay, place).part(place.slot);
}

int64_t whole_position(Replay& replay, const Place& place, int64_t position) {
  if (place.block == kNone) {
    return position;
  }
  const Layout whole = Layout::row_major(replay.body(place.op)->type(place.slot).shape);
  return part_of(whole, part_at(replay, place)).locate(position);
}

}  // namespace nanhunt
