#include "causes/repairs/operand_change.h"

namespace nanhunt {
namespace {

// TensorFlow takes lists too, to which `+` would append.
bool may_be_a_list(const Trace& trace, int op, int operand, const Syntax& call) {
  const int producer = trace.producer(trace.operands(op)[operand].value);
  return trace.summary.framework == "tensorflow" && call->kind == Syntax::Kind::Function &&
         (producer == kNone || trace.operands(producer).empty() ||
          common_name(trace.site(producer).name) == "pack");
}

bool is_too_far_to_shift(RuleContext& context, Primitive primitive, DType dtype) {
  return context.is_birth_at({primitive}) && context.arg(0).real() <= -epsilon_for(dtype);
}

}  // namespace

std::string OperandChange::in_words(const std::string& what) const {
  switch (kind) {
    case Kind::Shift:
      return cat("Add ", number(amount), " to ", what);
    case Kind::Clamp:
      return cat("Clamp ", what, " to ",
                 std::isinf(high)  ? "at least " + number(low)
                 : std::isinf(low) ? "at most " + number(high)
                                   : cat("[", number(low), ", ", number(high), "]"));
    case Kind::Diagonal:
      return cat("Add ", number(amount), " times the identity to ", what);
    case Kind::RisingDiagonal:
      return cat("Add ", number(amount), " × (1, 2, 3, ...) to the diagonal of ", what);
    case Kind::KeepPositive:
      return cat("Guard ", what, " where it is not positive");
    case Kind::KeepNonzero:
      return cat("Guard ", what, " where it is 0");
    case Kind::KeepFinite:
      break;
  }
  return cat("Guard ", what, " where it is not finite");
}

int OperandChange::in_body(NodeBuilder& nodes, int slot) const {
  using enum Primitive;
  if (kind == Kind::Shift || kind == Kind::Clamp) {
    return (kind == Kind::Shift ? shifted_by(amount) : clamped_to(low, high))(nodes, slot);
  }
  if (flattens()) {
    const int kept = kind == Kind::KeepFinite
                         ? nodes.apply(IsFinite, {slot})
                         : nodes.with_constant(kind == Kind::KeepPositive ? Gt : Ne, slot, 0);
    return nodes.apply(Select, {kept, slot, nodes.constant(slot, amount)});
  }
  if (nodes.type(slot).shape.size() < 2) {
    return slot;
  }
  int diagonal = nodes.identity(slot);
  if (kind == Kind::RisingDiagonal) {
    diagonal =
        nodes.apply(Mul, {diagonal, nodes.with_constant(Add, nodes.column_numbers(slot), 1)});
  }
  return nodes.apply(Add, {slot, nodes.with_constant(Mul, diagonal, amount)});
}

void OperandChange::in_source(Rewrite& rewrite, const Syntax& argument, DType dtype) const {
  const Spelling spelling = rewrite.spelling(argument);
  const bool repeats = kind != Kind::Shift && kind != Kind::Clamp;
  const Code again = repeats ? argument.repeated() : Code{};
  rewrite.wrap(argument, [*this, spelling, again, dtype](const Code& input) {
    Code test;
    switch (kind) {
      case Kind::Shift:
        return plus(input, literal(amount));
      case Kind::Clamp:
        return spelling.clamp(input, low, high, dtype);
      case Kind::Diagonal:
      case Kind::RisingDiagonal:
        return plus(input,
                    times(literal(amount), spelling.diagonal(again, kind == Kind::RisingDiagonal)));
      case Kind::KeepPositive:
        test = {again.within(Code::Precedence::Sum) + " > 0"};
        break;
      case Kind::KeepNonzero:
        // In a TensorFlow 1 graph, `!=` compares the tensors themselves.
        test = spelling.is_tensorflow() ? spelling.call("not_equal", {again.text, "0"})
                                        : Code{again.within(Code::Precedence::Sum) + " != 0"};
        break;
      case Kind::KeepFinite:
        test = spelling.apply("isfinite", again);
        break;
    }
    return spelling.keep(test, true, input, amount, dtype);
  });
}

void add_change(Repairs& repairs, const Trace& trace, int op, int operand, const std::string& what,
                const OperandChange& change) {
  const std::vector<int> runs = runs_of_call(trace, op);
  const auto apply = [runs, operand, change](Editor& editor) {
    return editor.change_operand(runs, operand, std::bind_front(&OperandChange::in_body, change),
                                 change.flattens());
  };
  const auto write = [&](Rewrite& rewrite) {
    return for_each_call(rewrite, runs, [&](int run, const Syntax& call) {
      const Syntax argument = rewrite.calls.argument(run, operand);
      const Shape& shape = trace.type(trace.operands(run)[operand]).shape;
      const bool is_square = shape.size() >= 2 && shape.back() == shape[shape.size() - 2];
      patch_only_if(is_square || (change.kind != OperandChange::Kind::Diagonal &&
                                  change.kind != OperandChange::Kind::RisingDiagonal));
      if (change.kind == OperandChange::Kind::Shift && may_be_a_list(trace, run, operand, call)) {
        rewrite.wrap(argument, [spelling = rewrite.spelling(call), change](const Code& input) {
          return spelling.call("add", {input.text, literal(change.amount).text});
        });
      } else {
        change.in_source(rewrite, argument, operand_dtype(trace, run, operand));
      }
    });
  };
  offer(repairs, trace, {.summary = change.in_words(what), .apply = apply, .op = op}, write);
}

void add_shift(Repairs& repairs, const Trace& trace, int op, int operand, const std::string& what) {
  if (operand != kNone && is_inexact(operand_dtype(trace, op, operand))) {
    add_change(repairs, trace, op, operand, what,
               {OperandChange::Kind::Shift, epsilon_for(operand_dtype(trace, op, operand))});
  }
}

void add_clamp(Repairs& repairs, const Trace& trace, int op, int operand, const std::string& what,
               double low, double high) {
  if (operand == kNone) {
    return;
  }
  const DType dtype = operand_dtype(trace, op, operand);
  const bool is_whole = std::floor(low) == low && std::floor(high) == high;
  if (is_float(dtype) || (is_whole && !is_inexact(dtype) && dtype != DType::Bool)) {
    add_change(repairs, trace, op, operand, what,
               {.kind = OperandChange::Kind::Clamp, .low = low, .high = high});
  }
}

void add_to_diagonal(Repairs& repairs, const Trace& trace, int op, int operand, double amount,
                     bool rising) {
  using enum OperandChange::Kind;
  if (operand != kNone) {
    add_change(repairs, trace, op, operand, "the matrix",
               {rising ? RisingDiagonal : Diagonal, amount});
  }
}

void add_domain_repairs(Repairs& repairs, RuleContext& context, int op) {
  const Trace& trace = context.trace;
  const Body* body = trace.body(op);
  if (body == nullptr) {
    return;
  }
  const std::string what = "the input of " + plain_name(trace, op);
  for (const Node& node : body->nodes()) {
    const Maths& maths = info(node.primitive).maths;
    const int operand = node.args.empty() ? kNone : operand_behind(*body, node.args[0]);
    // Skip a quotient, which is singular only in its second argument.
    if (operand == kNone || !maths.singular || (!maths.is_bounded() && maths.pole)) {
      continue;
    }
    const DType dtype = operand_dtype(trace, op, operand);
    if (maths.low == 0 || !maths.is_bounded()) {
      if (!is_too_far_to_shift(context, node.primitive, dtype)) {
        add_shift(repairs, trace, op, operand, what);
      }
      add_clamp(repairs, trace, op, operand, what, epsilon_for(dtype), INFINITY);
    } else {
      const double margin = is_narrow_float(dtype) ? 1e-2 : 1e-6;
      add_clamp(repairs, trace, op, operand, what, maths.low + margin, maths.high - margin);
    }
    return;
  }
}

}  // namespace nanhunt
