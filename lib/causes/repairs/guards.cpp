// Repairs for a value that a selection discards: make the input safe, not only the result.
#include <algorithm>
#include <set>

#include "blame/discarded.h"
#include "causes/repairs/operand_change.h"

namespace nanhunt {
namespace {

constexpr int kGuardDepth = 3;

// The operand to guard, in each run of a call (`readers`) whose results `selections` partly
// discard.
struct Guarded {
  std::vector<int> selections;
  std::vector<int> readers;
  int operand = kNone;
  std::string what;
};

// The selection's operand that says which of the guarded op's elements it keeps.
struct Condition {
  int operand = kNone;
  bool kept = true;  // It keeps where the operand is this. False in the second branch.
};

int selection_after(const Guarded& guarded, int reader) {
  const auto next = std::ranges::lower_bound(guarded.selections, reader);
  return next == guarded.selections.end() ? kNone : *next;
}

std::optional<Condition> condition_of(const Trace& trace, int reader, int selection) {
  std::set<int> derived = {reader};
  for (int op = reader + 1; op < selection; ++op) {
    trace.for_each_read(op, [&](int value) {
      if (derived.contains(trace.producer(value))) {
        derived.insert(op);
      }
    });
  }
  const Body* body = trace.body(selection);
  if (body == nullptr || reader == selection) {
    return std::nullopt;
  }
  const auto is_derived = [&](int slot) {
    const int operand = operand_behind(*body, slot);
    return operand != kNone &&
           derived.contains(trace.producer(trace.operands(selection)[operand].value));
  };
  for (const Node& node : body->nodes()) {
    const bool selects = node.primitive == Primitive::Select;
    if (!selects && node.primitive != Primitive::Mul) {
      continue;
    }
    const size_t first = selects ? 1 : 0;
    const bool in_first = is_derived(node.args[first]);
    const int test = selects ? node.args[0] : node.args[in_first ? 1 : 0];
    if (in_first != is_derived(node.args[first + 1]) && !is_derived(test) &&
        operand_behind(*body, test) != kNone) {
      return Condition{operand_behind(*body, test), !selects || in_first};
    }
  }
  return std::nullopt;
}

// The condition, if it is the same in every run, and lines up with the guarded operand.
std::optional<Condition> shared_condition(const Trace& trace, const Guarded& guarded) {
  std::optional<Condition> shared;
  for (const int reader : guarded.readers) {
    const int selection = selection_after(guarded, reader);
    if (selection == kNone) {
      continue;  // A checkpoint is recomputed only as far as the gradient needs.
    }
    const std::optional<Condition> own = condition_of(trace, reader, selection);
    if (!own || (shared && (own->kept != shared->kept || own->operand != shared->operand)) ||
        !broadcasts_to(trace.type(trace.operands(selection)[own->operand]).shape,
                       trace.type(trace.operands(reader)[guarded.operand]).shape)) {
      return std::nullopt;
    }
    shared = own;
  }
  return shared;
}

using Discarded = std::map<int, Mask>;

Mask discarded_of(const Trace& trace, const Discarded& discarded, int reader, int operand) {
  const View& view = trace.operands(reader)[operand];
  return read_through(trace.layout(view), discarded.at(view.value));
}

// Whether the condition, written at the guarded op, picks the very elements that are discarded.
bool picks(Replay& replay, const Guarded& guarded, const Condition& condition,
           const Discarded& discarded) {
  const Trace& trace = replay.trace();
  return std::ranges::all_of(guarded.readers, [&](int reader) {
    const int selection = selection_after(guarded, reader);
    if (selection == kNone) {
      return true;
    }
    const Shape& shape = trace.type(trace.operands(reader)[guarded.operand]).shape;
    const Mask is_false = zero_elements(
        replay.read(trace.operands(selection)[condition.operand]).broadcast_to(shape));
    return std::ranges::equal(
        is_false, discarded_of(trace, discarded, reader, guarded.operand),
        [&](uint8_t zero, uint8_t gone) { return ((zero != 0) == condition.kept) == (gone != 0); });
  });
}

bool guard_all(Editor& editor, const Guarded& guarded, const Discarded& discarded, double safe) {
  return std::ranges::all_of(discarded, [&](const auto& entry) {
    return editor.guard(guarded.readers, entry.first, entry.second, safe);
  });
}

Discarded discarded_by(Replay& replay, const Guarded& guarded) {
  return discarded_elements(replay, guarded.selections, guarded.readers, guarded.operand);
}

Code condition_in_source(Rewrite& rewrite, const Trace& trace, int selection,
                         const Condition& condition, const Syntax& place) {
  const Syntax call = rewrite.calls.of(selection);
  if (call.name() == "mul") {
    const Code mask = rewrite.calls.argument(selection, condition.operand).repeated_at(place);
    const bool is_bool = operand_dtype(trace, selection, condition.operand) == DType::Bool;
    return is_bool ? mask : Code{mask.within(Code::Precedence::Sum) + " > 0"};
  }
  patch_only_if(call.is_among({"where", "masked_fill"}) && call.positional().size() <= 3 &&
                operand_dtype(trace, selection, condition.operand) == DType::Bool);
  const bool comes_first = call.name() == "where" && call->kind == Syntax::Kind::Function;
  return call.argument(comes_first ? 0 : 1, {"condition", "mask", "pred"}).repeated_at(place);
}

void write_guard(Rewrite& rewrite, const Trace& trace, const Guarded& guarded,
                 const Condition& condition, double safe) {
  const DType dtype = operand_dtype(trace, guarded.readers.front(), guarded.operand);
  for_each_call(rewrite, guarded.readers, [&](int reader, const Syntax& call) {
    const int selection = selection_after(guarded, reader);
    const Syntax selecting = rewrite.calls.of(selection);
    for (const int run : guarded.readers) {
      const int next = selection_after(guarded, run);
      patch_only_if(next == kNone || rewrite.calls.of(run) != call ||
                    (rewrite.calls.of(next) == selecting && rewrite.calls.share_caller(run, next)));
    }
    const Syntax argument = rewrite.calls.argument(reader, guarded.operand);
    const Code test = condition_in_source(rewrite, trace, selection, condition, argument);
    rewrite.wrap(argument, [=, spelling = rewrite.spelling(call)](const Code& input) {
      return spelling.keep(test, condition.kept, input, safe, dtype);
    });
  });
}

// Finds an unguarded root, log or the like in the selection's other branch, which would fail next.
std::optional<std::pair<Guarded, Condition>> in_other_branch(const Trace& trace,
                                                             const Guarded& guarded,
                                                             const Condition& condition) {
  const auto is_bounded = [](const Node& node) {
    const Maths& maths = info(node.primitive).maths;
    return maths.singular && maths.is_bounded() && node.primitive != Primitive::Pow;
  };
  for (const View& branch : trace.operands(guarded.selections.front())) {
    int op = trace.producer(branch.value);
    for (int depth = 0; depth < kGuardDepth && op != kNone; ++depth) {
      if (trace.ops[op].operand_count != 1 || forward_readers(trace, op).size() != 1) {
        break;
      }
      const int before = trace.producer(trace.operands(op).front().value);
      if (has_node(trace.body(op), is_bounded) &&
          (before == kNone || !is_selection(trace, before))) {
        const Guarded other{guarded.selections, runs_of_call(trace, op), 0, ""};
        const std::optional<Condition> own = shared_condition(trace, other);
        if (own && own->kept != condition.kept) {
          return std::pair(other, *own);
        }
      }
      op = before;
    }
  }
  return std::nullopt;
}

void add_guard_by_condition(Repairs& repairs, RuleContext& context,
                            const std::vector<std::pair<Guarded, Condition>>& branches,
                            double safe) {
  const Trace& trace = context.trace;
  const auto& [guarded, condition] = branches.front();
  const int op = guarded.readers.front();
  const auto apply = [&replay = context.replay, branches, safe](Editor& editor) {
    return std::ranges::all_of(branches, [&](const auto& branch) {
      const Discarded discarded = discarded_by(replay, branch.first);
      return picks(replay, branch.first, branch.second, discarded) &&
             guard_all(editor, branch.first, discarded, safe);
    });
  };
  const auto write = [&](Rewrite& rewrite) {
    for (const auto& [branch, test] : branches) {
      write_guard(rewrite, trace, branch, test, safe);
    }
    return rewrite.calls.of(op);
  };
  const bool by_mask = is_plain_product(trace, guarded.selections.front());
  const Code sketch = Spelling(trace.summary.framework)
                          .keep({by_mask ? "mask > 0" : "condition"}, condition.kept, {"input"},
                                safe, DType::Float32);
  const char* how = by_mask          ? " with the mask"
                    : condition.kept ? " with the same condition"
                                     : " with the opposite condition";
  const char* more = branches.size() > 1 ? ", and the other branch likewise" : "";
  offer(repairs, trace,
        {.summary = cat("Guard ", guarded.what, how, more), .apply = apply, .op = op}, write,
        sketch.text);
}

// A guard that tests the operand itself, for when the selection's condition cannot be used at the
// op.
std::optional<OperandChange> own_test(const RuleContext& context, int op, int operand) {
  using enum OperandChange::Kind;
  const Trace& trace = context.trace;
  if (context.event.kind == Event::Kind::Leaf) {
    const bool is_leaf = trace.operands(op)[operand].value == context.event.value;
    return is_leaf ? std::optional(OperandChange{KeepFinite, 1}) : std::nullopt;
  }
  for (const Node& node : trace.body(op)->nodes()) {
    const Maths& maths = info(node.primitive).maths;
    const size_t arg = maths.pole.value_or(0);
    if (maths.singular && operand_behind(*trace.body(op), node.args[arg]) == operand &&
        (maths.low == 0 || !maths.is_bounded())) {
      return OperandChange{maths.low == 0 ? KeepPositive : KeepNonzero, 1};
    }
  }
  return std::nullopt;
}

bool moves_only_discarded(Replay& replay, const Guarded& guarded, const OperandChange& change) {
  const Trace& trace = replay.trace();
  const Discarded discarded = discarded_by(replay, guarded);
  return std::ranges::all_of(guarded.readers, [&](int reader) {
    const Tensor input = replay.read(trace.operands(reader)[guarded.operand]);
    Body body({input.type()});
    NodeBuilder nodes(body);
    body.add_output(nodes.apply(Primitive::Eq, {0, change.in_body(nodes, 0)}));
    const Tensor same = Tensor::zeros(DType::Bool, input.type().shape);
    replay.backend().run(body, std::span(&input, 1), std::span(&same, 1));
    const Mask moved = zero_elements(same);
    return std::ranges::equal(
        moved, discarded_of(trace, discarded, reader, guarded.operand),
        [](uint8_t is_moved, uint8_t gone) { return is_moved == 0 || gone != 0; });
  });
}

void add_guard_by_own_test(Repairs& repairs, RuleContext& context, const Guarded& guarded) {
  const int op = guarded.readers.front();
  const std::optional<OperandChange> change = own_test(context, op, guarded.operand);
  if (!change || guarded.readers != runs_of_call(context.trace, op)) {
    return;
  }
  add_change(repairs, context.trace, op, guarded.operand, guarded.what, *change);
  repairs.back().apply = [&replay = context.replay, guarded, change = *change,
                          apply = repairs.back().apply](Editor& editor) {
    return moves_only_discarded(replay, guarded, change) && apply(editor);
  };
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

// A guard without a patch: for a selection by indexes, or one whose condition has another shape or
// depends on the op's result.
void add_guard_by_elements(Repairs& repairs, RuleContext& context, const Guarded& guarded,
                           double safe, bool keeps_conditions) {
  const auto apply = [&replay = context.replay, guarded, safe, keeps_conditions](Editor& editor) {
    return guard_all(editor, guarded, discarded_by(replay, guarded), safe) &&
           (!keeps_conditions || keep_conditions(replay, guarded.selections, editor));
  };
  repairs.push_back(
      {.summary =
           cat("Guard ", guarded.what, ": use ", literal(safe).text, " for the elements that ",
               call_named(context.trace, guarded.selections.front()), " discards",
               keeps_conditions ? ", and decide that from the input, not the result" : ""),
       .apply = apply,
       .op = guarded.readers.front()});
}

void add_guard(Repairs& repairs, RuleContext& context, const std::vector<int>& selections, int op,
               int operand, bool must_keep_loss) {
  const Trace& trace = context.trace;
  Guarded guarded{selections, runs_of_call(trace, op), operand, "the input"};
  std::erase_if(guarded.readers, [&](int reader) {
    return reader > selections.back() && trace.site(reader).gradient != Gradient::Recompute;
  });
  if (guarded.readers.empty()) {
    return;
  }
  if (trace.operands(op).size() > 1) {
    const bool divides = has_node(trace.body(op), Primitive::Div) && operand == 1;
    guarded.what = divides ? "the divisor" : cat("operand ", operand + 1);
  }
  const std::optional<Frame> frame = trace.full_location(op);
  guarded.what +=
      cat(" of ", plain_name(trace, op), frame ? " at " + short_location(innermost(*frame)) : "");

  const size_t first = repairs.size();
  if (const std::optional<Condition> condition = shared_condition(trace, guarded)) {
    if (const auto other = in_other_branch(trace, guarded, *condition)) {
      add_guard_by_condition(repairs, context, {{guarded, *condition}, *other}, 1);
    }
    add_guard_by_condition(repairs, context, {{guarded, *condition}}, 1);
    add_guard_by_condition(repairs, context, {{guarded, *condition}}, 0.5);
  }
  add_guard_by_own_test(repairs, context, guarded);
  add_guard_by_elements(repairs, context, guarded, 1, false);
  if (must_keep_loss) {
    // A condition such as isfinite(result) would change with the guard.
    add_guard_by_elements(repairs, context, guarded, 1, true);
  }
  add_guard_by_elements(repairs, context, guarded, 0.5, false);
  for (size_t i = first; i < repairs.size(); ++i) {
    repairs[i].must_keep_loss = must_keep_loss;
  }
}

}  // namespace

void add_guards(Repairs& repairs, RuleContext& context, int op, bool must_keep_loss) {
  const Trace& trace = context.trace;
  const int selection = context.trail.masked_products.front().selection;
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
        add_guard(repairs, context, selections, op, operand, must_keep_loss);
        earlier = earlier != kNone ? earlier : trace.producer(trace.operands(op)[operand].value);
      }
    }
    op = earlier;
  }
}

}  // namespace nanhunt
