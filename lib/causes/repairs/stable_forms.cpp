// Repairs that put one function in place of a formula. The mathematics stays the same.
#include <algorithm>

#include "causes/repairs/formulas.h"
#include "causes/repairs/offer.h"

namespace nanhunt {
namespace {

using FormulaKind = Formula::Kind;
constexpr int kLongestFormula = 3;

int softplus_of(NodeBuilder& nodes, int x) {
  using enum Primitive;
  const int tail = nodes.apply(Exp, {nodes.apply(Neg, {nodes.apply(Abs, {x})})});
  return nodes.apply(Add, {nodes.with_constant(Max, x, 0), nodes.apply(Log1p, {tail})});
}

int log_softmax_of(NodeBuilder& nodes, int x, const Shape& axes) {
  using enum Primitive;
  const int shifted = nodes.apply(Sub, {x, nodes.reduce(x, Combine::Max, axes)});
  const int total = nodes.reduce(nodes.apply(Exp, {shifted}), Combine::Sum, axes);
  return nodes.apply(Sub, {shifted, nodes.apply(Log, {total})});
}

int value_of(NodeBuilder& nodes, const Formula& formula, int x) {
  using enum Primitive;
  switch (formula.kind) {
    case FormulaKind::LogSoftmax:
      return log_softmax_of(nodes, x, formula.axes);
    case FormulaKind::LogSigmoid:
      return nodes.apply(Neg, {softplus_of(nodes, nodes.apply(Neg, {x}))});
    case FormulaKind::LogOfComplement:
      return nodes.apply(Neg, {softplus_of(nodes, x)});
    case FormulaKind::Softplus:
      return softplus_of(nodes, x);
    case FormulaKind::Sigmoid:
      return nodes.apply(Logistic, {nodes.apply(Neg, {x})});
    case FormulaKind::LogSumExp:
      break;
  }
  const int peak = nodes.reduce(x, Combine::Max, formula.axes);
  const int terms = nodes.apply(Exp, {nodes.apply(Sub, {x, peak})});
  return nodes.apply(Add,
                     {peak, nodes.apply(Log, {nodes.reduce(terms, Combine::Sum, formula.axes)})});
}

// The gradient of x, given that of the formula's value.
int gradient_of(NodeBuilder& nodes, const Formula& formula, int x, int gradient) {
  using enum Primitive;
  const auto scaled = [&](int slot, int factor) { return nodes.apply(Mul, {slot, factor}); };
  const auto rising = [&] { return nodes.apply(Logistic, {x}); };
  const auto falling = [&] { return nodes.apply(Logistic, {nodes.apply(Neg, {x})}); };
  const auto softmax = [&] { return nodes.apply(Exp, {log_softmax_of(nodes, x, formula.axes)}); };
  switch (formula.kind) {
    case FormulaKind::LogSoftmax:
      return nodes.apply(
          Sub, {gradient, scaled(softmax(), nodes.reduce(gradient, Combine::Sum, formula.axes))});
    case FormulaKind::LogSigmoid:
      return scaled(gradient, falling());
    case FormulaKind::LogOfComplement:
      return nodes.apply(Neg, {scaled(gradient, rising())});
    case FormulaKind::Softplus:
      return scaled(gradient, rising());
    case FormulaKind::Sigmoid:
      return nodes.apply(Neg, {scaled(scaled(gradient, rising()), falling())});
    case FormulaKind::LogSumExp:
      break;
  }
  Shape kept = nodes.type(x).shape;
  for (const int64_t axis : formula.axes) {
    kept[axis] = 1;
  }
  return scaled(nodes.reshape(gradient, kept), softmax());
}

// The gradient that the backward pass brings to an op's result.
std::optional<View> incoming_gradient(const Trace& trace, int op, const std::vector<int>& rule) {
  for (const int part : rule) {
    for (const View& operand : trace.operands(part)) {
      const int source = trace.producer(operand.value);
      // The first gradient of all may be made ahead of the backward pass.
      const bool is_gradient =
          source != kNone && (trace.site(source).phase == Phase::Backward ||
                              (source > op && trace.site(source).gradient == Gradient::None));
      if (is_gradient && trace.ops[source].forward != op &&
          trace.type(operand).shape == trace.type(trace.results(op).front().view).shape) {
        return operand;
      }
    }
  }
  return std::nullopt;
}

// The ops of the op's derivative. The last of them gives the gradient of its operand.
std::vector<int> rule_of(const Trace& trace, int op) {
  std::vector<int> rule = gradient_ops_of(trace, {op});
  std::erase_if(rule, [&](int part) { return trace.site(part).gradient == Gradient::Accumulate; });
  return rule;
}

bool replace_formula(Editor& editor, const Trace& trace, const Formula& formula) {
  const View& input = trace.operands(formula.first).front();
  const auto widened = [](NodeBuilder& nodes, int slot) {
    return is_narrow_float(nodes.type(slot).dtype) ? nodes.convert(slot, DType::Float32) : slot;
  };
  const auto like = [](NodeBuilder& nodes, int slot, int old) {
    const TensorType type = nodes.type(old);
    return nodes.convert(nodes.reshape(slot, type.shape), type.dtype);
  };
  if (!editor.recompute(formula.last, {input}, [&](NodeBuilder& nodes, int old, int x) {
        return like(nodes, value_of(nodes, formula, widened(nodes, x)), old);
      })) {
    return false;
  }
  const std::vector<int> outer = rule_of(trace, formula.last);
  const std::vector<int> inner = rule_of(trace, formula.first);
  if (outer.empty() || inner.empty()) {
    return outer.empty() && inner.empty();
  }
  const std::optional<View> gradient = incoming_gradient(trace, formula.last, outer);
  // A derivative of the derivative would have to change as well.
  if (!gradient || trace.ops[outer.back()].forward != formula.last ||
      trace.ops[inner.back()].forward != formula.first || inner.back() < outer.back()) {
    return false;
  }
  const auto zeros = [](NodeBuilder& nodes, int old, int /*extra*/) {
    return nodes.zeros_like(old);
  };
  // The new gradient bypasses the formula's inner ops. If other ops read the softmax or sigmoid
  // too, their gradient is still added.
  const auto direct = [&](NodeBuilder& nodes, int old, int x) {
    const int wide = widened(nodes, x);
    const int own = gradient_of(nodes, formula, wide, nodes.convert(x + 1, nodes.type(wide).dtype));
    return formula.starts_with_exp() ? like(nodes, own, old)
                                     : nodes.apply(Primitive::Add, {old, like(nodes, own, old)});
  };
  return editor.recompute(outer.back(), {}, zeros) &&
         editor.recompute(inner.back(), {input, *gradient}, direct);
}

Code negated(const Syntax& original, const Code& code) {
  if (original.name() == "neg" && original.code().text == code.text) {
    return original.argument(0).code();
  }
  return {"-" + code.primary(), Code::Precedence::Product};
}

// The formula's input, as it can be written in place of its last call.
Code input_at(Rewrite& rewrite, const Formula& formula, const Syntax& input, const Syntax& last) {
  if (last.contains(input)) {
    return input.code();
  }
  patch_only_if(rewrite.calls.share_caller(formula.first, formula.last) &&
                input.frame().function == last.frame().function &&
                input.frame().file == last.frame().file &&
                input.statement().line < last.statement().line &&
                last.statement().line <= input.statement().block_end);
  return input.can_repeat_at(last) ? input.code() : rewrite.hoist(input);
}

// "dim=-1" and `keepdim`, as the call of a softmax or a sum has them.
std::vector<std::string> axis_arguments(const Spelling& spelling, const Syntax& call,
                                        const Syntax& place) {
  std::vector<std::string> arguments;
  const std::optional<Syntax> axis = axis_of(call);
  const std::optional<Syntax> keeps = call.find(kByKeyword, {"keepdim", "keepdims"});
  patch_only_if(call.arguments().size() == 1U + (axis ? 1U : 0U) + (keeps ? 1U : 0U));
  if (axis) {
    arguments.push_back(spelling.axis(axis->repeated_at(place).text));
  }
  if (keeps) {
    arguments.push_back((spelling.is_pytorch() ? "keepdim=" : "keepdims=") +
                        keeps->repeated_at(place).text);
  }
  return arguments;
}

std::string_view function_for(FormulaKind kind) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"log_softmax", "log_sigmoid", "log_sigmoid", "softplus", "sigmoid", "logsumexp"});
  return kNames[static_cast<size_t>(kind)];
}

void write_formula(Rewrite& rewrite, const Formula& formula) {
  const Syntax first = rewrite.calls.of(formula.first);
  const Syntax last = rewrite.calls.of(formula.last);
  const Spelling spelling = rewrite.spelling(last);
  patch_only_if(first.is_among({"softmax", "sigmoid", "exp"}) && !first.is_in_place() &&
                !last.is_in_place());
  if (formula.kind == FormulaKind::Sigmoid && last.name() == "div") {
    patch_only_if(side_of(last, 0)->kind == Syntax::Kind::Number && side_of(last, 0)->value == 1);
  } else {
    patch_only_if(last.is_among({"log", "log1p", "reciprocal"}) && last.arguments().size() == 1);
  }
  // The 1 must be a literal, since a variable may be 1 in this step only.
  if (formula.middle != kNone && formula.kind != FormulaKind::LogSumExp) {
    const Syntax middle = rewrite.calls.of(formula.middle);
    patch_only_if(middle.is_among({"add", "sub"}) &&
                  (side_of(middle, 0).is_literal() || side_of(middle, 1).is_literal()));
  }
  std::vector<std::string> arguments;
  if (formula.kind == FormulaKind::LogSoftmax) {
    arguments = axis_arguments(spelling, first, last);
  } else if (formula.kind == FormulaKind::LogSumExp) {
    const Syntax sum = rewrite.calls.of(formula.middle);
    arguments = axis_arguments(spelling, sum, last);
    patch_only_if(sum.name() == "sum" && (axis_of(sum) || !spelling.is_pytorch()));
  } else {
    patch_only_if(first.arguments().size() == 1);
  }
  Code input = input_at(rewrite, formula, input_of(first), last);
  if (formula.kind == FormulaKind::LogOfComplement || formula.kind == FormulaKind::Sigmoid) {
    input = negated(input_of(first), input);
  }
  rewrite.replace(last, spelling.apply(function_for(formula.kind), input, arguments));
}

// The ends of the formulas that begin at the op.
std::vector<int> ends_after(const Trace& trace, int first) {
  std::vector<int> ends;
  std::vector<int> reached = {first};
  for (int length = 1; length < kLongestFormula; ++length) {
    std::vector<int> next;
    for (const int op : reached) {
      for (const int reader : forward_readers(trace, op)) {
        const std::optional<Formula> formula = formula_ending_at(trace, reader);
        (formula && formula->first == first ? ends : next).push_back(reader);
      }
    }
    reached = std::move(next);
  }
  return ends;
}

void add_formula(Repairs& repairs, const Trace& trace, const Formula& found) {
  // Replace all formulas that share the first op, as the two logs of a cross-entropy share a
  // sigmoid.
  const std::vector<int> lasts = runs_of_calls(trace, ends_after(trace, found.first));
  std::map<int, Formula> formulas;
  for (const int last : lasts) {
    // In a TensorFlow graph, the other logs of a line count as runs too.
    if (const std::optional<Formula> formula = formula_ending_at(trace, last)) {
      formulas.emplace(last, *formula);
    }
  }
  const auto apply = [&trace, formulas](Editor& editor) {
    return std::ranges::all_of(
        formulas, [&](const auto& entry) { return replace_formula(editor, trace, entry.second); });
  };
  const auto write = [&](Rewrite& rewrite) {
    std::vector<int> runs;
    runs.reserve(formulas.size());
    for (const auto& [last, formula] : formulas) {
      runs.push_back(last);
    }
    for_each_call(rewrite, runs, [&](int op, const Syntax& call) {
      for (const auto& [last, other] : formulas) {
        patch_only_if(rewrite.calls.of(last) != call ||
                      (other.kind == formulas.at(op).kind &&
                       rewrite.calls.of(other.first) == rewrite.calls.of(formulas.at(op).first)));
      }
      write_formula(rewrite, formulas.at(op));
    });
    return rewrite.calls.of(found.last);
  };
  constexpr auto kSummaries = std::to_array<std::string_view>({
      "Take log_softmax of the logits, in place of the log of their softmax",
      "Take the log-sigmoid of the logits, in place of the log of their sigmoid",
      "Take the log-sigmoid of the negated logits, in place of the log of 1 - sigmoid",
      "Use softplus in place of log(1 + exp(x))",
      "Use sigmoid in place of 1 / (1 + exp(-x))",
      "Use logsumexp in place of the log of a sum of exp",
  });
  offer(repairs, trace,
        {.summary = std::string(kSummaries[static_cast<size_t>(found.kind)]),
         .apply = apply,
         .is_exact = true,
         .op = found.last},
        write);
}

// Dividing by the sum cancels any shift of the exponents, so the shift needs no gradient.
void add_softmax(Repairs& repairs, const Trace& trace, int exp) {
  const std::vector<int> runs = runs_of_call(trace, exp);
  std::map<int, int> sums;
  for (const int run : runs) {
    if ((sums[run] = normalising_sum(trace, run)) == kNone) {
      return;
    }
  }
  const auto apply = [&trace, sums](Editor& editor) {
    return std::ranges::all_of(sums, [&](const auto& entry) {
      const Shape axes = summed_axes(trace, entry.second).value_or(Shape{});
      const auto shift = [&](NodeBuilder& nodes, int x) { return log_softmax_of(nodes, x, axes); };
      return editor.change_operand({entry.first}, 0, shift, false);
    });
  };
  const auto write = [&](Rewrite& rewrite) {
    return for_each_call(rewrite, runs, [&](int run, const Syntax& call) {
      const Syntax sum = rewrite.calls.of(sums.at(run));
      for (const auto& [other, other_sum] : sums) {
        patch_only_if(rewrite.calls.of(other) != call || rewrite.calls.of(other_sum) == sum);
      }
      const std::optional<Syntax> axis = axis_of(sum);
      patch_only_if(call.name() == "exp" && call.arguments().size() == 1 && !call.is_in_place() &&
                    sum.name() == "sum" &&
                    (axis ? (*axis)->kind == Syntax::Kind::Number
                          : trace.type(trace.operands(run).front()).shape.size() == 1));
      const Spelling spelling = rewrite.spelling(call);
      rewrite.replace(call, spelling.apply("softmax", input_of(call).code(),
                                           {spelling.axis(axis ? axis->code().text : "-1")}));
    });
  };
  offer(repairs, trace,
        {.summary = "Use softmax in place of an exp that is divided by its sum",
         .apply = apply,
         .is_exact = true,
         .op = exp},
        write);
}

}  // namespace

void add_stable_forms(Repairs& repairs, const Trace& trace, int op) {
  std::optional<Formula> formula = formula_ending_at(trace, op);
  if (!formula && has_node(trace.body(op), Primitive::Exp)) {
    add_softmax(repairs, trace, op);
    const std::vector<int> ends = ends_after(trace, op);
    formula = ends.empty() ? std::nullopt : formula_ending_at(trace, ends.front());
  }
  if (formula) {
    add_formula(repairs, trace, *formula);
  }
}

}  // namespace nanhunt
