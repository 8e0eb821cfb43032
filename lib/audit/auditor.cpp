#include "audit/auditor.h"

#include <algorithm>

#include "blame/retention.h"
#include "diagnose/find_fault.h"
#include "inspect/profile.h"
#include "proof/fixes.h"

namespace nanhunt {
namespace {

constexpr size_t kMostSources = 64;
constexpr size_t kMostNamed = 3;

// The perturbation becomes a pin, so that blame and repairs work as they do on a recorded failure.
Trace perturbed_trace(const Trace& healthy, const Perturbation& perturbation,
                      const Replay& changed) {
  Trace trace = healthy;
  std::erase_if(trace.stored, [&](const auto& entry) {
    return changed.is_changed(entry.first) && !trace.is_leaf(entry.first) &&
           !trace.site(trace.producer(entry.first)).is_stored();
  });
  for (const auto& [value, buffer] : perturbation.buffers) {
    const int tensor = static_cast<int>(trace.tensors.size());
    trace.tensors.push_back({buffer, std::nullopt});
    (trace.is_leaf(value) ? trace.leaves[value].tensor : trace.stored[value]) = tensor;
  }
  for (Result& result : trace.all_results) {
    result.recorded.reset();
  }
  for (Output& output : trace.outputs) {
    output.recorded.reset();
  }
  trace.history.clear();
  return trace;
}

// Whether the program might branch away before the op. The trace does not show how a fetched number
// is tested, so assume a test for 0, as of a count.
bool branches_before(Replay& base, Replay& perturbed, int op) {
  const Trace& trace = base.trace();
  const auto is_zero_in = [](Replay& replay, const View& view) {
    return replay.read(view).complex_at(0) == 0.0;
  };
  const auto became_zero = [&](const View& view) {
    return trace.layout(view).size() == 1 && is_zero_in(perturbed, view) && !is_zero_in(base, view);
  };
  for (int earlier = 0; earlier < op; ++earlier) {
    if (trace.site(earlier).kind == OpKind::Fetch &&
        std::ranges::any_of(trace.operands(earlier), became_zero)) {
      return true;
    }
  }
  return std::ranges::any_of(perturbed.decisions(), [&](const auto& decision) {
    const auto before = base.decisions().find(decision.first);
    return decision.first < op && before != base.decisions().end() &&
           before->second != decision.second;
  });
}

// A body for the op that only passes on its results, as the perturbation has them.
OpEdit passing_on(Replay& base, int op, const Perturbation& perturbation) {
  const Trace& trace = base.trace();
  std::vector<TensorType> inputs;
  for (const View& operand : trace.operands(op)) {
    inputs.push_back(trace.type(operand));
  }
  OpEdit edit;
  for (const Result& result : trace.results(op)) {
    const auto perturbed = perturbation.buffers.find(result.view.value);
    const Tensor buffer = perturbed == perturbation.buffers.end() ? base.buffer(result.view.value)
                                                                  : perturbed->second;
    edit.extras.push_back({buffer.with_layout(trace.layout(result.view)), {}});
    inputs.push_back(trace.type(result.view));
  }
  auto passing = std::make_shared<Body>(inputs);
  for (int slot = trace.ops[op].operand_count; slot < passing->input_count(); ++slot) {
    passing->add_output(slot);
  }
  edit.body = std::move(passing);
  return edit;
}

}  // namespace

Auditor::Auditor(Replay& replay, bool maps_bad_elements)
    : base(replay),
      trace(replay.trace()),
      ranges(ranges_of(replay)),
      from_batch(computed_from(trace, InputRole::Batch)),
      varies(computed_from(trace,
                           [](const Input* input) {
                             return input != nullptr && input->role <= InputRole::Gradient &&
                                    input->role != InputRole::Buffer;
                           })),
      maps_bad_elements_(maps_bad_elements) {}

std::vector<int> Auditor::calls(const std::function<bool(int op)>& test) const {
  std::set<std::tuple<std::string_view, Phase, int, int>> seen;
  std::vector<int> ops;
  for (int op = 0; op < trace.op_count(); ++op) {
    const Site& site = trace.site(op);
    const int unplaced = site.stack == kNone ? trace.ops[op].site : kNone;
    const auto call =
        std::tuple<std::string_view, Phase, int, int>(site.name, site.phase, site.stack, unplaced);
    if (trace.body(op) != nullptr && !seen.contains(call) && test(op)) {
      seen.insert(call);
      ops.push_back(op);
    }
  }
  return ops;
}

std::vector<View> Auditor::sources(const View& view, int depth) const {
  return sources({view}, depth, [&](int op) { return has_node(trace.body(op), sums_products); });
}

std::vector<View> Auditor::sources(const std::vector<View>& starts, int depth,
                                   const std::function<bool(int op)>& is_end) const {
  std::vector<View> views;
  const auto visit = [&](const View& source) {
    if (std::ranges::count(views, source.value, &View::value) == 0) {
      views.push_back(source);
    }
  };
  std::ranges::for_each(starts, visit);
  for (size_t next = 0; depth > 0 && next < views.size(); --depth) {
    for (const size_t end = views.size(); next < end && views.size() < kMostSources; ++next) {
      const int op = trace.producer(views[next].value);
      if (op == kNone || trace.body(op) == nullptr || is_end(op)) {
        continue;
      }
      std::ranges::for_each(trace.operands(op), visit);
      const int overwritten = trace.result_of(views[next].value).base;
      if (overwritten != kNone && !trace.is_leaf(overwritten)) {
        visit(trace.result_of(overwritten).view);
      }
    }
  }
  return views;
}

std::vector<double> Auditor::constants_in(const std::vector<View>& views) const {
  std::set<double> constants;
  for (const View& view : views) {
    const int op = trace.producer(view.value);
    if (op == kNone && ranges[view.value].low == ranges[view.value].high) {
      constants.insert(ranges[view.value].low);
    }
    if (op == kNone || trace.body(op) == nullptr) {
      continue;
    }
    for (const Node& node : trace.body(op)->nodes()) {
      if (node.primitive == Primitive::Constant && std::isfinite(node.value.real())) {
        constants.insert(node.value.real());
      }
    }
  }
  return {constants.begin(), constants.end()};
}

std::string Auditor::name_of(int value) const {
  if (!trace.is_leaf(value)) {
    return "the result of " + op_and_location(trace, trace.producer(value));
  }
  const Input* input = input_of(trace, value);
  return input == nullptr ? "a constant" : "`" + input->name + "`";
}

std::string Auditor::names_of(const Perturbation& perturbation) const {
  std::vector<std::string> names;
  for (const auto& entry : perturbation.buffers) {
    if (const std::string name = name_of(entry.first); std::ranges::count(names, name) == 0) {
      names.push_back(name);
    }
  }
  return listed(names, kMostNamed);
}

Perturbation Auditor::perturbation(int value, const Layout& part,
                                   const std::function<double(double)>& change) const {
  const Tensor old = base.buffer(value);
  const Tensor buffer = Tensor::zeros(old.dtype, old.shape());
  base.backend().copy(old, buffer);
  for_each_position(part, [&](int64_t at) { buffer.set(at, change(old.at(at))); });
  return {{{value, buffer}}, ""};
}

Perturbation Auditor::perturbation(int value, const Layout& part, const Tensor& contents) const {
  int64_t next = 0;
  return perturbation(value, part, [&](double) { return contents.at(next++); });
}

Replay Auditor::preview(const Perturbation& perturbation) const {
  WhatIf edits;
  for (const auto& [value, buffer] : perturbation.buffers) {
    if (trace.is_leaf(value)) {
      edits.leaves[value] = buffer;
    } else {
      edits.ops[trace.producer(value)] = passing_on(base, trace.producer(value), perturbation);
    }
  }
  return {base, std::move(edits)};
}

Finding* Auditor::confirm(const Perturbation& perturbation, std::initializer_list<CauseId> causes) {
  return confirm(perturbation, [&](const Fault& fault) { return fault.cause->is_among(causes); });
}

Finding* Auditor::confirm(const Perturbation& perturbation,
                          const std::function<bool(const Fault&)>& is_expected) {
  const Trace changed = perturbed_trace(trace, perturbation, preview(perturbation));
  Replay replay(changed, base.backend(), {.retention = keep_for_blame});
  replay.run();
  try {
    const std::optional<Symptom> symptom = find_symptom(replay);
    std::optional<Fault> fault = symptom ? find_fault(replay, *symptom) : std::nullopt;
    if (!fault || !fault->finding.op || fault->came_from_another_rank() ||
        branches_before(base, replay, written_op(changed, fault->finding.op->index)) ||
        !is_expected(*fault)) {
      return nullptr;
    }
    // The bad rows are just those that the perturbation chose, so replacing them is no fix.
    std::erase_if(fault->plan.repairs, [](const Repair& repair) { return repair.replaces_rows; });
    Finding finding = fault->finding;
    finding.samples.reset();
    std::erase_if(finding.notes, [](const std::string& note) {
      return note.starts_with("its place in the batch");
    });
    finding.trigger = perturbation.description;
    finding.confirmed = {true, ""};
    add_fixes(replay, {}, *fault, finding);
    finding.bad_elements = maps_bad_elements_ ? map_bad_elements(replay, finding) : nullptr;
    return add(std::move(finding));
  } catch (const Unavailable&) {
    return nullptr;
  }
}

Finding* Auditor::add(Finding finding) {
  const auto place = [](const Finding& of) {
    const Frame frame = of.location.value_or(Frame{});
    return std::tuple(of.cause, frame.file, frame.line,
                      of.location || !of.op ? kNone : of.op->index);
  };
  const auto known = std::ranges::find(findings, place(finding), place);
  return known == findings.end() ? &findings.emplace_back(std::move(finding)) : &*known;
}

}  // namespace nanhunt
