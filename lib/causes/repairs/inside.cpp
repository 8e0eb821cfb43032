// Repairs of a node inside an op, such as the division in a mean. Their patch writes the op out.
#include <algorithm>

#include "causes/repairs/operand_change.h"

namespace nanhunt {
namespace {

bool is_division(const Node& node) {
  return node.primitive == Primitive::Div;
}

bool has_only_keywords(const Syntax& call, std::initializer_list<std::string_view> allowed) {
  return std::ranges::all_of(call.arguments(), [&](const Syntax& argument) {
    return argument->keyword.empty() || std::ranges::count(allowed, argument->keyword) > 0;
  });
}

// The axis and `keepdim` of a reduction, as keyword arguments.
std::vector<std::string> reduction_arguments(const Spelling& spelling, const Syntax& call,
                                             size_t axis_position) {
  std::vector<std::string> arguments;
  if (const std::optional<Syntax> axis = axis_of(call, axis_position)) {
    arguments.push_back(spelling.axis(axis->code().text));
  }
  if (const std::optional<Syntax> keeps = call.find(axis_position + 1, {"keepdim", "keepdims"})) {
    patch_only_if(!arguments.empty() || !spelling.is_pytorch());
    // In NumPy and JAX, this position holds the dtype.
    patch_only_if(!(*keeps)->keyword.empty() || keeps->code().text == "True" ||
                  keeps->code().text == "False");
    arguments.push_back((spelling.is_pytorch() ? "keepdim=" : "keepdims=") + keeps->code().text);
  }
  patch_only_if(call.positional().size() <= axis_position + 2);
  return arguments;
}

// What a norm or a standard deviation takes the root of.
Code square_of(const Spelling& spelling, const Syntax& call) {
  const Code input = input_of(call).code();
  if (call.name() == "std") {
    std::vector<std::string> rest;
    for (const Syntax& argument : call.arguments()) {
      if (argument != input_of(call)) {
        rest.push_back((argument->keyword.empty() ? "" : argument->keyword + "=") +
                       argument.code().text);
      }
    }
    patch_only_if(call->kind != Syntax::Kind::Method || call.positional().size() == 1 ||
                  call.argument(1).is_literal());
    return spelling.apply("var", input, rest);
  }
  const std::optional<Syntax> order = call.find(1, {"p", "ord"});
  patch_only_if(
      call.name() == "norm" && (!order || order->is_literal()) &&
      has_only_keywords(call, {"x", "input", "p", "ord", "dim", "axis", "keepdim", "keepdims"}));
  return spelling.apply("sum", spelling.apply("square", input),
                        reduction_arguments(spelling, call, 2));
}

Code at_least_one(const Code& python_number) {
  return {"(" + python_number.text + " or 1)"};
}

Code mean_written_out(const Spelling& spelling, const Syntax& call, DType dtype) {
  patch_only_if(has_only_keywords(call, {"dim", "axis", "keepdim", "keepdims"}));
  const Code input = input_of(call).repeated();
  const Code sum = spelling.apply("sum", input, reduction_arguments(spelling, call, 1));
  const std::optional<Syntax> axis = axis_of(call);
  patch_only_if(!axis || (*axis)->kind == Syntax::Kind::Number);
  const std::string index = axis ? "[" + axis->code().text + "]" : "";
  if (spelling.is_tensorflow()) {
    const Code count = spelling.call(axis ? "shape" : "size", {input.text});
    return over(sum, spelling.cast(spelling.call("maximum", {count.text + index, "1"}), dtype));
  }
  const char* size = axis ? ".shape" : spelling.is_pytorch() ? ".numel()" : ".size";
  return over(sum, at_least_one({input.primary() + size + index}));
}

// For one of PyTorch's losses: what its mean divides by.
Code count_of_loss(const Syntax& call, bool has_labels) {
  patch_only_if(call->name.starts_with("torch.nn.functional.") && call.positional().size() <= 2 &&
                has_only_keywords(call, {"input", "target", "reduction", "ignore_index", "beta",
                                         "delta", "pos_weight", "label_smoothing"}));
  const Code target = call.argument(1, {"target"}).repeated();
  if (call.is_among({"cross_entropy", "nll_loss"}) && has_labels) {
    const std::optional<Syntax> ignored = call.find(kByKeyword, {"ignore_index"});
    const Code label = ignored ? ignored->repeated() : Code{"-100"};
    return {cat("(", target.within(Code::Precedence::Sum),
                " != ", label.within(Code::Precedence::Sum), ").sum().clamp(min=1)")};
  }
  patch_only_if(call.is_among({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss",
                               "binary_cross_entropy", "binary_cross_entropy_with_logits"}));
  return at_least_one({target.primary() + ".numel()"});
}

void write_count_of_one(Rewrite& rewrite, const Trace& trace, int op, const Syntax& call) {
  const Spelling spelling = rewrite.spelling(call);
  if (call.name() == "mean") {
    const DType dtype = trace.type(trace.results(op).front().view).dtype;
    rewrite.replace(call, mean_written_out(spelling, call, dtype));
  } else if (call.name() == "div") {
    // The op holds its divisor, so that was a Python number.
    const Syntax divisor = side_of(call, 1);
    patch_only_if(trace.ops[op].operand_count == 1 && !spelling.is_tensorflow() &&
                  !divisor.is_literal() && rewrite.calls.argument(op, 0) == side_of(call, 0));
    rewrite.wrap(divisor, [](const Code& count) {
      return Code{count.within(Code::Precedence::Sum) + " or 1", Code::Precedence::Lowest};
    });
  } else {
    const Code count =
        count_of_loss(call, has_node(trace.body(op), [](const Node& node) { return node.labels; }));
    rewrite.set_keyword(call, "reduction", "\"sum\"");
    rewrite.wrap(call, [count](const Code& sum) { return over(sum, count); });
  }
}

// A variance divides twice: by the count for the mean, and by less than that for the squares.
struct VarianceDivisors {
  double count = 0;
  double freedom = 0;
};

std::optional<VarianceDivisors> divisors_of_variance(const Body& body) {
  std::vector<double> divisors;
  for (const Node& node : body.nodes()) {
    if (is_division(node) && !body.is_input(node.args[1]) &&
        body.node(node.args[1]).primitive == Primitive::Constant) {
      divisors.push_back(body.node(node.args[1]).value.real());
    }
  }
  const bool is_unbiased = divisors.size() == 2 && divisors[1] == divisors[0] - 1;
  return is_unbiased ? std::optional(VarianceDivisors{divisors[0], divisors[1]}) : std::nullopt;
}

bool make_biased(Editor& editor, const Trace& trace, int op) {
  const std::optional<VarianceDivisors> divisors = divisors_of_variance(*trace.body(op));
  if (!divisors) {
    return false;
  }
  const auto constant = [](double value) {
    return [value](NodeBuilder& nodes, int slot) { return nodes.constant(slot, value); };
  };
  // The gradient ops hold the constant 2 / freedom. Skip those of a standard deviation's root,
  // which read the result and have a 2 of their own.
  std::vector<int> gradients = gradient_ops_of(trace, {op});
  std::erase_if(gradients, [&](int other) {
    return std::ranges::any_of(trace.operands(other),
                               [&](const View& view) { return trace.producer(view.value) == op; });
  });
  const auto is_factor = [freedom = divisors->freedom](const Node& node) {
    return node.primitive == Primitive::Constant &&
           (classify(node.value) != kFinite || std::abs(node.value.real() * freedom - 2) < 1e-6);
  };
  return editor.change_inside({op}, is_division, 1, constant(divisors->count)) &&
         editor.change_nodes(gradients, is_factor,
                             constant(divisors->freedom == 0 ? 0 : 2 / divisors->count));
}

void add_biased_variance(Repairs& repairs, const Trace& trace, int op) {
  const std::vector<int> runs = runs_of_call(trace, op);
  const auto apply = [&trace, runs](Editor& editor) {
    return std::ranges::all_of(runs, [&](int run) { return make_biased(editor, trace, run); });
  };
  const auto write = [&](Rewrite& rewrite) {
    return for_each_call(rewrite, runs, [&](int, const Syntax& call) {
      const std::optional<Syntax> second = call.find(1, {});
      patch_only_if(rewrite.spelling(call).is_pytorch() &&
                    call.is_among({"std", "var", "std_mean", "var_mean"}) &&
                    call.positional().size() <= 2 && (!second || second->code().text != "True"));
      if (call.find(kByKeyword, {"unbiased"})) {
        rewrite.set_keyword(call, "unbiased", "False");
      } else {
        rewrite.set_keyword(call, "correction", "0");
      }
    });
  };
  offer(repairs, trace,
        {.summary = cat("Have ", plain_name(trace, op), " divide by the count, not by one less"),
         .apply = apply,
         .op = op},
        write);
}

}  // namespace

void add_inner_shift(Repairs& repairs, const RuleContext& context, size_t arg) {
  const Trace& trace = context.trace;
  const OperandChange shift{OperandChange::Kind::Shift, epsilon_for(context.dtype())};
  const std::vector<int> runs = runs_of_call(trace, context.op);
  const Primitive primitive = context.node()->primitive;
  const auto apply = [runs, primitive, arg, shift](Editor& editor) {
    const auto divides = [primitive](const Node& node) { return node.primitive == primitive; };
    return editor.change_inside(runs, divides, arg,
                                std::bind_front(&OperandChange::in_body, shift));
  };
  const auto write = [&](Rewrite& rewrite) {
    return for_each_call(rewrite, runs, [&](int, const Syntax& call) {
      patch_only_if(primitive == Primitive::Div && call.name() == "div" &&
                    side_of(call, 1).code().text.front() != '[');
      shift.in_source(rewrite, side_of(call, 1), context.dtype());
    });
  };
  offer(repairs, trace,
        {.summary = shift.in_words(cat("what ", plain_name(trace, context.op), " divides by")),
         .apply = apply,
         .op = context.op},
        write);
}

void add_inner_epsilon(Repairs& repairs, const Trace& trace, int op) {
  if (!has_node(trace.body(op), Primitive::Sqrt)) {
    return;
  }
  const double epsilon = epsilon_for(trace.type(trace.results(op).front().view).dtype);
  const std::vector<int> runs = runs_of_call(trace, op);
  const auto apply = [runs, epsilon](Editor& editor) {
    const auto is_root = [](const Node& node) { return node.primitive == Primitive::Sqrt; };
    return editor.change_inside(runs, is_root, 0, shifted_by(epsilon));
  };
  const auto write = [&](Rewrite& rewrite) {
    return for_each_call(rewrite, runs, [&](int run, const Syntax& call) {
      const Spelling spelling = rewrite.spelling(call);
      patch_only_if(trace.ops[run].operand_count == 1 && is_float(operand_dtype(trace, run, 0)));
      rewrite.replace(call,
                      spelling.apply("sqrt", plus(square_of(spelling, call), literal(epsilon))));
    });
  };
  offer(repairs, trace,
        {.summary = cat("Write ", plain_name(trace, op), " out, and add ", number(epsilon),
                        " under its square root"),
         .apply = apply,
         .op = op},
        write);
}

void add_count_of_one(Repairs& repairs, const RuleContext& context) {
  const Trace& trace = context.trace;
  const int op = context.written_op();
  if (trace.body(op) != nullptr && divisors_of_variance(*trace.body(op))) {
    add_biased_variance(repairs, trace, op);
  }
  const std::vector<int> runs = runs_of_call(trace, op);
  const auto apply = [&trace, runs](Editor& editor) {
    const SlotChange one_for_zero = [](NodeBuilder& nodes, int slot) {
      return nodes.apply(Primitive::Select, {nodes.with_constant(Primitive::Eq, slot, 0),
                                             nodes.constant(slot, 1), slot});
    };
    // The gradient may hold 1 / count as a constant, which is Inf here. With nothing counted, make
    // it 0.
    const auto is_quotient = [](const Node& node) {
      return node.primitive == Primitive::Constant && classify(node.value) != kFinite;
    };
    const SlotChange zero = [](NodeBuilder& nodes, int slot) {
      return nodes.apply(Primitive::Select,
                         {nodes.apply(Primitive::IsFinite, {slot}), slot, nodes.constant(slot, 0)});
    };
    const std::vector<int> gradients = gradient_ops_of(trace, runs);
    return editor.change_inside(runs, is_division, 1, one_for_zero) &&
           editor.change_inside(gradients, is_division, 1, one_for_zero) &&
           editor.change_nodes(gradients, is_quotient, zero);
  };
  const auto write = [&](Rewrite& rewrite) {
    return for_each_call(rewrite, runs, [&](int run, const Syntax& call) {
      write_count_of_one(rewrite, trace, run, call);
    });
  };
  offer(repairs, trace,
        {.summary = "Write " + plain_name(trace, op) + " out as a sum divided by max(count, 1)",
         .apply = apply,
         .op = op},
        write);
}

}  // namespace nanhunt
