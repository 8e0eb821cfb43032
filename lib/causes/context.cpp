#include "causes/context.h"

#include <algorithm>

namespace nanhunt {
namespace {

const char* infix_of(Primitive primitive) {
  using enum Primitive;
  switch (primitive) {
    case Add:
      return " + ";
    case Sub:
      return " - ";
    case Mul:
      return " × ";
    case Div:
      return " / ";
    case Rem:
      return " % ";
    case Pow:
      return " ** ";
    default:
      return nullptr;
  }
}

std::string in_words(const Node& node) {
  if (sums_products(node)) {
    return "a sum of products";
  }
  if (node.primitive == Primitive::Reduce || node.primitive == Primitive::Scan ||
      node.primitive == Primitive::Scatter) {
    return node.combine == Combine::Prod ? "a product" : "a sum";
  }
  return cat("a result of ", info(node.primitive).name);
}

// The node that does the op's work: the last one that is more than a view or a conversion.
int main_slot(const Body& body) {
  int slot = body.outputs().front();
  while (!body.is_input(slot) && (body.node(slot).primitive == Primitive::View ||
                                  body.node(slot).primitive == Primitive::Convert)) {
    slot = body.node(slot).args[0];
  }
  return slot;
}

}  // namespace

std::string expression_at(BodyValues& values, int slot, int64_t position) {
  const Node& node = values.body().node(slot);
  const std::string_view dtype = info(values.body().type(slot).dtype).name;
  if (node.primitive == Primitive::Constant) {
    return cat("the constant ", number(node.value), " in ", dtype);
  }
  if (info(node.primitive).family != Family::Element) {
    return in_words(node);
  }
  std::vector<std::string> args;
  for (size_t arg = 0; arg < node.args.size(); ++arg) {
    args.push_back(number(values.aligned_arg(slot, arg).complex_at(position)));
  }
  if (node.primitive == Primitive::Convert) {
    return cat(args[0], " in ", dtype);
  }
  if (const char* infix = infix_of(node.primitive)) {
    const auto guarded = [](const std::string& text) {
      return text.starts_with('-') ? "(" + text + ")" : text;
    };
    return (node.primitive == Primitive::Pow ? guarded(args[0]) : args[0]) + infix +
           guarded(args[1]);
  }
  std::string text = cat(info(node.primitive).name, "(", args[0]);
  for (size_t arg = 1; arg < args.size(); ++arg) {
    text += ", " + args[arg];
  }
  return text + ")";
}

RuleContext::RuleContext(Replay& on, const Trail& whole_trail, const Event& at)
    : replay(on),
      trace(on.trace()),
      trail(whole_trail),
      event(at),
      op(at.place.op),
      position(any(at.marks) ? first_marked(at.marks) : 0) {
  if (op != kNone && trace.body(op) != nullptr) {
    values_.emplace(replay, event.place);
  }
}

bool RuleContext::in_gradient() const {
  return op != kNone && site().phase == Phase::Backward;
}

const Node* RuleContext::node() const {
  if (!values_ || event.place.slot == kNone || values_->body().is_input(event.place.slot)) {
    return nullptr;
  }
  return &values_->body().node(event.place.slot);
}

bool RuleContext::is_birth_at(std::initializer_list<Primitive> primitives) const {
  return is_birth() && std::ranges::count(primitives, node()->primitive) > 0;
}

std::complex<double> RuleContext::arg(size_t index) {
  return values().aligned_arg(event.place.slot, index).complex_at(position);
}

int64_t RuleContext::arg_position(size_t index) const {
  const Body& body = values_->body();
  return Layout::row_major(body.type(node()->args[index]).shape)
      .broadcast_to(body.type(event.place.slot).shape)
      .locate(position);
}

int RuleContext::operand_of_arg(size_t index) const {
  const int operand = operand_behind(values_->body(), node()->args[index]);
  return operand < trace.ops[op].operand_count ? operand : kNone;
}

std::optional<size_t> RuleContext::zero_at_pole() {
  const std::optional<size_t> pole = is_birth() ? maths().pole : std::nullopt;
  const bool has_pole = pole && (!is(Primitive::Pow) || arg(1).real() < 0);
  return has_pole && arg(*pole) == 0.0 ? pole : std::nullopt;
}

bool RuleContext::left_domain() {
  if (!is_birth() || !maths().is_bounded() || zero_at_pole()) {
    return false;
  }
  // Below 0, a power with a whole exponent is defined, and can only overflow.
  return is(Primitive::Pow) ? classify(result()) == kNan
                            : arg(0).real() <= maths().low || arg(0).real() >= maths().high;
}

bool RuleContext::overflowed() {
  if (!is_birth()) {
    return false;
  }
  switch (maths().overflow) {
    case Overflow::Arithmetic:
    case Overflow::Exponential:
      return true;
    case Overflow::BySumOrProduct:
      return node()->combine == Combine::Sum || node()->combine == Combine::Prod;
    case Overflow::OffPole:
      return !zero_at_pole() && !left_domain() && classify(result()) != kNan;
    case Overflow::Never:
      break;
  }
  return is(Primitive::Constant) && classify(node()->value) == kFinite;
}

std::optional<WrongElement> RuleContext::wrong_element() {
  if (const std::optional<size_t> pole = zero_at_pole()) {
    return WrongElement{Elements(replay).of(arg_place(*pole), arg_position(*pole)),
                        WrongElement::Kind::TooSmall};
  }
  if (left_domain()) {
    return WrongElement{Elements(replay).of(arg_place(0), arg_position(0)),
                        WrongElement::Kind::Outside, maths().low, maths().high};
  }
  return overflowed()
             ? std::optional(WrongElement{{event.place, position}, WrongElement::Kind::TooLarge})
             : std::nullopt;
}

std::string RuleContext::what_happened() {
  if (node() == nullptr) {
    return "";
  }
  return cat(expression_at(values(), event.place.slot, position), " is ", number(result()));
}

std::optional<RuleContext::ForwardValue> RuleContext::forward_value() {
  const int forward = written_op();
  if (forward == op || node() == nullptr || trace.body(forward) == nullptr ||
      trace.results(forward).empty()) {
    return std::nullopt;
  }
  const Body& body = *replay.body(forward);
  const int slot = main_slot(body);
  if (body.is_input(slot) ||
      body.type(slot).shape != replay.body(op)->type(event.place.slot).shape ||
      info(body.node(slot).primitive).family != Family::Element) {
    return std::nullopt;
  }
  const Element element =
      Elements(replay).in_block({forward, slot}, whole_position(replay, event.place, position));
  BodyValues inside(replay, element.place);
  return ForwardValue{expression_at(inside, slot, element.position),
                      inside.at(slot).at(element.position)};
}

const char* RuleContext::where_function() const {
  const std::string& framework = trace.summary.framework;
  return framework == "pytorch"      ? "torch.where"
         : framework == "tensorflow" ? "tf.where"
         : framework == "jax"        ? "jnp.where"
                                     : "where";
}

void RuleContext::relate(std::vector<Related>& related, const std::string& role, int other,
                         const std::string& label) const {
  if (const std::optional<Frame> place =
          other == kNone ? std::nullopt : trace.full_location(other)) {
    related.push_back({role, *place, label});
  }
}

}  // namespace nanhunt
