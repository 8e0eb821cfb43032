#include "diff/ancestors.h"

#include <climits>

namespace nanhunt {

Ancestors::Ancestors(const StepPair& step, const Numbering& numbering, size_t side,
                     bool after_backward)
    : trace_(step.trace(side)),
      numbering_(numbering),
      side_(side),
      depth_(trace_.values.size()),
      is_learned_(trace_.values.size()),
      is_harmless_(trace_.values.size()) {
  for (const Both<ValueRef>& pair : step.shared_leaves) {
    const InputRole role = pair[side].role();
    if (role == InputRole::Parameter || role == InputRole::Optimizer) {
      is_learned_[pair[side].value] = true;
    }
  }
  for (int op = 0; op < trace_.op_count(); ++op) {
    for (const Result& result : trace_.results(op)) {
      const int made = result.view.value;
      trace_.for_each_read(op, [&](int value) {
        depth_[made] = std::max(depth_[made], depth_[value] + 1);
        is_learned_[made] = is_learned_[made] || is_learned_[value];
      });
    }
  }
  for (int op = trace_.op_count() - 1; op >= 0; --op) {
    mark_harmless(op);
  }
  for (const Result& result : trace_.all_results) {
    if (after_backward &&
        trace_.site(trace_.producer(result.view.value)).phase == Phase::Backward) {
      is_harmless_[result.view.value] = true;
    }
  }
}

bool Ancestors::is_suspect(int value, int reader) const {
  value = source(value);
  const bool is_same_pass = is_learned_[value] && !trace_.is_leaf(value) &&
                            trace_.site(trace_.producer(value)).phase == trace_.site(reader).phase;
  return !numbering_.is_shared(side_, value) && (!is_harmless_[value] || is_same_pass);
}

int Ancestors::source(int value) const {
  while (is_copy(value) && !numbering_.is_shared(side_, value) && !is_harmless_[value]) {
    value = trace_.operands(trace_.producer(value))[0].value;
  }
  return value;
}

bool Ancestors::is_copy(int value) const {
  const int op = trace_.producer(value);
  return op != kNone && trace_.body(op) != nullptr && trace_.body(op)->nodes().empty() &&
         trace_.operands(op).size() == 1 && trace_.result_of(value).base == kNone;
}

int Ancestors::original(int value) const {
  while (!trace_.is_leaf(value)) {
    const std::span<const View> operands = trace_.operands(trace_.producer(value));
    const auto same = std::ranges::find_if(operands, [&](const View& view) {
      return numbering_.number(side_, view.value) == numbering_.number(side_, value);
    });
    if (same == operands.end()) {
      break;
    }
    value = same->value;
  }
  return value;
}

std::vector<int> Ancestors::roots(std::vector<int> from, bool only_learned) const {
  only_learned =
      only_learned && std::ranges::any_of(from, [&](int value) { return is_learned_[value]; });
  std::vector<int> found;
  std::unordered_set<int> seen;
  while (!from.empty()) {
    const int value = original(from.back());
    from.pop_back();
    if (!seen.insert(trace_.is_leaf(value) ? -1 - value : trace_.producer(value)).second) {
      continue;
    }
    const size_t before = from.size();
    if (!trace_.is_leaf(value)) {
      trace_.for_each_read(trace_.producer(value), [&](int operand) {
        if (is_suspect(operand, trace_.producer(value)) &&
            (!only_learned || is_learned_[operand])) {
          from.push_back(source(operand));
        }
      });
    }
    if (from.size() == before) {
      found.push_back(value);
    }
  }
  std::ranges::sort(found);
  return found;
}

std::vector<int> Ancestors::shared_operands(int value) const {
  std::vector<int> groups;
  if (!trace_.is_leaf(value)) {
    trace_.for_each_read(trace_.producer(value), [&](int operand) {
      if (numbering_.is_shared(side_, source(operand))) {
        groups.push_back(numbering_.group(side_, source(operand)));
      }
    });
  }
  std::ranges::sort(groups);
  groups.erase(std::unique(groups.begin(), groups.end()), groups.end());
  return groups;
}

std::string Ancestors::name(int value) const {
  return trace_.is_leaf(value) ? "" : trace_.site(trace_.producer(value)).name;
}

int Ancestors::ops_until_like(int value, const Trace& other_trace, int other_value) const {
  const Site& wanted = other_trace.site(other_trace.producer(other_value));
  std::vector<bool> follows(trace_.values.size());
  follows[value] = true;
  for (int op = trace_.producer(value) + 1; op < trace_.op_count(); ++op) {
    bool is_reached = false;
    trace_.for_each_read(op, [&](int operand) { is_reached = is_reached || follows[operand]; });
    const Site& site = trace_.site(op);
    for (const Result& result : trace_.results(op)) {
      follows[result.view.value] = is_reached;
      if (is_reached && site.name == wanted.name && site.phase == wanted.phase &&
          (site.scope.ends_with(wanted.scope) || wanted.scope.ends_with(site.scope)) &&
          trace_.values[result.view.value].size == other_trace.values[other_value].size) {
        return op - trace_.producer(value);
      }
    }
  }
  return INT_MAX;
}

void Ancestors::mark_harmless(int op) {
  const std::span<const Result> results = trace_.results(op);

  if (results.empty()) {
    return;
  }
  const int largest = largest_result(trace_, op);
  const bool passes_on = std::ranges::any_of(trace_.operands(op), [&](const View& view) {
    return numbering_.number(side_, view.value) == numbering_.number(side_, largest);
  });
  if (!is_harmless_[largest] && (passes_on || !numbering_.is_shared(side_, largest) ||
                                 numbering_.is_trivial(side_, largest))) {
    return;
  }
  // The smaller results are saved for the gradient, and each kernel may save others.
  for (const Result& result : results) {
    if (trace_.values[result.view.value].size < trace_.values[largest].size) {
      is_harmless_[result.view.value] = !numbering_.is_shared(side_, result.view.value);
    }
    if (result.base != kNone) {
      is_harmless_[result.base] = !numbering_.is_shared(side_, result.base);
    }
  }
  for (const View& operand : trace_.operands(op)) {
    if (trace_.layout(operand).size() >= trace_.values[operand.value].size) {
      is_harmless_[operand.value] = !numbering_.is_shared(side_, operand.value);
    }
  }
}

}  // namespace nanhunt
