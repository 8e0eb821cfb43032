// The trail of NaN and Inf, from a symptom back to where they were born.
#pragma once

#include "blame/structure.h"

namespace nanhunt {

// A mark on the trail says what class the element has, and how it gets to the symptom: directly,
// or through a product with a zero that was meant to discard it.
namespace trail_mark {

inline constexpr uint8_t kDirect = 1;
inline constexpr uint8_t kDiscarded = 2;

// Two bits for each class.
constexpr uint8_t make_mark(uint8_t classes, uint8_t routes) {
  const uint8_t for_nan = (classes & kNan) != 0 ? routes : 0;
  const uint8_t for_positive = (classes & kPosInf) != 0 ? routes << 2 : 0;
  const uint8_t for_negative = (classes & kNegInf) != 0 ? routes << 4 : 0;
  return for_nan | for_positive | for_negative;
}
constexpr uint8_t routes(uint8_t mark) {
  return (mark | mark >> 2 | mark >> 4) & 3;
}
constexpr uint8_t classes(uint8_t mark) {
  return ((mark & 3) != 0 ? kNan : 0) | ((mark & 12) != 0 ? kPosInf : 0) |
         ((mark & 48) != 0 ? kNegInf : 0);
}

}  // namespace trail_mark

// In an op that has blocks, the place of an event is the block with its first element. The marks in
// the other blocks are packed, by block.
using OtherBlocks = std::vector<std::pair<int, PackedMask>>;

struct Event {
  enum class Kind : uint8_t {
    Leaf,          // The value was there from the start.
    Birth,         // Made from finite elements.
    InfToNan,      // NaN, made from infinities.
    InfRecreated,  // An infinity that an op swallowed and made again, as logsumexp does.
    Raise,         // The op stopped.
  };

  Kind kind = Kind::Birth;
  Place place;        // No slot where the op has no body, or its body does not explain it.
  int value = kNone;  // The leaf; or the result, where there is no slot.
  Mask marks;         // Of the slot, the result, or the leaf's whole buffer.
  OtherBlocks other_blocks{};
  bool is_log_probability = false;

  uint8_t all_marks() const;
  Badness classes() const { return static_cast<Badness>(trail_mark::classes(all_marks())); }
  bool only_discarded() const { return trail_mark::routes(all_marks()) == trail_mark::kDiscarded; }
};

// Where a bad element met a zero that was meant to discard it.
struct MaskedProduct {
  Place place;
  Mask elements;
  int selection = kNone;  // The op that did the discarding.
  OtherBlocks other_blocks{};
};

struct Trail {
  std::vector<Event> events;                   // The earliest first.
  std::vector<MaskedProduct> masked_products;  // The earliest first.
  // The elements on the trail that a select took from a constant, which has no rows of its own.
  std::vector<Event> fills;
  // For each op on the trail, an op that took its bad elements further; kNone at the symptom.
  std::map<int, int> next;
  std::map<int, int> first_reader;  // The same for leaves.
};

struct TrailStart {
  View view;
  Mask classes;  // The Badness of each element to follow.
};

// How many elements the event's tensor has in all.
int64_t whole_size(const Replay& replay, const Event& event);
// The marks of all those. Only for a tensor that is no larger than an operand or a result.
Mask whole_marks(Replay& replay, const Event& event);

// Throws Unavailable.
Trail follow_trail(Replay& replay, const std::vector<TrailStart>& starts);

// In log space, data that rules something out becomes -Inf. Marks such logs if the forward pass
// copes with them, and only the gradient of a logsumexp does not.
void mark_log_probabilities(const Replay& replay, Trail& trail);

// Whether the event's infinities were put there on purpose, as a mask's are.
bool is_deliberate(const Replay& replay, const Event& event);

// The event that broke the step: the earliest birth that is not deliberate, unless a deliberate
// infinity became NaN before it. Null for an empty trail.
const Event* first_fault(const Replay& replay, const Trail& trail);

}  // namespace nanhunt
