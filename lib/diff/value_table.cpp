#include "diff/value_table.h"

#include <utility>

namespace nanhunt {
namespace {

constexpr int64_t kMostWaitingBytes = int64_t{512} << 20;

}  // namespace

PatchedBuffer PatchedBuffer::with(const Layout& place, Tensor elements) const {
  PatchedBuffer next = *this;
  if (!patches_ || patches_->size() != patch_count_) {
    next.patches_ = std::make_shared<std::vector<std::pair<Layout, Tensor>>>();
    for (size_t i = 0; i < patch_count_; ++i) {
      next.patches_->push_back((*patches_)[i]);
    }
  }
  next.patches_->emplace_back(place, std::move(elements));
  ++next.patch_count_;
  return next;
}

const Tensor& PatchedBuffer::whole(Backend& cpu) {
  if (patch_count_ > 0) {
    const DType dtype = patches_->front().second.dtype;
    const Tensor copy = packed_copy(cpu, cpu.convert(whole_, dtype));
    for (const auto& [place, elements] : std::span(*patches_).first(patch_count_)) {
      cpu.copy(cpu.convert(elements, dtype), copy.with_layout(place));
    }
    *this = PatchedBuffer(copy);
  }
  return whole_;
}

int ValueTable::find(uint64_t signature) const {
  const auto found = by_signature_.find(signature);
  return found == by_signature_.end() ? kNone : found->second;
}

int ValueTable::add() {
  const auto number = static_cast<int>(entries_.size());
  entries_.push_back({.group = number});
  return number;
}

template <typename Visit>
void ValueTable::for_each_near(const Sketch& sketch, double tolerance, Visit&& visit) const {
  const double reach = tolerance * sketch.key_scale();
  const auto end = by_sketch_.upper_bound({sketch.size, sketch.key() + reach});
  for (auto at = by_sketch_.lower_bound({sketch.size, sketch.key() - reach}); at != end; ++at) {
    const auto& [number, reordered] = at->second;
    const Sketch known = reordered ? *reordered : entries_[number].sketch.value_or(Sketch{});
    if (known.is_inexact == sketch.is_inexact) {
      visit(number, reordered != nullptr, distance(known, sketch));
    }
  }
}

int ValueTable::find_or_add(const Sketch& sketch, size_t side, double slack) {
  most_slack_ = std::max(most_slack_, slack);
  int best = kNone;
  int group = kNone;
  double least = HUGE_VAL;
  const double reach = kFloat64Tolerance + (sketch.is_inexact ? most_slack_ : 0);
  for_each_near(sketch, reach, [&](int number, bool is_reordered, double gap) {
    const Entry& entry = entries_[number];
    // Within one run, values that are merely near each other are not the same.
    const bool is_open = entry.first[side] == kNone && sketch.is_inexact;
    if (gap > kFloat64Tolerance + (is_open ? std::max(slack, entry.slack) : 0)) {
      return;
    }
    if (is_reordered) {
      group = entry.group;
    } else if (gap < least) {
      best = number;
      least = gap;
    }
  });
  if (best != kNone) {
    entries_[best].is_shared_roughly |= least > kFloat64Tolerance;
  } else {
    best = add();
    entries_[best].sketch = sketch;
    entries_[best].slack = slack;
    entries_[best].group = group == kNone ? best : group;
    by_sketch_.insert({{sketch.size, sketch.key()}, {best, nullptr}});
  }
  return best;
}

void ValueTable::group_by(int number, const Sketch& in_order) {
  bool is_known = false;
  for_each_near(in_order, kFloat64Tolerance, [&](int found, bool /*is_reordered*/, double gap) {
    if (gap <= kFloat64Tolerance && !is_known) {
      entries_[number].group = entries_[found].group;
      is_known = true;
    }
  });
  if (!is_known) {
    by_sketch_.insert(
        {{in_order.size, in_order.key()}, {number, std::make_shared<Sketch>(in_order)}});
  }
}

void ValueTable::drop_buffers() {
  for (Entry& entry : entries_) {
    entry.buffer = {};
    entry.is_waiting = false;
  }
  waiting_bytes_ = 0;
}

void ValueTable::release(int number) {
  const auto stop_waiting = [&](Entry& entry) {
    waiting_bytes_ -= std::exchange(entry.is_waiting, false) ? entry.buffer.bytes() : 0;
    if (entry.uses == 0) {
      entry.buffer = {};
    }
  };
  Entry& entry = entries_[number];
  if (entry.is_shared()) {
    stop_waiting(entry);
  } else if (entry.uses == 0 && entry.buffer && !entry.is_waiting) {
    entry.is_waiting = true;
    waiting_.push_back(number);
    waiting_bytes_ += entry.buffer.bytes();
  }
  for (; waiting_bytes_ > kMostWaitingBytes && waiting_.size() > 1; waiting_.pop_front()) {
    stop_waiting(entries_[waiting_.front()]);
  }
}

}  // namespace nanhunt
