#include "patch/calls.h"

#include <algorithm>

#include "blame/structure.h"
#include "finding/wording.h"

namespace nanhunt {
namespace {

// A function of several tensors. Its argument `first + i` is argument i of the primitive.
struct Signature {
  std::string_view name;
  Primitive primitive;
  size_t first = 0;
};

constexpr auto kSignatures = std::to_array<Signature>({
    {"add", Primitive::Add},
    {"sub", Primitive::Sub},
    {"mul", Primitive::Mul},
    {"div", Primitive::Div},
    {"rem", Primitive::Rem},
    {"pow", Primitive::Pow},
    {"atan2", Primitive::Atan2},
    {"hypot", Primitive::Hypot},
    {"xlogy", Primitive::Log, 1},
    {"addcdiv", Primitive::Div, 1},
});

bool is_written(const Site& site) {
  return site.gradient != Gradient::Rule && site.gradient != Gradient::Accumulate;
}

bool mentions(const std::string& text, std::string_view part) {
  return text.find(part) != std::string::npos;
}

size_t position_in(const Trace& trace, int op, int operand, const Syntax& call,
                   const Signature& signature) {
  const Body& body = *trace.body(op);
  const bool is_binary = signature.first == 0;
  for (size_t side = 0; is_binary && side < 2; ++side) {
    if (side_of(call, 1 - side).is_literal()) {
      return side;
    }
  }
  // The framework swaps the sides of `2 * x`, so with one operand its side is unknown.
  const bool commutes = call.is_among({"add", "mul"});
  patch_only_if(!commutes || trace.ops[op].operand_count == 2);
  for (const Node& node : body.nodes()) {
    for (size_t arg = 0; node.primitive == signature.primitive && arg < node.args.size(); ++arg) {
      if (operand_behind(body, node.args[arg]) == operand) {
        return signature.first + arg;
      }
    }
  }
  // Some powers of a tensor are computed as a root or a product.
  patch_only_if(call.name() == "pow" && trace.ops[op].operand_count == 1);
  return 0;
}

}  // namespace

const std::vector<int>& SourceCalls::ops_at(const Frame* frame) {
  const auto [entry, is_new] = ops_.try_emplace(frame);
  for (int op = 0; is_new && op < trace_.op_count(); ++op) {
    if (trace_.location(op) == frame && is_written(trace_.site(op))) {
      entry->second.push_back(op);
    }
  }
  return entry->second;
}

// The library's frames that the user's line called, innermost first.
std::span<const int> SourceCalls::frames_inside(int op) const {
  const std::vector<int>& stack = trace_.stacks[trace_.site(op).stack];
  return {stack.begin(),
          std::ranges::find_if(stack, [&](int frame) { return trace_.frames[frame].user; })};
}

// A TensorFlow graph keeps no columns, so there the call must be known by its name.
bool SourceCalls::fits(int op, const Syntax& call) const {
  const std::span<const int> inside = frames_inside(op);
  const bool has_op_name = call.name() == common_name(trace_.site(op).name);
  if (call->kind == Syntax::Kind::Operator) {
    const auto is_operator = [&](int number) {
      const Frame& frame = trace_.frames[number];
      return mentions(frame.file, "operator") || mentions(frame.function, "op_wrapper") ||
             frame.function == "_run_op";
    };
    return has_op_name && (inside.empty() || is_operator(inside.back()));
  }
  if (call->kind != Syntax::Kind::Function ||
      !(call->name.starts_with("tensorflow.") || call->name.starts_with("keras."))) {
    return false;
  }
  return inside.empty() ? has_op_name
                        : call.name() == common_name(trace_.frames[inside.back()].function);
}

// Calls of one name on one line make their nodes in the order in which Python evaluates them.
std::optional<Syntax> SourceCalls::find_by_order(int op, const Frame& frame) {
  std::vector<Syntax> fitting;
  for (const int call : frame.calls) {
    if (fits(op, {frame, call})) {
      fitting.emplace_back(frame, call);
    }
  }
  if (fitting.size() <= 1) {
    return fitting.empty() ? std::nullopt : std::optional(fitting.front());
  }
  std::vector<std::string> labels;
  for (const int other : ops_at(&frame)) {
    const Site& site = trace_.site(other);
    if (site.name == trace_.site(op).name && std::ranges::count(labels, site.label) == 0 &&
        std::ranges::any_of(fitting, [&](const Syntax& call) { return fits(other, call); })) {
      labels.push_back(site.label);
    }
  }
  const size_t order = std::ranges::find(labels, trace_.site(op).label) - labels.begin();
  // In a branch, a lambda or a comprehension, the order of the text need not be that of the calls.
  const auto is_plain = [](const Syntax& call) {
    std::optional<Syntax> outer = call.parent();
    while (outer && (*outer)->kind != Syntax::Kind::Other) {
      outer = outer->parent();
    }
    return !outer || !outer->parent();
  };
  const bool is_clear = labels.size() == fitting.size() && order < labels.size() &&
                        std::ranges::all_of(fitting, is_plain);
  return is_clear ? std::optional(fitting[order]) : std::nullopt;
}

std::optional<Syntax> SourceCalls::find(int op) {
  const auto [entry, is_new] = by_site_.try_emplace(trace_.ops[op].site);
  const Frame* frame = trace_.location(op);
  if (!is_new || frame == nullptr || !frame->user || !frame->statement ||
      !is_written(trace_.site(op))) {
    return entry->second;
  }
  // PyTorch converts a whole model in `_apply`, though `model.half()` reads like a tensor's cast.
  const auto is_layer = [&](int number) {
    const std::string& function = trace_.frames[number].function;
    return function == "forward" || function == "call" || function == "__call__" ||
           function == "_apply";
  };
  if (std::ranges::any_of(frames_inside(op), is_layer)) {
    return std::nullopt;
  }
  if (frame->end == 0) {
    return entry->second =
               trace_.summary.framework == "tensorflow" ? find_by_order(op, *frame) : std::nullopt;
  }
  // Calls that run over several lines may begin at the same place.
  std::vector<int> calls = frame->calls;
  if (calls.size() > 1) {
    std::erase_if(calls, [&](int call) {
      return Syntax(*frame, call).name() != common_name(trace_.site(op).name);
    });
  }
  if (calls.size() == 1) {
    entry->second = Syntax(*frame, calls.front());
  }
  return entry->second;
}

Syntax SourceCalls::of(int op) {
  const std::optional<Syntax> call = op == kNone ? std::nullopt : find(op);
  if (!call) {
    throw NoSafePatch{};
  }
  if ((*call)->kind == Syntax::Kind::Method) {
    patch_only_if(trace_.summary.framework != "tensorflow" && call->argument(0)->name != "self");
  }
  return *call;
}

std::vector<int> SourceCalls::ops_of_call(int op) {
  const Syntax call = of(op);
  std::vector<int> ops = ops_at(&call.frame());
  if (call.frame().end == 0) {
    std::erase_if(ops, [&](int other) { return find(other) != call; });
  }
  // The same call has another frame where Python has copied its code, as for a `finally`.
  for (const Frame& frame : trace_.frames) {
    const bool is_duplicate =
        &frame != &call.frame() && frame.statement == call.frame().statement &&
        (frame.end == 0 || call.frame().end == 0 || frame.calls == call.frame().calls);
    for (const int other : is_duplicate ? ops_at(&frame) : std::vector<int>{}) {
      patch_only_if(find(other) != call);
    }
  }
  return ops;
}

std::vector<int> SourceCalls::one_of_each(const std::vector<int>& runs) {
  std::vector<int> sorted = runs;
  std::ranges::sort(sorted);
  std::vector<int> firsts;
  for (const int op : sorted) {
    if (std::ranges::any_of(firsts, [&](int first) { return of(first) == of(op); })) {
      continue;
    }
    firsts.push_back(op);
    for (const int other : ops_of_call(op)) {
      patch_only_if(trace_.site(other).name != trace_.site(op).name ||
                    std::ranges::binary_search(sorted, other));
    }
  }
  patch_only_if(!firsts.empty());
  return firsts;
}

Syntax SourceCalls::argument(int op, int operand) {
  const Syntax call = of(op);
  const int value = trace_.operands(op)[operand].value;
  for (const int other : ops_of_call(op)) {
    if (trace_.site(other).name != trace_.site(op).name) {
      patch_only_if(other != trace_.producer(value) &&
                    std::ranges::count(trace_.operands(other), value, &View::value) == 0);
    }
  }
  const auto* signature = std::ranges::find(kSignatures, call.name(), &Signature::name);
  size_t position = 0;
  if (signature != kSignatures.end()) {
    patch_only_if(trace_.body(op) != nullptr);
    position = position_in(trace_, op, operand, call, *signature);
  } else if (call.name() == "solve") {
    patch_only_if(operand == 0 && trace_.summary.framework != "jax" &&
                  !call->name.ends_with("torch.triangular_solve"));
  } else {
    const std::vector<Syntax> given = call.positional();
    // Random draws and the kernel's own choices, such as the signs of eigenvectors, are recorded as
    // operands but are not arguments.
    const auto is_argument = [&](const View& view) {
      const Input* input = trace_.is_leaf(view.value) ? input_of(trace_, view.value) : nullptr;
      return input == nullptr || input->role != InputRole::Random;
    };
    patch_only_if(
        operand == 0 && std::ranges::none_of(trace_.operands(op).subspan(1), is_argument) &&
        call->kind != Syntax::Kind::Operator &&
        (given.size() <= 1 || std::all_of(given.begin() + 1, given.end(),
                                          [](const Syntax& next) { return next.is_literal(); })));
  }
  const Syntax found = position == 0 ? input_of(call) : call.argument(position, {"y", "other"});
  const bool is_list = found.code().text.starts_with('[');
  patch_only_if(!found.is_literal() && !(position == 0 && call.is_in_place()) &&
                (!is_list || trace_.summary.framework == "tensorflow"));
  return found;
}

bool SourceCalls::share_caller(int op, int other) const {
  const auto callers = [&](int of_op) {
    return std::span(trace_.stacks[trace_.site(of_op).stack])
        .subspan(frames_inside(of_op).size() + 1);
  };
  return std::ranges::equal(callers(op), callers(other));
}

Syntax side_of(const Syntax& call, size_t side) {
  patch_only_if(call.positional().size() <= 2);
  return side == 0 ? input_of(call) : call.argument(1, {"y", "other", "exponent"});
}

Syntax input_of(const Syntax& call) {
  return call.argument(0, {"x", "input", "a", "A", "logits", "tensor", "input_tensor", "matrix"});
}

std::optional<Syntax> axis_of(const Syntax& call, size_t position) {
  const std::optional<Syntax> axis = call.find(position, {"dim", "axis"});
  // In `ops.mean(x)`, what looks like a method's axis is a function's input.
  patch_only_if(!axis || call->kind != Syntax::Kind::Method || axis->is_literal() ||
                !(*axis)->keyword.empty());
  return axis;
}

}  // namespace nanhunt
