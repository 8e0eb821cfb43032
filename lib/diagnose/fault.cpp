#include "diagnose/fault.h"

#include <algorithm>

#include "blame/frontier.h"
#include "blame/recorded.h"
#include "blame/rows.h"
#include "causes/causes.h"
#include "causes/discarded_value.h"
#include "causes/repairs.h"
#include "diagnose/verdict.h"

namespace nanhunt {
namespace {

constexpr int64_t kPathEnd = 500;

// The first result of the op that holds NaN or Inf, else its first.
OpSummary summarize_bad_result(const Replay& replay, int op) {
  for (const Result& result : replay.trace().results(op)) {
    const std::optional<Counts> counts = replay.known_counts(result.view.value);
    if (counts && counts->bad() > 0) {
      return summarize(replay.trace(), op, *counts, result.view.value);
    }
  }
  return summarize(replay.trace(), op);
}

bool reads_nan(Replay& replay, int op) {
  return replay.has_run() && std::ranges::any_of(replay.operands(op), [&](const Tensor& operand) {
           return replay.backend().scan(operand).nan > 0;
         });
}

int first_reader(const Trace& trace, const Trail& trail, int leaf) {
  if (const auto found = trail.first_reader.find(leaf); found != trail.first_reader.end()) {
    return found->second;
  }
  return first_reader_of(trace, leaf);
}

void place_at_op(Replay& replay, int op, Finding& finding) {
  const Trace& trace = replay.trace();
  finding.phase = trace.site(op).phase;
  finding.op = summarize_bad_result(replay, op);
  finding.location = finding.op->location;
  finding.stack = trace.stack(op);
  finding.iteration = trace.iteration(op);
  if (const int written = written_op(trace, op); written != op) {
    finding.gradient_of = trace.site(written).name;
  }
}

// Gives the element in the op's own terms, where the bad node has the shape of its result.
void describe_element(Replay& replay, const Event& event, Finding& finding) {
  const Trace& trace = replay.trace();
  const int op = event.place.op;
  const Shape shape = finding.op->type ? finding.op->type->shape : Shape{};
  const bool aligned = finding.op->counts.bad() > 0 && any(event.marks) &&
                       element_count(shape) == whole_size(replay, event);
  const int64_t first =
      aligned ? whole_position(replay, event.place, first_marked(event.marks)) : 0;
  if (aligned) {
    finding.element = unravel(first, shape);
  }
  const bool by_element =
      aligned && trace.body(op) != nullptr && !has_node(trace.body(op), [](const Node& node) {
        return info(node.primitive).family > Family::Element;
      });
  const std::vector<std::string>& names = trace.site(op).operand_names;
  for (size_t i = 0; i < trace.operands(op).size(); ++i) {
    const View& view = trace.operands(op)[i];
    const Input* input = trace.is_leaf(view.value) ? input_of(trace, view.value) : nullptr;
    OperandSummary operand{input == nullptr ? "" : input->name, trace.type(view), {}};
    if (i < names.size()) {
      operand.name = names[i];
    }
    if (by_element && broadcasts_to(operand.type.shape, shape) &&
        !trace.extent(view.value).is_empty()) {
      operand.value = replay.read(view).broadcast_to(shape).at(first);
    }
    finding.operands.push_back(std::move(operand));
  }
}

void add_members(Replay& replay, const Event& event, Finding& finding) {
  const Trace& trace = replay.trace();
  const int op = event.place.op;
  for (const Mapping& map : trace.site(op).maps) {
    std::set<int64_t> indexes;
    if (map.index != kNone) {
      indexes.insert(map.index);
    } else if (!trace.results(op).empty()) {
      const Tensor result = replay.read(trace.results(op).front().view);
      const Mask bad = whole_size(replay, event) == result.size() ? whole_marks(replay, event)
                                                                  : classify(result);
      const Shape& shape = result.shape();
      const bool has_axis = map.axis >= 0 && map.axis < std::ssize(shape);
      const int64_t stride = has_axis ? row_major_strides(shape)[map.axis] : 0;
      for (int64_t i = 0; has_axis && i < std::ssize(bad); ++i) {
        if (bad[i] != 0) {
          indexes.insert(i / stride % shape[map.axis]);
        }
      }
    }
    if (!indexes.empty()) {
      finding.members.push_back({map.kind, {indexes.begin(), indexes.end()}});
    }
  }
}

void place_at_leaf(Replay& replay, const Trail& trail, const Event& event, Finding& finding) {
  const Trace& trace = replay.trace();
  if (const int reader = first_reader(trace, trail, event.value); reader != kNone) {
    place_at_op(replay, reader, finding);
  }
  if (!is_unwritten(trace, event.value)) {
    finding.phase = Phase::Input;
  }
  if (const Input* input = input_of(trace, event.value)) {
    finding.tensor = input->name;
    const Layout layout = trace.layout(input->view);
    if (const Mask own = event.marks.empty() ? Mask{} : read_through(layout, event.marks);
        any(own)) {
      finding.element = unravel(first_marked(own), layout.shape);
    }
  }
}

void add_rows(Replay& replay, const std::vector<Event>& events, Fault& fault) {
  const std::optional<BatchRows> rows =
      any(events.front().marks) ? rows_of(replay, events) : std::nullopt;
  if (!rows) {
    return;
  }
  fault.finding.samples = rows->samples;
  if (rows->element && rows->element->size() > 1 && fault.finding.tensor.empty()) {
    fault.finding.notes.push_back(
        cat("its place in the batch is `", rows->input->name, "` at ", to_string(*rows->element)));
    fault.finding.details["batch_input"] = rows->input->name;
    fault.finding.details["batch_element"] =
        std::vector<double>(rows->element->begin(), rows->element->end());
  }
  const auto is_ragged = [](const Input& input) { return !input.sample_rows.empty(); };
  if (std::ranges::none_of(replay.trace().inputs, is_ragged)) {
    add_row_replacement(fault.explanation.repairs, replay, rows->samples.places);
  }
}

// The events that are the same fault: other runs of the call, or other inputs of the batch.
std::vector<Event> events_like(const Replay& replay, const Trail& trail, const Event& event) {
  std::vector<Event> alike = {event};
  for (const Event& other : trail.events) {
    const bool same = event.kind == Event::Kind::Leaf
                          ? other.value != event.value && !is_deliberate(replay, other)
                          : other.place.op != event.place.op && other.place.op != kNone &&
                                replay.trace().same_call(other.place.op, event.place.op);
    if (other.kind == event.kind && same) {
      alike.push_back(other);
    }
  }
  return alike;
}

// A loop can make the way a million ops long, and only its ends tell anything.
std::vector<OpSummary> path_from(const Replay& replay, const Trail& trail, int first_op) {
  std::vector<int> ops;
  for (int op = first_op; trail.next.contains(op); op = trail.next.at(op)) {
    ops.push_back(op);
  }
  if (std::ssize(ops) > 2 * kPathEnd) {
    ops.erase(ops.begin() + kPathEnd, ops.end() - kPathEnd);
  }
  std::vector<OpSummary> path;
  path.reserve(ops.size());
  for (const int op : ops) {
    path.push_back(summarize_bad_result(replay, op));
  }
  return path;
}

// Whether the event's elements are only those that lie in the excerpt of a tensor.
bool is_cut_short(Replay& replay, const Event& event) {
  const Trace& trace = replay.trace();
  const Extent extent = event.kind == Event::Kind::Leaf ? trace.extent(event.value)
                                                        : trace.extent_of_op(event.place.op);
  if (extent.is_whole() || extent.is_empty()) {
    return false;
  }
  const Counts all = event.kind == Event::Kind::Leaf
                         ? counts_of_leaf(replay, event.value)
                         : summarize_bad_result(replay, event.place.op).counts;
  return count_marked(whole_marks(replay, event)) < all.bad();
}

// With a `doubt`, the cause is left open.
Fault describe_fault(Replay& replay, const Trail& trail, const Event& event,
                     const std::string& doubt = "") {
  const Trace& trace = replay.trace();
  Scene scene(replay, trail, event);
  Fault fault;
  Finding& finding = fault.finding;
  if (event.kind != Event::Kind::Raise && trace.summary.collective_at(event.place.op) != nullptr) {
    fault.explanation.unprovable = "it came from another rank";
  } else {
    Diagnosis diagnosis = doubt.empty() ? name_cause(scene) : undecided(scene, doubt);
    diagnosis.state(finding);
    fault.cause = diagnosis.cause;
    fault.explanation = std::move(diagnosis.explanation);
  }
  const Explanation& explanation = fault.explanation;
  fault.event = event;
  fault.deliberate = is_deliberate(replay, event);
  finding.trace = trace.path;
  finding.step = trace.summary.step;
  finding.rank = trace.summary.rank;
  finding.world_size = trace.summary.world_size;
  finding.op_total = trace.op_count();

  const Event& shown = explanation.shown ? *explanation.shown : event;
  std::vector<Event> alike = events_like(replay, trail, event);
  for (const Event& other : alike) {
    if (other.place.op != kNone && reads_nan(replay, other.place.op)) {
      fault.births_beside_nan.push_back(other.place.op);
    }
  }
  if (shown.kind == Event::Kind::Leaf) {
    place_at_leaf(replay, trail, shown, finding);
  } else {
    place_at_op(replay, shown.place.op, finding);
  }
  try {
    fault.overflowed = scene.overflowed();
    if (shown.kind != Event::Kind::Leaf) {
      describe_element(replay, shown, finding);
      add_members(replay, shown, finding);
    }
    // An update, like a divergence, mixes all rows.
    if (finding.phase != Phase::Optimizer && !fault.blames(Culprit::Run) &&
        !is_cut_short(replay, shown)) {
      const bool filled_in = scene.is_birth_at({Primitive::Constant}) && !trail.fills.empty();
      const std::vector<Event>& births = filled_in ? trail.fills : alike;
      add_rows(replay, explanation.shown ? std::vector{shown} : births, fault);
    }
  } catch (const Omitted&) {
    if (finding.phase != Phase::Optimizer) {
      finding.notes.emplace_back(
          "finding the rows of the batch needs tensors that the trace omits");
    }
  } catch (const Unavailable&) {
    finding.notes.emplace_back("the rows of the batch are known only after a full replay");
  }
  finding.path = path_from(replay, trail, finding.op ? finding.op->index : kNone);
  return fault;
}

Fault describe_raise(Replay& replay, int op) {
  return describe_fault(replay, {}, {Event::Kind::Raise, {op, kNone}, kNone, {}});
}

// clamp(log(0)) hides the -Inf, and only the gradient of log shows it. The fault is still the
// log's.
std::optional<Fault> fault_of_forward_op(Replay& replay, const Trail& trail, const Event& event) {
  Scene scene(replay, trail, event);
  if (event.kind != Event::Kind::Birth || discarding_meeting(scene) != nullptr) {
    return std::nullopt;
  }
  const std::optional<Scene::ForwardValue> forward = scene.forward_value();
  if (!forward || std::isfinite(forward->value)) {
    return std::nullopt;
  }
  const View& result = replay.trace().results(scene.written_op()).front().view;
  Mask classes = classify(replay.read(result));
  const Mask marks = whole_marks(replay, event);
  for (size_t i = 0; i < classes.size(); ++i) {
    classes[i] = marks[i] != 0 ? classes[i] : 0;
  }
  Trail inner = follow_trail(replay, {{result, classes}});
  const Event* birth = first_fault(replay, inner);
  if (birth == nullptr || birth->place.op != scene.written_op()) {
    return std::nullopt;
  }
  inner.next = trail.next;
  inner.next[birth->place.op] = event.place.op;
  Fault fault = describe_fault(replay, inner, *birth);
  fault.finding.notes.emplace_back(
      "the forward pass hides the value, but its gradient is not finite either");
  return fault;
}

int last_fetch(const Trace& trace) {
  int op = trace.op_count() - 1;
  while (op >= 0 && trace.site(op).kind != OpKind::Fetch) {
    --op;
  }
  return op;
}

// A NaN that is filled in because a test has met NaN or Inf only passes that on.
std::vector<Start> bad_behind_fill(Replay& replay, const Trail& trail, const Event& event) {
  if (event.kind != Event::Kind::Birth || event.place.slot == kNone || event.classes() != kNan ||
      trail.fills.empty() || !is_constant(replay, event.place)) {
    return {};
  }
  Elements elements(replay);
  const Event& fill = trail.fills.back();
  const std::optional<Element> test =
      comparison_behind(elements, elements.arg({fill.place, first_marked(fill.marks)}, 0));
  const bool has_met_bad =
      test && test->place.op < fill.place.op && !std::isfinite(elements.at(elements.arg(*test, 0)));
  return has_met_bad ? bad_behind(replay, test->place.op, kBad) : std::vector<Start>{};
}

std::optional<Fault> fault_from(Replay& replay, const std::vector<Start>& starts);

Fault fault_at(Replay& replay, const Trail& trail, const Event& event) {
  std::optional<Fault> fault = fault_of_forward_op(replay, trail, event);
  if (const std::vector<Start> tested = bad_behind_fill(replay, trail, event); !tested.empty()) {
    fault = fault_from(replay, tested);
  }
  return fault ? std::move(*fault) : describe_fault(replay, trail, event);
}

// A value that was meant to be discarded has a cause of its own, and another cure.
Fault doubting_discard(Replay& replay, const Trail& trail, const Event& event,
                       const std::string& reader) {
  Fault alone = describe_fault(replay, trail, event);
  if (alone.came_from_another_rank() || alone.blames(Culprit::Unexplained) ||
      alone.blames(Culprit::Run)) {
    return alone;
  }
  return describe_fault(replay, trail, event,
                        cat("taken alone it is `", alone.finding.cause, "`, but whether ", reader,
                            " was meant to discard it is unknown"));
}

std::string doubt_about(const Trace& trace, const Frontier::Choice& choice) {
  const auto name = [&](const Event& birth) {
    return birth.kind == Event::Kind::Leaf ? "an input" : op_and_place(trace, birth.place.op);
  };
  return cat(op_and_place(trace, choice.op), " leaves out some NaN or Inf, and whether that of ",
             name(choice.first), " or of ", name(choice.second), " gets through is unknown");
}

// The trail of a partial trace goes by the recorded counts up to where it has tensors.
std::optional<Fault> fault_beyond_gap(Replay& replay, const std::vector<Start>& starts) {
  const Trace& trace = replay.trace();
  const Frontier frontier = find_frontier(replay, starts);
  const Trail trail = follow_trail(replay, frontier.starts);
  const Event* event = first_fault(replay, trail);
  const bool has_birth = event != nullptr && is_first_birth(replay, frontier, *event);
  if (frontier.choice) {
    const std::string doubt = doubt_about(trace, *frontier.choice);
    return has_birth ? describe_fault(replay, trail, *event, doubt)
                     : describe_fault(replay, {}, frontier.choice->first, doubt);
  }
  if (!has_birth) {
    if (frontier.hidden_birth) {
      throw Omitted();
    }
    return std::nullopt;
  }
  Fault fault = fault_at(replay, trail, *event);
  if (frontier.possible_meeting != kNone && !fault.explanation.shown &&
      !fault.blames(Culprit::Unexplained) && !fault.came_from_another_rank()) {
    return doubting_discard(replay, trail, *event, op_and_place(trace, frontier.possible_meeting));
  }
  if (frontier.gap != kNone) {
    fault.explanation.limits.push_back(
        cat("from op ", frontier.gap,
            " on, the way to the symptom goes by the recorded counts, "
            "which do not show a further fault or a mask"));
  }
  return fault;
}

std::optional<Fault> fault_from(Replay& replay, const std::vector<Start>& starts) {
  if (replay.trace().is_partial()) {
    return fault_beyond_gap(replay, starts);
  }
  const Trail trail = follow_trail(replay, starts);
  const Event* event = first_fault(replay, trail);
  return event == nullptr ? std::nullopt : std::optional(fault_at(replay, trail, *event));
}

// For a partial trace in which the trail has given out. Only the place is sure.
Fault undecided_fault(Replay& replay, const Event& birth) {
  const Trace& trace = replay.trace();
  if (birth.kind == Event::Kind::Leaf) {
    return doubting_discard(replay, {}, birth, "a later op");
  }
  try {
    const Trail trail =
        follow_trail(replay, {start_at(replay, trace.result_of(birth.value).view, kBad)});
    if (const Event* event = first_fault(replay, trail)) {
      return doubting_discard(replay, trail, *event, "a later op");
    }
    // The replay is finite here, so the kernel may be to blame.
    if (trace.extent_of_op(birth.place.op).is_whole()) {
      if (Fault fault = describe_fault(replay, {}, birth);
          fault.blames(Culprit::Kernel) || fault.blames(Culprit::Matrix)) {
        return fault;
      }
    }
  } catch (const Unavailable&) {
    // The counts still place it.
  }
  return describe_fault(replay, {}, birth, "why it was born is unknown");
}

// What made an argument check raise. An infinity counts only if it is no mask, and one number is
// none.
std::optional<Fault> fault_behind_test(Replay& replay, int op) {
  if (std::optional<Fault> fault = fault_from(replay, bad_behind(replay, op, kNan))) {
    return fault;
  }
  const std::vector<Start> starts = bad_behind(replay, op, kInf);
  std::optional<Fault> fault = fault_from(replay, starts);
  return fault && (!fault->deliberate || starts.front().classes.size() == 1) ? fault : std::nullopt;
}

// A solver rejects the steps that give NaN, and in the end refuses for want of progress.
std::optional<Fault> fault_behind_rejections(Replay& replay, int op) {
  std::optional<Fault> fault = fault_from(replay, nan_that_steered(replay, op));
  if (!fault || fault->event.kind == Event::Kind::Leaf || is_constant(replay, fault->event.place)) {
    return std::nullopt;
  }
  fault->finding.notes.emplace_back(
      "the NaN decided an earlier test, on the way to the check that raised");
  return fault;
}

}  // namespace

std::optional<Fault> find_fault(Replay& replay, const Symptom& symptom) {
  std::optional<Fault> fault;
  // A bad index is its own fault, whatever else the operands hold.
  if (symptom.raised_op != kNone) {
    fault = describe_raise(replay, symptom.raised_op);
  }
  std::optional<Fault> earlier;
  if (!fault) {
    earlier = fault_from(replay, starts_of(replay, symptom));
  } else if (!fault->blames(Culprit::Index)) {
    earlier = fault->blames(Culprit::Unexplained)
                  ? fault_behind_test(replay, symptom.raised_op)
                  : fault_from(replay, bad_behind(replay, symptom.raised_op, kNan));
  }
  if (!earlier && fault && replay.trace().is_refusal(symptom.raised_op)) {
    earlier = fault_behind_rejections(replay, symptom.raised_op);
  }
  if (earlier) {
    fault = std::move(earlier);
  }
  if (fault) {
    fault->finding.symptom = describe(replay, symptom);
  }
  return fault;
}

std::optional<Fault> find_recorded_fault(Replay& replay, const std::optional<Symptom>& symptom) {
  const Trace& trace = replay.trace();
  const auto described = [&](std::optional<Fault> fault) {
    if (fault && symptom) {
      fault->finding.symptom = describe(replay, *symptom);
    } else if (fault && trace.summary.symptom) {
      const RecordedSymptom& recorded = *trace.summary.symptom;
      fault->finding.symptom =
          cat("when recorded, ", recorded.kind == "raised" ? "the step raised " : "it reached ",
              recorded.name);
    }
    return fault;
  };
  try {
    // Whether a nearly singular matrix is refused hangs on the library's rounding.
    if (trace.raised && !symptom) {
      Fault fault = describe_raise(replay, trace.raised->op);
      return fault.blames(Culprit::Matrix) ? described(std::move(fault)) : std::nullopt;
    }
    if (trace.summary.symptom && trace.summary.symptom->kind == "raised" && !trace.raised) {
      const int fetch = last_fetch(trace);
      if (fetch == kNone) {
        return std::nullopt;
      }
      if (std::optional<Fault> fault = fault_behind_test(replay, fetch)) {
        return described(std::move(fault));
      }
      Fault refusal = describe_raise(replay, fetch);
      return refusal.blames(Culprit::Value) ? described(std::move(refusal)) : std::nullopt;
    }
  } catch (const Unavailable&) {
    return std::nullopt;
  }
  const std::optional<Event> event = recorded_birth(replay, outputs_bad_when_recorded(trace));
  if (!event && trace.raised && trace.is_partial()) {
    return described(describe_fault(replay, {},
                                    {Event::Kind::Raise, {trace.raised->op, kNone}, kNone, {}},
                                    "why it raised is unknown"));
  }
  if (!event) {
    return std::nullopt;
  }
  if (trace.is_partial()) {
    return described(undecided_fault(replay, *event));
  }
  if (!replay.has_run() && event->kind != Event::Kind::Leaf) {
    try {
      const View& result = trace.result_of(event->value).view;
      if (auto fault = fault_from(replay, {{result, classify(replay.read(result))}})) {
        fault->finding.notes.emplace_back(
            "this goes by the recorded counts and the op's own operands; a full bisect may name a "
            "more specific cause");
        return described(std::move(fault));
      }
    } catch (const Unavailable&) {
      return described(describe_fault(replay, {}, *event));
    }
  }
  Fault fault = describe_fault(replay, {}, *event);
  // Otherwise the replay contradicts the recording here, and cannot say why.
  const bool stands = !replay.has_run() || fault.came_from_another_rank() ||
                      fault.blames(Culprit::Kernel) || fault.blames(Culprit::Matrix);
  if (const std::optional<Counts> recorded = event->kind == Event::Kind::Leaf
                                                 ? std::nullopt
                                                 : trace.result_of(event->value).recorded) {
    fault.finding.op = summarize(trace, event->place.op, *recorded, event->value);
  }
  return stands ? described(std::move(fault)) : std::nullopt;
}

}  // namespace nanhunt
