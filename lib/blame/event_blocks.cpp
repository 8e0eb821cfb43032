#include "blame/event_blocks.h"

#include <algorithm>
#include <climits>
#include <utility>

namespace nanhunt {
namespace {

// Marks in attention scores would take memory by the square of the length. Those of other blocks
// only serve to find the rows of the batch, so one mark in each row is enough.
PackedMask packed_for_rows(Replay& replay, const Place& place, const Mask& marks) {
  const Body& body = *replay.body(place.op);
  const bool is_inner_only = std::ranges::all_of(body.outputs(), [&](int output) {
    return element_count(body.type(output).shape) < element_count(body.type(place.slot).shape);
  });
  return is_inner_only ? PackedMask::thinned(marks, part_at(replay, place).shape)
                       : PackedMask(marks);
}

Mask& marks_of(Event& event) {
  return event.marks;
}
Mask& marks_of(MaskedProduct& masked) {
  return masked.elements;
}
// Entries of one slot with the same rank are joined. The walk finds them by rising rank.
int rank_of(const Event& event) {
  return event.kind == Event::Kind::Birth ? INT_MAX : static_cast<int>(event.kind);
}
int rank_of(const MaskedProduct& masked) {
  return masked.selection;
}

template <typename Entry>
void insert_or_join(Replay& replay, std::vector<Entry>& list, Entry entry) {
  const auto order = [](const Entry& one) { return std::pair(-one.place.slot, rank_of(one)); };
  auto at = list.end();
  while (entry.place.block != kNone && at != list.begin() && at[-1].place.op == entry.place.op &&
         at[-1].place.block != kNone && order(at[-1]) >= order(entry)) {
    --at;
  }
  if (at == list.end() || order(*at) != order(entry)) {
    list.insert(at, std::move(entry));
    return;
  }
  const auto first = [&](Entry& one) {
    return whole_position(replay, one.place, first_marked(marks_of(one)));
  };
  if (first(entry) < first(*at)) {
    std::swap(entry.place, at->place);
    std::swap(marks_of(entry), marks_of(*at));
  }
  at->other_blocks.emplace_back(entry.place.block,
                                packed_for_rows(replay, entry.place, marks_of(entry)));
}

}  // namespace

void add_entry(Replay& replay, std::vector<Event>& list, Event entry) {
  insert_or_join(replay, list, std::move(entry));
}

void add_entry(Replay& replay, std::vector<MaskedProduct>& list, MaskedProduct entry) {
  insert_or_join(replay, list, std::move(entry));
}

uint8_t Event::all_marks() const {
  uint8_t all = union_of(marks);
  for (const auto& [block, packed] : other_blocks) {
    all |= packed.all_marks();
  }
  return all;
}

int64_t whole_size(const Replay& replay, const Event& event) {
  return event.place.block == kNone
             ? std::ssize(event.marks)
             : element_count(replay.body(event.place.op)->type(event.place.slot).shape);
}

Mask whole_marks(Replay& replay, const Event& event) {
  if (event.place.block == kNone) {
    return event.marks;
  }
  const auto& [op, slot, first_block] = event.place;
  const Layout whole = Layout::row_major(replay.body(op)->type(slot).shape);
  Mask marks(whole.size());
  merge_through(part_of(whole, part_at(replay, event.place)), event.marks, marks);
  for (const auto& [block, packed] : event.other_blocks) {
    merge_through(part_of(whole, part_at(replay, {op, slot, block})), packed.unpacked(), marks);
  }
  return marks;
}

}  // namespace nanhunt
