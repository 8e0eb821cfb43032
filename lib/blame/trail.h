// The trail: the NaN and Inf elements that a symptom comes from, back to where they were born.
//
// The walk marks the bad elements of the symptom, and passes the marks from each node to the bad
// elements of its arguments. Where a mark has nothing to pass to, it notes an event. For example,
// with x = [0, -1, 100, -1], y = [0, 2, 3e38, 2] and keep = [true, true, true, false]:
//
//                                  values                    marks after the walk
//   a    = log(x)                  [-Inf, NaN, 4.6,  NaN]    [-Inf, NaN, .,    .]
//   b    = a * y                   [NaN,  NaN, +Inf, NaN]    [NaN,  NaN, +Inf, .]
//   loss = select(keep, b, y)      [NaN,  NaN, +Inf, 2]      [NaN,  NaN, +Inf, .]
//
//   select  passes the marks to the side that it chose, so b[3] and a[3] are not on the trail.
//   *       b[0] is -Inf × 0: an InfToNan event, and the mark goes on to a[0] as -Inf.
//           b[1] only passes on the NaN of a[1].
//           b[2] has finite arguments: a Birth.
//   log     a[0] and a[1] have finite arguments: a Birth, and the earliest, so the first fault.
//
// If y held only 0 and 1 it would be a mask. Then b[0] would be a MaskedProduct too, and the mark
// on a[0] would have the discarded route. tests/cpp/diagnose/trail_test.cpp has these numbers.
#pragma once

#include "blame/structure.h"
#include "blame/trail_mark.h"

namespace nanhunt {

// A large op is visited in blocks. An event's `place` is then the block with its first element, and
// this holds its marks in the other blocks, by block number.
using OtherBlocks = std::vector<std::pair<int, PackedMask>>;

// Elements on the trail that are not just copies of an earlier NaN or Inf.
struct Event {
  enum class Kind : uint8_t {
    Leaf,          // They were bad when the step began.
    Birth,         // They were made from finite elements.
    InfToNan,      // They are NaN made from infinities, as by Inf - Inf or 0 × Inf.
    InfRecreated,  // An op made -Inf finite and then infinite again, as logsumexp does.
    Raise,         // The op raised an error.
  };
  Kind kind = Kind::Birth;
  Place place;        // No slot if the op has no body, or its body does not give the bad value.
  int value = kNone;  // The leaf; or the op's result, if there is no slot.
  Mask marks;         // For the elements of the slot, of the result, or of the leaf's buffer.
  OtherBlocks other_blocks{};
  bool is_log_probability = false;  // See mark_log_probabilities().

  // The OR of all its marks, in all blocks.
  uint8_t all_marks() const;
  Badness classes() const { return static_cast<Badness>(trail_mark::classes(all_marks())); }
  bool only_discarded() const { return trail_mark::routes(all_marks()) == trail_mark::kDiscarded; }
};

// A product of NaN or Inf with a zero that was meant to discard it.
struct MaskedProduct {
  Place place;
  Mask elements;
  int selection = kNone;  // The op that chose the zeros: a select, an indexing or a mask's product.
  OtherBlocks other_blocks{};
};

struct Trail {
  std::vector<Event> events;                   // The earliest first.
  std::vector<MaskedProduct> masked_products;  // The earliest first.
  // Where a select filled in a bad constant. Unlike the constant, these elements have batch rows.
  std::vector<Event> fills;
  // For each op on the trail, the next op towards the symptom; kNone at the symptom.
  std::map<int, int> next;
  std::map<int, int> first_reader;  // For each leaf, the earliest op on the trail that reads it.
};

// Elements to walk back from.
struct TrailStart {
  View view;
  Mask classes;  // The Badness of each element to follow, and 0 for the others.
};

// Throws Unavailable.
Trail follow_trail(Replay& replay, const std::vector<TrailStart>& starts);

// The number of elements of the event's tensor, over all blocks.
int64_t whole_size(const Replay& replay, const Event& event);
// The event's marks over all blocks. Use it only for tensors no larger than an operand or a result.
Mask whole_marks(Replay& replay, const Event& event);

// A probability of 0 in the data is meant to become -Inf in log space. Sets `is_log_probability` on
// such births if the forward pass copes with them, and only the gradient of a logsumexp fails.
void mark_log_probabilities(const Replay& replay, Trail& trail);

// Whether the event's infinities were put there on purpose, as a mask's are.
bool is_deliberate(const Replay& replay, const Event& event);

// The event that broke the step: the earliest birth that is not deliberate, unless a deliberate
// infinity became NaN before it. Null for an empty trail. Throws Omitted.
const Event* first_fault(const Replay& replay, const Trail& trail);

}  // namespace nanhunt
