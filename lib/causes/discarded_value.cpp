#include "causes/discarded_value.h"

#include <algorithm>
#include <set>

namespace nanhunt {

namespace {

// Whether the op at fault takes the log of a softmax or sigmoid that has rounded to 0 or to 1, or
// of a probability that has rounded just beyond.
bool logs_lost_probability(const Scene& scene) {
  const int op = scene.written_op();
  const Body* body = op == kNone ? nullptr : scene.replay.body(op);
  for (int slot = body == nullptr ? 0 : body->input_count();
       body != nullptr && slot < body->slot_count(); ++slot) {
    const Primitive primitive = body->node(slot).primitive;
    if (primitive != Primitive::Log && primitive != Primitive::Log1p) {
      continue;
    }
    Elements elements(scene.replay);
    for (const int block : BodyValues(scene.replay, op).blocks()) {
      const Place place{op, slot, block};
      const Mask classes = classify(elements.tensor({place}));
      if (any(classes)) {
        const int64_t at = first_marked(classes);
        const Element argument = elements.arg({place, at}, 0);
        const double excess = info(primitive).maths.low - elements.at(argument);
        return classes[at] == kNegInf ? has_saturated(elements, argument)
                                      : excess <= 4 * info(elements.dtype(argument)).epsilon;
      }
    }
  }
  return false;
}

}  // namespace

const Meeting* discarding_meeting(const Scene& scene) {
  if (!scene.event.only_discarded() || scene.trail.meetings.empty()) {
    return nullptr;
  }
  std::set<int> onward;
  int op = scene.event.kind == Event::Kind::Leaf ? scene.trail.first_reader.at(scene.event.value)
                                                 : scene.op;
  for (; op != kNone; op = scene.trail.next.at(op)) {
    onward.insert(op);
  }
  // Best is a meeting in the gradient of the very op at fault, then any on its way.
  const auto rank = [&](const Meeting& meeting) {
    const int forward = scene.trace.ops[meeting.place.op].forward;
    return std::tuple(forward != kNone && forward == first_op_on_branch(scene),
                      onward.contains(meeting.place.op), meeting.place.op >= scene.op);
  };
  const Meeting& meeting = *std::ranges::max_element(scene.trail.meetings, {}, rank);
  // Targets of 0 and 1, or the index of the true class, are not there to discard anything.
  const bool is_guard = has_node(scene.trace.body(meeting.selection), Primitive::Select) &&
                        !has_node(scene.trace.body(meeting.selection), Primitive::Gather);
  return !is_guard && logs_lost_probability(scene) ? nullptr : &meeting;
}

Explanation explain_discarded(Scene& scene, const Meeting& meeting) {
  Explanation explanation{.headline = "",
                          .shown = Event{Event::Kind::Birth, meeting.place, kNone, meeting.elements,
                                         meeting.other_blocks}};
  for (const Meeting& other : scene.trail.meetings) {
    if (scene.trace.same_call(other.selection, meeting.selection)) {
      explanation.also_scrub.push_back(other.place.op);
    }
  }
  if (scene.event.kind == Event::Kind::Leaf) {
    const Input* input = input_of(scene.trace, scene.event.value);
    const std::string name =
        input == nullptr ? "a tensor from outside the step" : "`" + input->name + "`";
    explanation.label = "computes with NaN or Inf from " + name;
    explanation.notes.push_back("the bad value was already in " + name);
  }
  return explanation;
}

int first_op_on_branch(const Scene& scene) {
  if (scene.event.kind != Event::Kind::Leaf) {
    return scene.written_op();
  }
  const int reader = scene.trail.first_reader.at(scene.event.value);
  const int forward = scene.trace.ops[reader].forward;
  return forward == kNone ? reader : forward;
}

}  // namespace nanhunt
