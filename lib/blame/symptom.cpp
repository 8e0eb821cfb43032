#include "blame/symptom.h"

#include <algorithm>

#include "blame/recorded_trail.h"
#include "blame/trail_gap.h"
#include "finding/wording.h"

namespace nanhunt {
namespace {

std::optional<Counts> counts_of(const Replay& replay, const Output& output) {
  if (replay.has_run()) {
    return replay.output_counts(static_cast<int>(&output - replay.trace().outputs.data()));
  }
  return output.recorded ? output.recorded : replay.known_counts(output.view.value);
}

// Leaves out the infinities that the state already held before the step.
Mask failing_elements(Replay& replay, const Output& output) {
  Mask badness = classify(replay.read(output.view));
  const Input* before = replay.trace().earlier_version(output);
  if (before != nullptr && !replay.trace().extent(before->view.value).is_empty() &&
      replay.trace().layout(before->view).size() == std::ssize(badness)) {
    const Mask old = classify(replay.read(before->view));
    for (size_t i = 0; i < badness.size(); ++i) {
      if (badness[i] != kNan && old[i] != kFinite) {
        badness[i] = kFinite;
      }
    }
  }
  return badness;
}

bool holds_only_masks(Replay& replay, const Output& output) {
  const Trail trail = follow_trail(replay, {{output.view, failing_elements(replay, output)}});
  return std::ranges::all_of(trail.events, [&](const Event& event) {
    return event.kind == Event::Kind::InfRecreated || is_deliberate(replay, event);
  });
}

bool is_failing(Replay& replay, const Output& output) {
  const std::optional<Counts> counts = counts_of(replay, output);
  if (!counts || counts->bad() == 0 || output.excused) {
    return false;
  }
  if (counts->nan > 0 || output.role <= OutputRole::Gradient) {
    return true;
  }
  try {
    if (output.role == OutputRole::State) {
      return any(failing_elements(replay, output));
    }
    // A returned tensor may be a mask, but a single number that the recorder saw fail is not.
    const std::optional<RecordedSymptom>& recorded = replay.trace().summary.symptom;
    const bool is_number = replay.trace().layout(output.view).size() == 1;
    return (is_number && recorded && recorded->name == output.name) ||
           !holds_only_masks(replay, output);
  } catch (const Unavailable&) {
    return replay.trace().summary.symptom.has_value();
  }
}

std::vector<const Input*> unread_bad_state(Replay& replay) {
  const Trace& trace = replay.trace();
  std::unordered_set<const Input*> followed;
  for (const Output& output : trace.outputs) {
    followed.insert(trace.earlier_version(output));
  }
  std::vector<const Input*> bad;
  for (const Input& input : trace.inputs) {
    // A gradient left by a skipped step is bad by design.
    if (is_state(input.role) && input.role != InputRole::Gradient && !followed.contains(&input) &&
        replay.has_run() && !trace.extent(input.view.value).is_empty() &&
        replay.backend().scan(replay.read(input.view)).nan > 0) {
      bad.push_back(&input);
    }
  }
  return bad;
}

bool was_recorded_with(Replay& replay, int value, Badness wanted) {
  const std::optional<Counts> counts =
      replay.trace().is_leaf(value) ? counts_of_leaf(replay, value) : replay.known_counts(value);
  if (!counts) {
    throw Omitted();
  }
  return ((wanted & kNan) != 0 && counts->nan > 0) ||
         ((wanted & kInf) != 0 && counts->bad() > counts->nan);
}

// Some errors list a whole tensor.
std::string first_line(const std::string& message) {
  constexpr size_t kLongest = 240;
  const std::string line = message.substr(0, message.find('\n'));
  return line.size() <= kLongest ? line : line.substr(0, line.rfind(' ', kLongest)) + " ...";
}

// A what-if gets past the program's own check if it changes the tested flag, or makes the tested
// number finite.
bool is_still_refused(Replay& replay, int op) {
  if (!replay.reads_changed(op)) {
    return true;
  }
  const Tensor now = replay.operand(op, 0);
  const Tensor before = replay.root().operand(op, 0);
  if (is_inexact(now.dtype)) {
    return count_bad(now).bad() > 0 || count_bad(before).bad() == 0;
  }
  return now.values() == before.values();
}

int raising_op(Replay& replay) {
  if (replay.stop()) {
    return replay.stop()->op;
  }
  const std::optional<Raised>& raised = replay.trace().raised;
  if (raised && replay.trace().is_raising_test(raised->op)) {
    return is_still_refused(replay, raised->op) ? raised->op : kNone;
  }
  // Replay can show that an op no longer raises only by running its body.
  const bool tested = raised && replay.has_run() && replay.body(raised->op) != nullptr &&
                      replay.trace().extent_of_op(raised->op).is_whole();
  return raised && !tested ? raised->op : kNone;
}

}  // namespace

std::optional<Symptom> find_symptom(Replay& replay) {
  Symptom symptom{raising_op(replay), {}, {}};
  if (symptom.raised_op != kNone) {
    return symptom;
  }
  for (size_t role = 0; role < kOutputRoleNames.size(); ++role) {
    for (const Output& output : replay.trace().outputs) {
      if (output.role == static_cast<OutputRole>(role) && is_failing(replay, output)) {
        symptom.outputs.push_back(&output);
      }
    }
    if (static_cast<OutputRole>(role) == OutputRole::State) {
      symptom.inputs = unread_bad_state(replay);
    }
    if (!symptom.outputs.empty() || !symptom.inputs.empty()) {
      return symptom;
    }
  }
  return std::nullopt;
}

std::vector<TrailStart> starts_of(Replay& replay, const Symptom& symptom) {
  std::vector<TrailStart> starts;
  for (const Output* output : symptom.outputs) {
    const bool is_omitted = !replay.trace().extent(output->view.value).is_whole();
    starts.push_back(is_omitted ? start_at(replay, output->view, kBad)
                                : TrailStart{output->view, failing_elements(replay, *output)});
  }
  for (const Input* input : symptom.inputs) {
    starts.push_back(start_at(replay, input->view, kNan));
  }
  return starts;
}

std::vector<TrailStart> bad_behind(Replay& replay, int op, Badness wanted) {
  const Trace& trace = replay.trace();
  std::vector<int> pending = {op};
  std::unordered_set<int> seen;
  for (size_t next = 0; next < pending.size(); ++next) {
    for (const View& operand : trace.operands(pending[next])) {
      const int producer = trace.producer(operand.value);
      if (!is_inexact(trace.type(operand).dtype)) {
        if (producer != kNone && seen.insert(producer).second) {
          pending.push_back(producer);
        }
        continue;
      }
      TrailStart start = start_at(replay, operand, wanted);
      const bool is_bad = trace.extent(operand.value).is_whole()
                              ? any(start.classes)
                              : was_recorded_with(replay, operand.value, wanted);
      if (is_bad) {
        return {std::move(start)};
      }
    }
  }
  return {};
}

std::vector<TrailStart> nan_in_control_flow(Replay& replay, int op) {
  const Trace& trace = replay.trace();
  std::vector<bool> is_needed(op + 1);
  is_needed[op] = true;
  const auto library_of = [&](int at) {
    const std::optional<Frame> place = trace.full_location(at);
    return place && place->library ? place->library->file : "";
  };
  const std::string library = library_of(op);
  const View* earliest = nullptr;
  for (int at = op; at >= 0; --at) {
    const bool is_fetch = trace.site(at).kind == OpKind::Fetch;
    if (!is_needed[at] && !is_fetch) {
      continue;
    }
    const bool steers =
        trace.ops[at].iteration != kNone || (!library.empty() && library_of(at) == library);
    // The graph does not show what a fetched value decided, so a fetch counts even if nothing reads
    // it.
    if (!is_needed[at] && !steers) {
      continue;
    }
    trace.for_each_read(at, [&](int value) {
      if (!trace.is_leaf(value)) {
        is_needed[trace.producer(value)] = true;
      }
    });
    const bool is_test = steers && !trace.results(at).empty() &&
                         trace.type(trace.results(at).front().view).dtype == DType::Bool;
    for (const View& operand : is_test ? trace.operands(at) : std::span<const View>{}) {
      const std::optional<Counts> counts = replay.known_counts(operand.value);
      earliest = counts && counts->nan > 0 ? &operand : earliest;
    }
  }
  return earliest == nullptr ? std::vector<TrailStart>{}
                             : std::vector{start_at(replay, *earliest, kNan)};
}

std::optional<double> loss_of(Replay& replay) {
  const Trace& trace = replay.trace();
  const auto loss = std::ranges::find(trace.outputs, OutputRole::Loss, &Output::role);
  if (loss == trace.outputs.end() || trace.layout(loss->view).size() != 1 ||
      !counts_of(replay, *loss)) {
    return std::nullopt;
  }
  try {
    return replay.read(loss->view).at(0);
  } catch (const Unavailable&) {
    return std::nullopt;
  }
}

std::string describe(Replay& replay, const Symptom& symptom) {
  const Trace& trace = replay.trace();
  if (symptom.raised_op != kNone) {
    if (!trace.raised || trace.raised->op != symptom.raised_op) {
      return cat(trace.site(symptom.raised_op).name,
                 " stopped the replay: ", replay.stop()->message);
    }
    const std::string& message = trace.raised->message;
    const bool is_raising_test = trace.is_raising_test(symptom.raised_op);
    return cat(is_raising_test ? "a check" : trace.site(symptom.raised_op).name, " raised ",
               trace.raised->type, ": ", first_line(message));
  }
  std::vector<std::string> names;
  names.reserve(symptom.outputs.size() + symptom.inputs.size());
  for (const Output* output : symptom.outputs) {
    names.push_back(output->name.starts_with("new.") ? output->name.substr(4) : output->name);
  }
  for (const Input* input : symptom.inputs) {
    names.push_back(input->name);
  }
  const OutputRole role = symptom.outputs.empty() ? OutputRole::State : symptom.outputs[0]->role;
  const std::optional<double> loss = loss_of(replay);
  const bool finite_loss = loss && std::isfinite(*loss);
  if (role == OutputRole::Loss) {
    return loss && !finite_loss ? "makes the loss " + number(*loss) : "reaches the loss";
  }
  std::string text = "reaches " + listed(names, 3);
  if (role == OutputRole::Gradient && names.size() > 1) {
    const int64_t total = std::ranges::count(trace.outputs, role, &Output::role);
    text = cat("reaches ", names.size(), " of ", total, " gradients");
  }
  return text + (finite_loss ? "; the loss is still finite (" + number(*loss) + ")" : "");
}

}  // namespace nanhunt
