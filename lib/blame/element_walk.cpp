#include "blame/element_walk.h"

#include <algorithm>
#include <utility>

namespace nanhunt {

void ElementWalk::note_reached(int value) {
  const int producer = trace_.producer(value);
  if (producer != kNone) {
    pending_[producer];
    reached_from_[producer] = current_;
  }
}

int ElementWalk::reached_from(int op) const {
  const auto found = reached_from_.find(op);
  return found == reached_from_.end() ? kNone : found->second;
}

void ElementWalk::mark(const View& view, const Mask& marks) {
  mark(view.value, trace_.layout(view), marks);
}

void ElementWalk::mark(int value, const Layout& layout, const Mask& marks) {
  if (!any(marks)) {
    return;
  }
  Mask& buffer = value_marks_[value];
  buffer.resize(trace_.values[value].size);
  merge_through(layout, marks, buffer);
  note_reached(value);
}

void ElementWalk::mark(const Place& place, PackedMask marks) {
  pending_[place.op].emplace(place.block, std::pair(place.slot, std::move(marks)));
}

void ElementWalk::mark_whole(int value) {
  value_marks_[value].assign(trace_.values[value].size, 1);
  note_reached(value);
}

void ElementWalk::follow(int slot, Mask marks) {
  if (any(marks)) {
    merge(std::move(marks), slot_marks_[slot]);
  }
}

// Gives the marks on each result. Where the op wrote in place to a part of a buffer, the marks on
// the rest go to the buffer's earlier version.
std::vector<Mask> ElementWalk::take_result_marks(int op) {
  std::vector<Mask> all;
  for (const Result& result : trace_.results(op)) {
    Mask& marks = all.emplace_back();
    auto entry = value_marks_.extract(result.view.value);
    if (entry.empty()) {
      continue;
    }
    Mask& buffer = entry.mapped();
    const Layout layout = trace_.layout(result.view);
    marks = read_through(layout, buffer);
    if (result.base != kNone) {
      for_each_position(layout, [&](int64_t at) { buffer[at] = 0; });
      if (!any(marks) || any(buffer)) {
        merge(std::move(buffer), value_marks_[result.base]);
        note_reached(result.base);
      }
    }
    if (!any(marks)) {
      marks.clear();
    }
  }
  return all;
}

void ElementWalk::visit_body(int op, std::vector<Mask> result_marks) {
  BodyValues values(replay_, op);
  const Body& body = values.whole_body();
  const auto& given = pending_.at(op);
  std::vector<int> blocks = values.blocks();
  // Marks may be given for the whole of a slot although the body has blocks.
  const bool is_cut = blocks.front() != kNone;
  if (is_cut && given.contains(kNone)) {
    blocks.push_back(kNone);
  }
  for (const int block : blocks) {
    slot_marks_.assign(body.slot_count(), {});
    for (size_t i = 0; i < result_marks.size(); ++i) {
      const int slot = body.outputs()[i];
      if (!is_cut) {
        follow(slot, std::move(result_marks[i]));
      } else if (block != kNone && !result_marks[i].empty()) {
        if (const std::optional<Box> part = values.output_part(block, i)) {
          const Layout whole = Layout::row_major(body.type(slot).shape);
          follow(slot, read_through(part_of(whole, *part), result_marks[i]));
        }
      }
    }
    for (auto [entry, end] = given.equal_range(block); entry != end; ++entry) {
      follow(entry->second.first, entry->second.second.unpacked());
    }
    if (!std::ranges::all_of(slot_marks_, &Mask::empty)) {
      values.open(block);
      visit_block(values);
    }
  }
}

void ElementWalk::visit_block(BodyValues& values) {
  const int op = values.op();
  const Body& body = values.body();
  for (int slot = body.slot_count(); slot-- > 0;) {
    if (slot_marks_[slot].empty()) {
      continue;
    }
    if (!body.is_input(slot)) {
      visit_node(values, slot, std::move(slot_marks_[slot]));
    } else if (slot < trace_.ops[op].operand_count) {
      const View& operand = trace_.operands(op)[slot];
      visit_operand(op, operand.value, part_of(trace_.layout(operand), values.part(slot)),
                    slot_marks_[slot]);
    }
  }
}

void ElementWalk::run() {
  while (!pending_.empty()) {
    current_ = pending_.rbegin()->first;
    std::vector<Mask> marks = take_result_marks(current_);
    const bool reached = !pending_.at(current_).empty() ||
                         std::ranges::any_of(marks, [](const Mask& mask) { return !mask.empty(); });
    if (reached && enter(current_, marks)) {
      if (trace_.body(current_) == nullptr) {
        visit_stored(current_, marks);
      } else {
        visit_body(current_, std::move(marks));
      }
    }
    pending_.erase(current_);
  }
  for (const auto& [value, marks] : std::exchange(value_marks_, {})) {
    if (any(marks)) {
      visit_leaf(value, marks);
    }
  }
}

}  // namespace nanhunt
