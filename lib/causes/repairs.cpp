#include "causes/repairs.h"

#include <algorithm>
#include <numeric>

#include "blame/discarded.h"
#include "blame/rows.h"

namespace nanhunt {
namespace {

constexpr int kGuardDepth = 3;

DType operand_dtype(const Trace& trace, int op, int operand) {
  return trace.type(trace.operands(op)[operand]).dtype;
}

std::vector<int> with_gradient_ops(const Trace& trace, const std::vector<int>& ops) {
  std::set<int> calls;
  for (const int op : ops) {
    if (!calls.contains(op)) {
      const std::vector<int> runs = runs_of_call(trace, op);
      calls.insert(runs.begin(), runs.end());
    }
  }
  std::vector<int> all(calls.begin(), calls.end());
  const std::vector<int> linked = gradient_ops_of(trace, all);
  all.insert(all.end(), linked.begin(), linked.end());
  return all;
}

std::vector<std::string> calls_named(const Trace& trace, const std::vector<int>& ops) {
  std::vector<std::string> names;
  for (const int op : ops) {
    const std::string name = op_and_place(trace, op);
    if (std::ranges::count(names, name) == 0) {
      names.push_back(name);
    }
  }
  return names;
}

bool keep_conditions(Replay& replay, const std::vector<int>& selections, Editor& editor) {
  const Trace& trace = replay.trace();
  bool any_kept = false;
  for (const int op : with_gradient_ops(trace, selections)) {
    for (int operand = 0; operand < trace.ops[op].operand_count; ++operand) {
      if (operand_dtype(trace, op, operand) == DType::Bool) {
        any_kept = editor.replace_operand(op, operand, replay.read(trace.operands(op)[operand]));
      }
    }
  }
  return any_kept;
}

void add_guard(Repairs& repairs, Scene& scene, const std::vector<int>& selections, int op,
               int operand, bool must_keep_loss) {
  const Trace& trace = scene.trace;
  std::vector<int> readers = runs_of_call(trace, op);
  std::erase_if(readers, [&](int reader) {
    return reader > selections.back() && trace.site(reader).gradient != Gradient::Recompute;
  });
  if (readers.empty()) {
    return;
  }
  std::string what = "the input";
  if (trace.operands(op).size() > 1) {
    what = has_node(trace.body(op), Primitive::Div) && operand == 1 ? "the divisor"
                                                                    : cat("operand ", operand + 1);
  }
  for (const double safe : {1.0, 0.5}) {
    const auto apply = [&replay = scene.replay, selections, readers, operand,
                        safe](Editor& editor) {
      const auto discarded = discarded_elements(replay, selections, readers, operand);
      return std::ranges::all_of(discarded, [&](const auto& entry) {
        return editor.guard(readers, entry.first, entry.second, safe);
      });
    };
    const Frame* frame = trace.location(op);
    const std::string guard = cat("Guard ", what, " of ", plain_name(trace, op),
                                  frame == nullptr ? "" : " at " + short_place(*frame));
    const std::string code =
        cat(scene.spelled("where"), "(keep, ", what == "the input" ? "input" : "operand", ", ",
            safe == 1 ? "1.0" : "0.5", ")");
    repairs.push_back({cat(guard, " with the same condition: ", code), apply, must_keep_loss});
    // A condition such as isfinite(result) would change with the guard.
    const auto apply_with_own_condition = [&replay = scene.replay, selections,
                                           apply](Editor& editor) {
      return apply(editor) && keep_conditions(replay, selections, editor);
    };
    if (must_keep_loss && safe == 1) {
      repairs.push_back(
          {cat(guard, ", and decide `keep` from it rather than from the result: ", code),
           apply_with_own_condition, true});
    }
  }
}

void copy_row(const Tensor& batch, int64_t axis, int64_t from, int64_t to, Backend& backend) {
  Layout row = batch.layout;
  row.shape[axis] = 1;
  const auto row_at = [&](int64_t index) {
    return batch.with_layout({row.shape, row.strides, row.offset + index * row.strides[axis]});
  };
  const Tensor copy = backend.allocate(batch.dtype, row.shape);
  backend.copy(row_at(from), copy);
  backend.copy(copy, row_at(to));
}

}  // namespace

std::string plain_name(const Trace& trace, int op) {
  const std::string& name = trace.site(op).name;
  return name.substr(name.find('.') + 1);
}

double epsilon_for(DType dtype) {
  return dtype == DType::Float16 ? 1e-4 : 1e-8;
}

void add_shift(Repairs& repairs, const Trace& trace, int op, int operand, const std::string& what) {
  if (operand == kNone || !is_float(operand_dtype(trace, op, operand))) {
    return;
  }
  const double epsilon = epsilon_for(operand_dtype(trace, op, operand));
  repairs.push_back({cat("Add ", number(epsilon), " to ", what), [=, &trace](Editor& editor) {
                       return editor.change_operand(runs_of_call(trace, op), operand,
                                                    shifted_by(epsilon), false);
                     }});
}

void add_clamp(Repairs& repairs, const Trace& trace, int op, int operand, const std::string& what,
               double low, double high) {
  if (operand == kNone || !is_float(operand_dtype(trace, op, operand))) {
    return;
  }
  std::string range = cat("[", number(low), ", ", number(high), "]");
  if (std::isinf(low) || std::isinf(high)) {
    range = std::isinf(high) ? "at least " + number(low) : "at most " + number(high);
  }
  repairs.push_back({cat("Clamp ", what, " to ", range), [=, &trace](Editor& editor) {
                       return editor.change_operand(runs_of_call(trace, op), operand,
                                                    clamped_to(low, high), true);
                     }});
}

void add_domain_repairs(Repairs& repairs, Scene& scene, int op) {
  using enum Primitive;
  const Trace& trace = scene.trace;
  const Body* body = trace.body(op);
  if (body == nullptr) {
    return;
  }
  const std::string what = "the input of " + plain_name(trace, op);
  for (const Node& node : body->nodes()) {
    const int operand = node.args.empty() ? kNone : operand_behind(*body, node.args[0]);
    if (operand == kNone) {
      continue;
    }
    const DType dtype = operand_dtype(trace, op, operand);
    const double margin = is_narrow_float(dtype) ? 1e-2 : 1e-6;
    switch (node.primitive) {
      case Sqrt:
      case Rsqrt:
      case Cbrt:
      case Pow:
      case Log:
        if (!scene.is_birth_at({node.primitive}) || scene.arg(0).real() > -epsilon_for(dtype)) {
          add_shift(repairs, trace, op, operand, what);
        }
        add_clamp(repairs, trace, op, operand, what, epsilon_for(dtype), INFINITY);
        return;
      case Asin:
      case Acos:
      case Atanh:
      case Erfinv:
        add_clamp(repairs, trace, op, operand, what, margin - 1, 1 - margin);
        return;
      case Acosh:
        add_clamp(repairs, trace, op, operand, what, 1 + margin, INFINITY);
        return;
      case Log1p:
        add_clamp(repairs, trace, op, operand, what, margin - 1, INFINITY);
        return;
      default:
        break;
    }
  }
}

void add_guards(Repairs& repairs, Scene& scene, int op, bool must_keep_loss) {
  const Trace& trace = scene.trace;
  const int selection = scene.trail.meetings.front().selection;
  if (trace.site(selection).phase > Phase::Forward) {
    return;
  }
  const std::vector<int> selections = runs_of_call(trace, selection);
  // Guarding one op can uncover the same trap in the op before it, so go a few ops further back.
  for (int depth = 0; depth < kGuardDepth && op != kNone && trace.body(op) != nullptr; ++depth) {
    int earlier = kNone;
    for (int operand = trace.ops[op].operand_count; operand-- > 0;) {
      const bool is_divisor = operand == 1 && has_node(trace.body(op), Primitive::Div);
      if (is_divisor || is_float(operand_dtype(trace, op, operand))) {
        add_guard(repairs, scene, selections, op, operand, must_keep_loss);
        earlier = earlier != kNone ? earlier : trace.producer(trace.operands(op)[operand].value);
      }
    }
    op = earlier;
  }
}

void add_widening(Repairs& repairs, const Scene& scene, const std::vector<int>& ops) {
  const Trace& trace = scene.trace;
  const auto offer = [&](const std::string& what, const std::vector<int>& chosen) {
    repairs.push_back({"Compute " + what + " in float32", [&trace, chosen](Editor& editor) {
                         return editor.widen(with_gradient_ops(trace, chosen), DType::Float32);
                       }});
  };
  // A wide result overflows again in the first narrow op that reads it, so take those in by turn.
  std::vector<int> chosen = ops;
  size_t offered = 0;
  for (int op = scene.op; op != kNone && chosen.size() < 8;) {
    if (const auto names = calls_named(trace, chosen); names.size() > offered) {
      offered = names.size();
      offer(listed(names), chosen);
    }
    const auto next = scene.trail.next.find(op);
    op = next == scene.trail.next.end() ? kNone : next->second;
    if (op != kNone) {
      const int forward = trace.ops[op].forward;
      chosen.push_back(forward == kNone ? op : forward);
    }
  }
  const auto offer_phases = [&](const std::string& summary, Phase first) {
    repairs.push_back({summary, [&trace, first](Editor& editor) {
                         std::vector<int> all(trace.op_count());
                         std::iota(all.begin(), all.end(), 0);
                         std::erase_if(all, [&](int op) { return trace.site(op).phase < first; });
                         return editor.widen(all, DType::Float32);
                       }});
  };
  if (scene.site().phase == Phase::Optimizer) {
    offer_phases("Compute the optimizer's update and keep its state in float32", Phase::Optimizer);
  }
  offer_phases("Compute the whole step in float32", Phase::Input);
}

void add_smaller_constant(Repairs& repairs, const Scene& scene, double constant) {
  const double size = scene.dtype() == DType::Float16 ? 1e4 : info(scene.dtype()).largest;
  const auto too_large = [size](const Node& node) {
    return node.primitive == Primitive::Constant && std::abs(node.value) > size;
  };
  repairs.push_back({cat("Use the constant ", number(std::copysign(size, constant)),
                         " in place of ", number(constant)),
                     [&trace = scene.trace, op = scene.op, too_large, size](Editor& editor) {
                       return editor.change_nodes(runs_of_call(trace, op), too_large,
                                                  clamped_to(-size, size));
                     }});
}

void add_finite_mask(Repairs& repairs, Scene& scene) {
  std::vector<int> ops;
  std::vector<int> leaves;
  bool half = scene.node() != nullptr && scene.dtype() == DType::Float16;
  for (const Event& event : scene.trail.events) {
    if (event.kind == Event::Kind::Leaf && is_deliberate(scene.replay, event)) {
      leaves.push_back(event.value);
      half = half || scene.trace.values[event.value].dtype == DType::Float16;
    } else if (is_deliberate(scene.replay, event)) {
      ops.push_back(event.place.op);
      const Result& result = scene.trace.results(event.place.op).front();
      half = half || scene.trace.type(result.view).dtype == DType::Float16;
    }
  }
  if (ops.empty() && leaves.empty()) {
    return;
  }
  const double size = half ? 1e4 : 1e9;
  const auto apply = [&replay = scene.replay, ops, leaves, size](Editor& editor) {
    for (const int value : leaves) {
      const Tensor& leaf = editor.leaf(replay, value);
      for (int64_t i = 0; i < leaf.size(); ++i) {
        if (std::isinf(leaf.at(i))) {
          leaf.set(i, std::copysign(size, leaf.at(i)));
        }
      }
    }
    std::set<int> runs;
    for (const int op : ops) {
      if (!runs.contains(op)) {
        const std::vector<int> same = runs_of_call(replay.trace(), op);
        runs.insert(same.begin(), same.end());
      }
    }
    const auto makes_infinity = [](const Node& node) {
      return node.primitive == Primitive::Log ||
             (node.primitive == Primitive::Constant && std::isinf(node.value.real()));
    };
    return editor.change_nodes({runs.begin(), runs.end()}, makes_infinity, clamped_to(-size, size));
  };
  std::vector<std::string> names = calls_named(scene.trace, ops);
  for (const int value : leaves) {
    const Input* input = input_of(scene.trace, value);
    names.push_back(input == nullptr ? "the mask" : input->name);
  }
  repairs.push_back(
      {cat("Use the finite magnitude ", number(size), " in place of Inf in ", listed(names)),
       apply});
}

void add_row_replacement(Repairs& repairs, Replay& replay, const std::vector<int64_t>& rows) {
  const Trace& trace = replay.trace();
  // The batch size is the row count that most inputs share.
  std::map<int64_t, int> votes;
  for (const Input& input : trace.inputs) {
    if (input.role == InputRole::Batch && row_count(trace, input) > rows.back()) {
      ++votes[row_count(trace, input)];
    }
  }
  int64_t healthy = 0;
  while (std::ranges::binary_search(rows, healthy)) {
    ++healthy;
  }
  const auto most =
      std::ranges::max_element(votes, {}, [](const auto& vote) { return vote.second; });
  if (most == votes.end() || healthy >= most->first) {
    return;
  }
  const auto apply = [&replay, rows, healthy, size = most->first](Editor& editor) {
    for (const Input& input : replay.trace().inputs) {
      if (input.role == InputRole::Batch && row_count(replay.trace(), input) == size) {
        const Tensor batch =
            editor.leaf(replay, input.view.value).with_layout(replay.trace().layout(input.view));
        for (const int64_t row : rows) {
          copy_row(batch, input.batch_axis, healthy, row, replay.backend());
        }
      }
    }
    return true;
  };
  repairs.push_back({cat("Replace ", numbered("row", rows),
                         " of the batch with a healthy row (row ", healthy, ")"),
                     apply, false, true});
}

}  // namespace nanhunt
