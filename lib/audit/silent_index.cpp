// Labels and indexes out of range that the framework clamped, wrapped or answered with a filler.
#include <algorithm>
#include <numeric>

#include "audit/traps.h"
#include "blame/indexing.h"
#include "blame/rows.h"
#include "replay/node_builder.h"

namespace nanhunt::traps {
namespace {

constexpr int kOpsToIndexing = 8;
constexpr const char* kWrapped = "wrapped around to the end";

// A node's argument that may hold a bad index without anything being raised.
struct UncheckedIndex {
  int index_slot = kNone;
  size_t arg = 0;  // Where the what-if puts a valid index.
  int64_t length = 0;
  std::string if_negative;  // What becomes of such an index; empty if that is no fault.
  std::string if_too_large;
  bool labels = false;
};

std::vector<UncheckedIndex> in_indexing(const Body& body, const Node& node) {
  std::string treatment;
  if (node.out_of_range == OutOfRange::Fill) {
    treatment = "answered with " + number(node.value);
  } else if (node.out_of_range != OutOfRange::Raise) {
    treatment = node.out_of_range == OutOfRange::Clamp ? "clamped" : "dropped";
  }
  std::vector<UncheckedIndex> found;
  for (size_t arg = node.first_index(); arg < node.args.size() && (node.wrap || !treatment.empty());
       ++arg) {
    found.push_back({node.args[arg], arg, body.type(node.args[0]).shape[arg - node.first_index()],
                     node.wrap ? kWrapped : treatment, treatment, node.labels});
  }
  return found;
}

// A one-hot row is all zeros for a label that is too large. For -1 that is the usual way to say
// "none".
std::vector<UncheckedIndex> in_one_hot(const Replay& replay, const Place& place, const Node& node) {
  for (size_t arg = 0; arg < 2; ++arg) {
    const Node* classes = source_of_arg(replay, place, 1 - arg).node;
    if (classes != nullptr && classes->primitive == Primitive::Iota) {
      return {
          {node.args[arg], arg, classes->shape.front(), "", "turned into a row of zeros", true}};
    }
  }
  return {};
}

// select(i < 0, i + length, i), shortly before an op that indexes.
std::vector<UncheckedIndex> in_written_wrap(BodyValues& values, int slot) {
  const Replay& replay = values.replay();
  const Place place{values.op(), slot};
  const Node* wrapped = source_of_arg(replay, place, 1).node;
  if (wrapped == nullptr || wrapped->primitive != Primitive::Add || values.at(slot).size() == 0) {
    return {};
  }
  // Recognise the test by its values, since NumPy may have done it outside the recorded step.
  const auto tests_sign = [](double flag, double index) { return (flag != 0) == (index < 0); };
  if (!std::ranges::equal(values.aligned_arg(slot, 0).values(),
                          values.aligned_arg(slot, 2).values(), tests_sign)) {
    return {};
  }
  const int end = std::min(place.op + kOpsToIndexing, replay.trace().op_count());
  for (int op = place.op; op < end; ++op) {
    if (has_node(replay.trace().body(op), is_indexing)) {
      const int64_t length = values.arg(slot, 1).integer_at(0) - values.arg(slot, 2).integer_at(0);
      const bool labels =
          has_node(replay.trace().body(op), [](const Node& node) { return node.labels; });
      return {{values.body().node(slot).args[2], 1, length, kWrapped, "", labels}};
    }
  }
  return {};
}

std::vector<UncheckedIndex> unchecked_indexes(BodyValues& values, int slot) {
  const Body& body = values.body();
  const Node& node = body.node(slot);
  if (is_indexing(node)) {
    return in_indexing(body, node);
  }
  if (node.primitive == Primitive::Eq && is_integer(body.type(node.args[0]).dtype)) {
    return in_one_hot(values.replay(), {values.op(), slot}, node);
  }
  if (node.primitive == Primitive::Select && is_integer(body.type(slot).dtype)) {
    return in_written_wrap(values, slot);
  }
  return {};
}

// The name of an output that differs once the bad indexes are valid ones, or nothing. A label
// that a mask removes afterwards changes none.
std::string output_that_depends(Auditor& auditor, const Place& place,
                                const UncheckedIndex& unchecked, const Mask& bad) {
  const Trace& trace = auditor.trace;
  const bool has_loss = std::ranges::count(trace.outputs, OutputRole::Loss, &Output::role) > 0;
  const Body& body = *trace.body(place.op);
  const Tensor flags = Tensor::zeros(DType::Bool, body.type(unchecked.index_slot).shape);
  std::ranges::copy(bad, flags.data<uint8_t>());

  for (const int64_t valid : {int64_t{0}, unchecked.length - 1}) {
    std::vector<TensorType> inputs;
    inputs.reserve(body.input_count() + 1);
    for (int slot = 0; slot < body.input_count(); ++slot) {
      inputs.push_back(body.type(slot));
    }
    inputs.push_back(flags.type());
    auto changed = std::make_shared<Body>(inputs);
    changed->flush_denormals = body.flush_denormals;
    std::vector<int> moved(body.slot_count());
    std::iota(moved.begin(), moved.end(), 0);
    for (int slot = body.input_count(); slot < body.slot_count(); ++slot) {
      Node node = body.node(slot);
      std::ranges::transform(node.args, node.args.begin(), [&](int arg) { return moved[arg]; });
      if (slot == place.slot) {
        NodeBuilder nodes(*changed);
        int& index = node.args[unchecked.arg];
        index = nodes.apply(
            Primitive::Select,
            {body.input_count(), nodes.constant(index, static_cast<double>(valid)), index});
      }
      moved[slot] = changed->add(std::move(node));
    }
    for (const int slot : body.outputs()) {
      changed->add_output(moved[slot]);
    }
    WhatIf edits;
    edits.ops[place.op] = {changed, {{flags, {}}}};
    Replay replay(auditor.base, std::move(edits));
    for (const Output& output : trace.outputs) {
      if ((!has_loss || output.role == OutputRole::Loss) && replay.is_changed(output.view.value) &&
          replay.read(output.view).values() != auditor.base.read(output.view).values()) {
        return output.name;
      }
    }
  }
  return "";
}

Finding describe_index(Auditor& auditor, int op, const UncheckedIndex& unchecked, const Mask& bad,
                       int64_t index) {
  const Trace& trace = auditor.trace;
  const std::string noun = unchecked.labels ? "label" : "index";
  Finding finding;
  finding.cause = info(unchecked.labels ? CauseId::LabelOutOfRange : CauseId::IndexOutOfRange).name;
  finding.headline =
      cat(unchecked.labels ? "a " : "an ", noun, " is out of range, and nothing complained");
  finding.label = cat(noun, " ", index, " is outside [0, ", unchecked.length, ") and was silently ",
                      index < 0 ? unchecked.if_negative : unchecked.if_too_large);
  finding.trace = trace.path;
  finding.phase = trace.site(op).phase;
  finding.step = trace.summary.step;
  finding.rank = trace.summary.rank;
  finding.iteration = trace.iteration(op);
  finding.op = summarize(trace, op);
  finding.op_total = trace.op_count();
  finding.location = finding.op->location;
  finding.stack = trace.stack(op);
  finding.notes = {cat("out of range: ", count_marked(bad), " of ", bad.size())};
  finding.details = {{"index", static_cast<double>(index)},
                     {"length", static_cast<double>(unchecked.length)}};
  if (const auto rows =
          rows_of(auditor.base, {{Event::Kind::Birth, {op, unchecked.index_slot}, kNone, bad}})) {
    finding.samples = rows->samples;
  }
  finding.trigger = cat("each such ", noun, " is a valid one instead");
  finding.confirmed = {true, ""};
  finding.advice = cat("Check the range of each ", noun,
                       " where the data is loaded, or mask those that stand for nothing");
  finding.fix = {
      finding.advice, {std::nullopt, cat("only the data can tell the right ", noun)}, ""};
  return finding;
}

bool report_if_bad(Auditor& auditor, BodyValues& values, int slot,
                   const UncheckedIndex& unchecked) {
  const Tensor& indexes = values.at(unchecked.index_slot);
  Mask bad;
  for (const double index : indexes.values()) {
    const bool too_large =
        index >= static_cast<double>(unchecked.length) && !unchecked.if_too_large.empty();
    bad.push_back(too_large || (index < 0 && !unchecked.if_negative.empty()) ? 1 : 0);
  }
  const std::string output = any(bad) && unchecked.length > 0
                                 ? output_that_depends(auditor, {values.op(), slot}, unchecked, bad)
                                 : "";
  if (output.empty()) {
    return false;
  }
  Finding finding =
      describe_index(auditor, values.op(), unchecked, bad, indexes.integer_at(first_marked(bad)));
  finding.symptom = "changes `" + output + "`, so the step does depend on it";
  auditor.add(std::move(finding));
  return true;
}

// Only indexes from the batch are checked. One that the program wrote, such as -1, is intended.
std::vector<bool> slots_from_batch(const Auditor& auditor, int op) {
  const Body& body = *auditor.trace.body(op);
  std::vector<bool> from_batch;
  for (const View& operand : auditor.trace.operands(op)) {
    from_batch.push_back(auditor.from_batch[operand.value]);
  }
  for (const Node& node : body.nodes()) {
    from_batch.push_back(std::ranges::any_of(node.args, [&](int arg) { return from_batch[arg]; }));
  }
  return from_batch;
}

}  // namespace

void silent_index(Auditor& auditor) {
  const Trace& trace = auditor.trace;
  const auto reads_integers = [&](const View& view) {
    return auditor.from_batch[view.value] && is_integer(trace.type(view).dtype);
  };
  // Each run of a call has other indexes, so all are looked at, up to the first that is bad.
  auditor.calls([&](int op) {
    if (trace.site(op).phase > Phase::Forward ||
        std::ranges::none_of(trace.operands(op), reads_integers)) {
      return false;
    }
    BodyValues values(auditor.base, op);
    const std::vector<bool> from_batch = slots_from_batch(auditor, op);
    try {
      for (int slot = values.body().input_count(); slot < values.body().slot_count(); ++slot) {
        for (const UncheckedIndex& unchecked : unchecked_indexes(values, slot)) {
          if (from_batch[unchecked.index_slot] && report_if_bad(auditor, values, slot, unchecked)) {
            return true;
          }
        }
      }
    } catch (const Unavailable&) {
      return false;  // The step does not get through with a valid index either.
    }
    return false;
  });
}

}  // namespace nanhunt::traps
