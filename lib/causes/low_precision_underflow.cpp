#include <algorithm>
#include <set>

#include "blame/zeros.h"
#include "causes/rules.h"
#include "causes/wider.h"

namespace nanhunt::rules {
namespace {

constexpr size_t kRoundingOps = 6;

DType narrowest_type(const Trace& trace, int op) {
  DType narrowest = DType::Float64;
  for (const View& operand : trace.operands(op)) {
    if (const DType dtype = trace.type(operand).dtype;
        is_float(dtype) && info(dtype).bytes < info(narrowest).bytes) {
      narrowest = dtype;
    }
  }
  return narrowest;
}

// The nearest ops that rounded what `op` reads to a narrow type.
std::vector<int> rounding_ops_before(const Trace& trace, int op) {
  std::vector<int> ops = {op};
  for (size_t next = 0; next < ops.size() && ops.size() <= kRoundingOps; ++next) {
    for (const View& operand : trace.operands(ops[next])) {
      const int producer = trace.producer(operand.value);
      if (producer != kNone && is_narrow_float(trace.type(operand).dtype) &&
          std::ranges::count(ops, producer) == 0) {
        ops.push_back(producer);
      }
    }
  }
  return {ops.rbegin(), ops.rend() - 1};
}

bool is_narrow_underflow(Replay& replay, const ZeroOrigin& origin) {
  using enum Primitive;
  BodyValues values(replay, origin.place.op);
  const int slot = origin.place.slot;
  const Node& node = values.body().node(slot);
  // A difference may be taken in float32, of operands that were rounded before.
  const bool cancels = node.primitive == Add || node.primitive == Sub;
  if (!is_narrow_float(cancels ? narrowest_type(replay.trace(), origin.place.op)
                               : values.body().type(slot).dtype)) {
    return false;
  }
  switch (node.primitive) {
    case Constant:
      return node.value != 0.0;
    case Convert:
    case Exp:
    case Logistic: {
      const double source = values.arg(slot, 0).at(origin.position);
      return source != 0 && std::isfinite(source);
    }
    case Add:
    case Sub:
    case Mul:
    case Div:
    case Pow:
    case Dot:
      return true;
    default:
      return false;
  }
}

// The ops that lead from `first` to `last`, both included.
std::vector<int> ops_between(const Trace& trace, int first, int last) {
  std::set<int> after = {first};
  for (int op = first + 1; op <= last; ++op) {
    trace.for_each_read(op, [&](int value) {
      if (after.contains(trace.producer(value))) {
        after.insert(op);
      }
    });
  }
  std::set<int> between = {last};
  for (int op = last; op > first; --op) {
    trace.for_each_read(op, [&](int value) {
      if (between.contains(op) && after.contains(trace.producer(value))) {
        between.insert(trace.producer(value));
      }
    });
  }
  return {between.begin(), between.end()};
}

std::optional<double> lost_epsilon(const Body& body, const DTypeInfo& type) {
  for (const Node& node : body.nodes()) {
    if (node.primitive == Primitive::Constant && node.value.real() > 0 &&
        node.value.real() < type.smallest) {
      return node.value.real();
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Explanation> low_precision_underflow(Scene& scene) {
  const std::optional<size_t> zero = scene.zero_at_pole();
  if (!zero) {
    return std::nullopt;
  }
  const std::vector<ZeroOrigin> origins =
      origins_of_zero(scene.replay, scene.arg_place(*zero), scene.arg_position(*zero));
  const auto origin = std::ranges::find_if(origins, [&](const ZeroOrigin& candidate) {
    return is_narrow_underflow(scene.replay, candidate);
  });
  if (origin == origins.end()) {
    return std::nullopt;
  }
  BodyValues values(scene.replay, origin->place.op);
  const Primitive made_by = values.body().node(origin->place.slot).primitive;
  const bool cancels = made_by == Primitive::Add || made_by == Primitive::Sub;
  std::vector<int> between = ops_between(scene.trace, origin->place.op, scene.op);
  if (cancels && scene.in_gradient()) {
    return std::nullopt;  // The derivative has the same pole in float32, only a little further on.
  }
  if (cancels) {
    const std::vector<int> earlier = rounding_ops_before(scene.trace, origin->place.op);
    between.insert(between.begin(), earlier.begin(), earlier.end());
  }
  const std::optional<double> wide = result_in_float32(scene, between);
  if (!wide || !std::isfinite(*wide)) {
    return std::nullopt;
  }

  const DType dtype = cancels ? narrowest_type(scene.trace, origin->place.op)
                              : values.body().type(origin->place.slot).dtype;
  const DTypeInfo& type = info(dtype);
  const std::string rounded =
      expression_at(values, origin->place.slot, origin->position) +
      (cancels ? " is 0 only because its terms were rounded" : " rounds to 0");
  Explanation explanation{
      .headline = cat("a small value rounds to 0 in ", type.name),
      .label = scene.what_happened(),
      .advice = cancels ? cat("Near 1, ", type.name, " has steps of ", number(type.epsilon),
                              ": take this difference, and what leads to it, in float32")
                        : cat("The smallest positive ", type.name, " is ", number(type.smallest),
                              ": use a larger epsilon, or float32 here"),
      .notes = {cat("the zero comes from ", op_and_place(scene.trace, origin->place.op), ", where ",
                    rounded)},
      .details = {{"smallest", type.smallest}}};
  scene.relate(explanation.related, "underflow", origin->place.op, rounded);
  if (const std::optional<double> epsilon = lost_epsilon(values.body(), type)) {
    const double larger = epsilon_for(dtype);
    const auto is_epsilon = [epsilon](const Node& node) {
      return node.primitive == Primitive::Constant && node.value == *epsilon;
    };
    explanation.repairs.push_back(
        {cat("Raise the epsilon from ", number(*epsilon), " to ", number(larger)),
         [&trace = scene.trace, op = origin->place.op, is_epsilon, larger](Editor& editor) {
           const std::vector<int> runs = runs_of_call(trace, op);
           const SlotChange raise = clamped_to(larger, INFINITY);
           return editor.change_nodes(runs, is_epsilon, raise) &&
                  editor.change_nodes(gradient_ops_of(trace, runs), is_epsilon, raise);
         }});
  }
  add_widening(explanation.repairs, scene, between);
  return explanation;
}

}  // namespace nanhunt::rules
