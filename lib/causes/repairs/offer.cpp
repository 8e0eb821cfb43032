#include "causes/repairs/offer.h"

#include <algorithm>
#include <set>

namespace nanhunt {
namespace {

constexpr size_t kLongestCodeInSummary = 160;

}  // namespace

std::string plain_name(const Trace& trace, int op) {
  std::string_view name = trace.site(op).name;
  name.remove_prefix(name.find('.') + 1);
  // PyTorch's kernels are named for the function that users call, with these around it.
  for (const std::string_view prefix : {"_", "native_", "foreach_"}) {
    name.remove_prefix(name.starts_with(prefix) ? prefix.size() : 0);
  }
  for (const std::string_view suffix : {"_forward", "_"}) {
    name.remove_suffix(name.ends_with(suffix) ? suffix.size() : 0);
  }
  return std::string(name);
}

std::string call_named(const Trace& trace, int op) {
  const std::optional<Frame> place = trace.full_location(op);
  std::string name = plain_name(trace, op);
  if (!place || place->library || place->code.find(name) == std::string::npos) {
    const std::string& scope = trace.site(op).scope;
    if (place && !scope.empty() && !trace.stack(op).front().user) {
      return "`" + scope + "`";
    }
    name = only_converts(trace.body(op))              ? "the cast"
           : has_node(trace.body(op), Primitive::Dot) ? "the matrix product"
                                                      : name;
  }
  return name + (place ? " (" + short_location(innermost(*place)) + ")" : "");
}

double epsilon_for(DType dtype) {
  return dtype == DType::Float16 ? 1e-4 : 1e-8;
}

std::vector<const Repair*> in_order_of_trial(const Repairs& repairs) {
  std::vector<const Repair*> order;
  for (const Repair& repair : repairs) {
    order.push_back(&repair);
  }
  std::ranges::stable_sort(
      order, {}, [](const Repair* repair) { return repair->edits.empty() || repair->is_stopgap; });
  return order;
}

void offer(Repairs& repairs, const Trace& trace, Repair repair, const Writer& write,
           const std::string& sketch) {
  std::string code = sketch;
  try {
    Rewrite rewrite(trace);
    const Syntax shown = write(rewrite);
    const std::string written = rewrite.changed(shown).text;
    repair.edits = rewrite.edits();
    if (written.size() <= kLongestCodeInSummary && written.find('\n') == std::string::npos) {
      code = written;
    }
  } catch (const NoSafePatch&) {
    repair.edits.clear();
  }
  repair.summary += code.empty() ? "" : ": " + code;
  repairs.push_back(std::move(repair));
}

Syntax for_each_call(Rewrite& rewrite, const std::vector<int>& runs,
                     const std::function<void(int op, const Syntax& call)>& write) {
  const std::vector<int> ops = rewrite.calls.one_of_each(runs);
  for (const int op : ops) {
    write(op, rewrite.calls.of(op));
  }
  return rewrite.calls.of(ops.front());
}

std::vector<int> runs_of_calls(const Trace& trace, const std::vector<int>& ops) {
  std::set<int> all;
  for (const int op : ops) {
    if (!all.contains(op)) {
      const std::vector<int> runs = runs_of_call(trace, op);
      all.insert(runs.begin(), runs.end());
    }
  }
  return {all.begin(), all.end()};
}

std::vector<int> with_gradient_ops(const Trace& trace, const std::vector<int>& ops) {
  std::vector<int> all = runs_of_calls(trace, ops);
  const std::vector<int> linked = gradient_ops_of(trace, all);
  all.insert(all.end(), linked.begin(), linked.end());
  return all;
}

std::vector<std::string> calls_named(const Trace& trace, const std::vector<int>& ops) {
  std::vector<std::string> names;
  for (const int op : ops) {
    const std::string name = call_named(trace, op);
    if (std::ranges::count(names, name) == 0) {
      names.push_back(name);
    }
  }
  return names;
}

DType operand_dtype(const Trace& trace, int op, int operand) {
  return trace.type(trace.operands(op)[operand]).dtype;
}

std::vector<int> forward_readers(const Trace& trace, int op) {
  std::vector<int> readers;
  for (int other = op + 1; other < trace.op_count(); ++other) {
    bool reads = false;
    trace.for_each_read(other, [&](int value) { reads = reads || trace.producer(value) == op; });
    if (reads && trace.site(other).gradient != Gradient::Rule) {
      readers.push_back(other);
    }
  }
  return readers;
}

}  // namespace nanhunt
