// Repairs that change a number which the program spells out.
#include <algorithm>

#include "causes/repairs/offer.h"

namespace nanhunt {
namespace {

// Beside scores up to this size, -1e4 masks a softmax as well as -Inf does.
constexpr double kSmallScore = 100;

using NumberTest = std::function<bool(double)>;

std::optional<Syntax> sole_number(const Syntax& call, const NumberTest& chosen) {
  std::vector<Syntax> numbers = call.arguments();
  std::erase_if(numbers, [&](const Syntax& argument) {
    return argument->kind != Syntax::Kind::Number || !chosen(argument->value);
  });
  return numbers.size() == 1 ? std::optional(numbers.front()) : std::nullopt;
}

// Changes the magnitude of the call's number literal that passes the test. There must be just one.
void resize_number(Rewrite& rewrite, const Syntax& call, const NumberTest& chosen, double size) {
  const std::optional<Syntax> old = sole_number(call, chosen);
  if (!old) {
    throw NoSafePatch{};
  }
  Code code = literal(std::copysign(size, (*old)->value));
  code.precedence = call.name() == "pow" ? code.precedence : Code::Precedence::Primary;
  rewrite.replace(*old, code);
}

NodeTest constants_that(const NumberTest& chosen) {
  return [chosen](const Node& node) {
    return node.primitive == Primitive::Constant && chosen(node.value.real());
  };
}

bool is_infinite(double value) {
  return std::isinf(value);
}

// The ops that read a leaf which is really a Python number, recorded as a tensor of one element.
std::vector<int> readers_of_number(const Trace& trace, int leaf) {
  const Input* input = input_of(trace, leaf);
  patch_only_if(trace.values[leaf].size == 1 &&
                (input == nullptr || input->role == InputRole::Constant));
  std::vector<int> readers;
  for (int op = 0; op < trace.op_count(); ++op) {
    if (std::ranges::count(trace.operands(op), leaf, &View::value) > 0 &&
        trace.site(op).gradient != Gradient::Rule) {
      readers.push_back(op);
    }
  }
  return readers;
}

Syntax write_finite_mask(Rewrite& rewrite, const Trace& trace, std::vector<int> runs,
                         const std::vector<int>& leaves, double size) {
  for (const int leaf : leaves) {
    std::ranges::copy(readers_of_number(trace, leaf), std::back_inserter(runs));
  }
  return for_each_call(rewrite, runs, [&](int op, const Syntax& call) {
    if (!call.is_among({"log"})) {
      patch_only_if(!has_node(trace.body(op), Primitive::Log));
      resize_number(rewrite, call, is_infinite, size);
      return;
    }
    const DType dtype = trace.type(trace.results(op).front().view).dtype;
    rewrite.wrap(call, [spelling = rewrite.spelling(call), size, dtype](const Code& log) {
      return spelling.clamp(log, -size, HUGE_VAL, dtype);
    });
  });
}

}  // namespace

void add_smaller_constant(Repairs& repairs, const RuleContext& context, double constant) {
  const double size = context.dtype() == DType::Float16 ? 1e4 : info(context.dtype()).largest;
  const auto too_large = [size](double value) { return std::abs(value) > size; };
  const std::vector<int> runs = runs_of_call(context.trace, context.op);
  const auto apply = [runs, too_large, size](Editor& editor) {
    return editor.change_nodes(runs, constants_that(too_large), clamped_to(-size, size));
  };
  const auto write = [&](Rewrite& rewrite) {
    return for_each_call(rewrite, runs, [&](int, const Syntax& call) {
      resize_number(rewrite, call, too_large, size);
    });
  };
  offer(repairs, context.trace,
        {.summary = cat("Use the constant ", number(std::copysign(size, constant)), " in place of ",
                        number(constant)),
         .apply = apply,
         .op = context.op},
        write);
}

void add_larger_epsilon(Repairs& repairs, const Trace& trace, int op, double epsilon, DType dtype) {
  const double larger = epsilon_for(dtype);
  // A recorder may have seen it only as a float32.
  const auto is_epsilon = [epsilon](double value) { return std::abs(value / epsilon - 1) < 1e-6; };
  const std::vector<int> runs = runs_of_call(trace, op);
  const auto apply = [&trace, op, is_epsilon, larger](Editor& editor) {
    return editor.change_nodes(with_gradient_ops(trace, {op}), constants_that(is_epsilon),
                               clamped_to(larger, INFINITY));
  };
  const auto write = [&](Rewrite& rewrite) {
    return for_each_call(rewrite, runs, [&](int, const Syntax& call) {
      const bool has_default = rewrite.spelling(call).is_pytorch() &&
                               call.positional().size() <= 3 &&
                               call.is_among({"normalize", "cosine_similarity"});
      if (has_default && !sole_number(call, is_epsilon)) {
        rewrite.set_keyword(call, "eps", literal(larger).text);
      } else {
        resize_number(rewrite, call, is_epsilon, larger);
      }
    });
  };
  offer(repairs, trace,
        {.summary = cat("Raise the epsilon from ", number(epsilon), " to ", number(larger)),
         .apply = apply,
         .op = op},
        write);
}

void add_finite_mask(Repairs& repairs, RuleContext& context) {
  const Trace& trace = context.trace;
  std::vector<int> ops;
  std::vector<int> leaves;
  bool half = context.node() != nullptr && context.dtype() == DType::Float16;
  for (const Event& event : context.trail.events) {
    if (event.kind == Event::Kind::Leaf && is_deliberate(context.replay, event)) {
      leaves.push_back(event.value);
      half = half || trace.values[event.value].dtype == DType::Float16;
    } else if (is_deliberate(context.replay, event)) {
      ops.push_back(event.place.op);
      half = half || trace.type(trace.results(event.place.op).front().view).dtype == DType::Float16;
    }
  }
  // A softmax may hold a -Inf of its own to start its maximum from, which is not the user's mask.
  if (!leaves.empty() || std::ranges::count(ops, context.op) < std::ssize(ops)) {
    std::erase(ops, context.op);
  }
  if (ops.empty() && leaves.empty()) {
    return;
  }
  // PyTorch refuses -1e9 as a fill of float16, and this line may run in float16 elsewhere. So use
  // -1e4 where the scores are small enough.
  const auto is_small = [&](int op) {
    const int value = trace.results(op).front().view.value;
    return context.replay.known_counts(value).value_or(Counts{}).max_abs < kSmallScore;
  };
  const bool may_be_half = trace.summary.framework == "pytorch" && leaves.empty() &&
                           has_node(trace.body(context.op), Primitive::Exp) &&
                           !has_node(trace.body(context.op), Primitive::Log) &&
                           std::ranges::all_of(ops, is_small) && is_small(context.op);
  const double size = half || may_be_half ? 1e4 : 1e9;
  const std::vector<int> runs = runs_of_calls(trace, ops);
  const auto apply = [&replay = context.replay, runs, leaves, size](Editor& editor) {
    for (const int value : leaves) {
      const Tensor& leaf = editor.leaf(replay, value);
      for (int64_t i = 0; i < leaf.size(); ++i) {
        if (std::isinf(leaf.at(i))) {
          leaf.set(i, std::copysign(size, leaf.at(i)));
        }
      }
    }
    const auto makes_infinity = [](const Node& node) {
      return node.primitive == Primitive::Log || constants_that(is_infinite)(node);
    };
    return editor.change_nodes(runs, makes_infinity, clamped_to(-size, size));
  };
  std::vector<std::string> names = calls_named(trace, ops);
  for (const int value : leaves) {
    const Input* input = input_of(trace, value);
    names.push_back(input == nullptr ? "the mask" : input->name);
  }
  offer(repairs, trace,
        {.summary =
             cat("Use the finite magnitude ", number(size), " in place of Inf in ", listed(names)),
         .apply = apply,
         .op = ops.empty() ? kNone : ops.front()},
        [&](Rewrite& rewrite) { return write_finite_mask(rewrite, trace, runs, leaves, size); });
}

}  // namespace nanhunt
