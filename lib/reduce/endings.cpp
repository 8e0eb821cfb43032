#include "reduce/endings.h"

#include <algorithm>

#include "blame/indexing.h"

namespace nanhunt {
namespace {

constexpr const char* kResultName = "result";

std::vector<std::pair<int, Box>> whole_slots(const Body& body) {
  std::vector<std::pair<int, Box>> slots;
  for (int slot = body.input_count(); slot < body.slot_count(); ++slot) {
    if (body.node(slot).primitive == Primitive::Check ||
        std::ranges::count(body.outputs(), slot) > 0) {
      slots.emplace_back(slot, Box::whole(body.type(slot).shape));
    }
  }
  return slots;
}

// The element of the node's result at which it stops, if it does.
std::optional<Box> stopping_element(BodyValues& values, int slot) {
  const Body& body = values.body();
  const Node& node = body.node(slot);
  const Shape& shape = body.type(slot).shape;
  if (node.primitive == Primitive::Check) {
    const Mask failed = zero_elements(values.arg(slot, 0));
    return any(failed) ? std::optional(Box::element(shape, first_marked(failed))) : std::nullopt;
  }
  const bool raises = is_indexing(node) && node.out_of_range == OutOfRange::Raise;
  const std::optional<BadIndexes> bad = raises ? find_bad_indexes(values, slot) : std::nullopt;
  if (!bad) {
    return std::nullopt;
  }
  Box box = Box::element(shape, 0);
  if (node.primitive == Primitive::Gather) {
    const size_t plain_axes = body.type(node.args[0]).shape.size() - (node.args.size() - 1);
    const Shape element = unravel(first_marked(bad->elements), body.type(bad->index_slot).shape);
    std::ranges::copy(element, box.first.end() - plain_axes - element.size());
  }
  return box;
}

void add_raising(Replay& replay, const Raised& raised, std::vector<Ending>& endings) {
  const Body* body = replay.body(raised.op);
  if (body == nullptr) {
    endings.push_back({.raised = raised});
    return;
  }
  BodyValues values(replay, raised.op);
  try {
    for (int slot = body->input_count(); slot < body->slot_count(); ++slot) {
      if (const std::optional<Box> box = stopping_element(values, slot)) {
        endings.push_back({.raised = raised, .raising_slots = {{slot, *box}}});
        break;
      }
    }
  } catch (const Unavailable&) {
    // Another kind of node stops, and the whole body below has it.
  }
  endings.push_back({.raised = raised, .raising_slots = whole_slots(*body)});
}

// One bad element of the view, and then all of it.
void add_output(Replay& replay, const Output& output, const std::optional<Shape>& element,
                std::vector<Ending>& endings) {
  const Shape& shape = replay.trace().type(output.view).shape;
  const Mask classes = classify(replay.read(output.view));
  if (element && element->size() == shape.size() &&
      std::ranges::equal(*element, shape, std::less<>())) {
    endings.push_back({{{output, {*element, Shape(shape.size(), 1)}}}});
  } else if (any(classes)) {
    const auto nan = std::ranges::find(classes, kNan);
    const int64_t first = nan == classes.end() ? first_marked(classes) : nan - classes.begin();
    endings.push_back({{{output, Box::element(shape, first)}}});
  }
  endings.push_back({{{output, Box::whole(shape)}}});
}

void add_bad_result(Replay& replay, int op, const std::optional<Shape>& element,
                    std::vector<Ending>& endings) {
  for (const Result& result : replay.trace().results(op)) {
    Counts counts = replay.known_counts(result.view.value).value_or(Counts{});
    counts = counts.bad() > 0 ? counts : result.recorded.value_or(Counts{});
    if (counts.bad() == 0) {
      continue;
    }
    // A returned infinity may pass for a mask. One in the loss never does.
    const OutputRole role = counts.nan > 0 ? OutputRole::Returned : OutputRole::Loss;
    add_output(replay, {kResultName, role, result.view, {}}, element, endings);
    return;
  }
}

// A hand-written gradient is checked against a finite difference of the loss. The reduced trace
// has no loss, so the function's own result serves as one.
void add_stand_in_loss(const Trace& trace, int op, Ending& ending) {
  const View& view = trace.results(op).front().view;
  const Shape& shape = trace.type(view).shape;
  auto& [symptom, box] = ending.outputs.front();
  symptom.role = OutputRole::Gradient;
  const Box part = trace.type(symptom.view).shape == shape ? box : Box::whole(shape);
  ending.outputs.push_back({{"loss", OutputRole::Loss, view, {}}, part});
}

}  // namespace

std::vector<Ending> endings_for(Replay& replay, const Fault& fault) {
  const Trace& trace = replay.trace();
  const Finding& finding = fault.finding;
  const int op = finding.op ? finding.op->index : kNone;
  std::vector<Ending> endings;
  if (op != kNone) {
    add_bad_result(replay, op, finding.tensor.empty() ? finding.element : std::nullopt, endings);
  }
  for (size_t stop = 1; stop < finding.path.size(); stop *= 2) {
    add_bad_result(replay, finding.path[stop].index, std::nullopt, endings);
  }
  if (const auto input = trace.input_by_name.find(finding.tensor);
      !finding.tensor.empty() && input != trace.input_by_name.end()) {
    const Output output{kResultName, OutputRole::Returned, trace.inputs[input->second].view, {}};
    add_output(replay, output, finding.element, endings);
  }
  if (const std::vector<int> function = differentiated_ops(trace, op); !function.empty()) {
    for (Ending& ending : endings) {
      add_stand_in_loss(trace, function.back(), ending);
    }
  }
  if (trace.raised) {
    add_raising(replay, *trace.raised, endings);
  }
  return endings;
}

Ending ending_of(const Trace& trace) {
  Ending ending{.raised = trace.raised};
  for (const Output& output : trace.outputs) {
    ending.outputs.emplace_back(output, Box::whole(trace.type(output.view).shape));
  }
  if (const Body* body = trace.raised ? trace.body(trace.raised->op) : nullptr) {
    ending.raising_slots = whole_slots(*body);
  }
  return ending;
}

}  // namespace nanhunt
