#include "blame/origin.h"

#include <algorithm>
#include <set>

#include "finding/wording.h"
#include "graph/chunks.h"

namespace nanhunt {
namespace {

// How many times the usual size a leaf's element must be, since data and weights have long tails.
constexpr double kOutlyingInput = 50;
constexpr double kOutlyingState = 100;
constexpr double kLeastOutlier = 10;
constexpr double kExtreme = 1e4;
// By how much one op must enlarge a value to be its origin.
constexpr double kJump = 1e3;
constexpr double kNoise = 0.1;

// The result of integer arithmetic without its wrapping around.
std::optional<double> exact_integer(Elements& elements, const Element& element) {
  using enum Primitive;
  const Node& node = *elements.node(element);
  const auto arg = [&](size_t index) { return elements.at(elements.arg(element, index)); };
  if (node.primitive == Add || node.primitive == Sub) {
    return arg(0) + (node.primitive == Add ? arg(1) : -arg(1));
  }
  if (node.primitive == Mul || node.primitive == Shl) {
    return arg(0) * (node.primitive == Mul ? arg(1) : std::exp2(arg(1)));
  }
  if (node.primitive == Pow && arg(1) >= 0) {
    return std::pow(arg(0), arg(1));
  }
  if (node.primitive == Convert || node.primitive == Neg || node.primitive == Abs) {
    const double whole = std::trunc(arg(0));
    return node.primitive == Convert ? whole : node.primitive == Neg ? -whole : std::fabs(whole);
  }
  const bool combines = node.primitive == Reduce || node.primitive == Scan;
  const bool sums = node.primitive == Dot || (combines && node.combine == Combine::Sum);
  if (!sums && !(combines && node.combine == Combine::Prod)) {
    return std::nullopt;
  }
  const size_t last = node.args.size() - 1;
  const std::array terms = {elements.arg_tensor(element, 0), elements.arg_tensor(element, last)};
  const std::array from = {elements.sources(element, 0), elements.sources(element, last)};
  double total = sums ? 0 : 1;
  for (size_t i = 0; i < from[0].size(); ++i) {
    const double term = terms[0].at(from[0][i]) * (last == 0 ? 1 : terms[1].at(from[1][i]));
    total = sums ? total + term : total * term;
  }
  return total;
}

double integer_span(DType dtype) {
  return std::exp2(8.0 * static_cast<double>(info(dtype).bytes));
}

double share_of(const Tensor& tensor, const std::function<bool(double)>& test) {
  int64_t count = 0;
  for_each_value(tensor, [&](double value) { count += test(value) ? 1 : 0; });
  return static_cast<double>(count) / static_cast<double>(std::max<int64_t>(tensor.size(), 1));
}

// Of several origins, the one with the more certain evidence wins.
int weight_of(OriginKind kind) {
  constexpr std::array kOrder = {OriginKind::Op,           OriginKind::Setting,
                                 OriginKind::Input,        OriginKind::State,
                                 OriginKind::Rounding,     OriginKind::IntegerOverflow,
                                 OriginKind::Uninitialised};
  return static_cast<int>(std::ranges::find(kOrder, kind) - kOrder.begin());
}

class OriginFinder {
 public:
  explicit OriginFinder(Elements& elements) : elements_(elements), trace_(elements.trace) {}

  OriginSearch run(const WrongElement& start, int most_steps) {
    visits_.push_back({{start}, kNone});
    std::vector<int> pending = {0};
    std::set<decltype(start.element.key())> seen;
    while (!pending.empty()) {
      const int at = pending.back();
      pending.pop_back();
      // Past the wrong values, the walk only checks for a wrapped integer or unwritten memory.
      // Cutting that short does not count as meeting the limit.
      if (std::ssize(seen) >= most_steps) {
        if (visits_[at].contributor.is_wrong) {
          return {std::nullopt, true};
        }
      } else if (seen.insert(visits_[at].contributor.wrong.element.key()).second) {
        visit(at, pending);
      }
    }
    return {std::move(best_), false};
  }

 private:
  struct Visit {
    Contributor contributor;
    int parent = kNone;
    int ordinary_ops = 0;  // How many ops lie between it and the last wrong value.
  };

  // How many ops the walk goes on for after the last wrong value.
  static constexpr int kMostOrdinaryOps = 16;

  void visit(int at, std::vector<int>& pending) {
    const Visit here = visits_[at];
    const WrongElement& wrong = here.contributor.wrong;
    const Element& element = wrong.element;
    if (element.value != kNone && is_unwritten(trace_, element.value)) {
      return offer(OriginKind::Uninitialised, at);
    }
    if (element.is_leaf() || elements_.is(element, Primitive::Constant)) {
      return here.contributor.is_wrong ? visit_source(at) : void();
    }
    const bool has_node = elements_.node(element) != nullptr;
    if (has_node && is_integer(elements_.dtype(element))) {
      const std::optional<double> exact = exact_integer(elements_, element);
      if (exact &&
          std::fabs(*exact - elements_.at(element)) > integer_span(elements_.dtype(element)) / 2) {
        return offer(OriginKind::IntegerOverflow, at, *exact);
      }
    }
    const std::vector<Contributor> contributors =
        has_node ? contributors_of(elements_, wrong) : std::vector<Contributor>{};
    const bool is_noise =
        wrong.kind == WrongElement::Kind::Outside && has_cancelled(elements_, element);
    if (here.contributor.is_wrong && made_wrong_here(wrong, contributors)) {
      offer(OriginKind::Op, at);
    }
    for (const Contributor& contributor : contributors) {
      const bool is_wrong = here.contributor.is_wrong && contributor.is_wrong && !is_noise;
      const bool leaves_op = contributor.wrong.element.place.op != element.place.op;
      const int ordinary_ops = here.ordinary_ops + (!is_wrong && leaves_op ? 1 : 0);
      if (ordinary_ops <= kMostOrdinaryOps) {
        pending.push_back(static_cast<int>(visits_.size()));
        visits_.push_back({{contributor.wrong, is_wrong}, at, ordinary_ops});
      }
    }
  }

  bool made_wrong_here(const WrongElement& wrong, const std::vector<Contributor>& contributors) {
    const double size = std::fabs(elements_.at(wrong.element));
    if (wrong.kind == WrongElement::Kind::Outside) {
      // If many elements lie outside, the program does not keep them in range at all, and the birth
      // itself is the fault.
      const auto is_outside = [&](double value) { return wrong.excess(value) > 0; };
      if (has_cancelled(elements_, wrong.element)) {
        // The replay's rounding error may have the other sign, so judge by the birth's operand.
        return is_far_outside(elements_, visits_.front().contributor.wrong);
      }
      return std::ranges::none_of(contributors, &Contributor::is_wrong) &&
             is_far_outside(elements_, wrong) &&
             share_of(elements_.tensor_or_sample(wrong.element), is_outside) <= 0.25;
    }
    if (wrong.kind == WrongElement::Kind::TooSmall || size < kExtreme) {
      return false;
    }
    return contributors.empty() ||
           std::ranges::any_of(contributors, [&](const Contributor& contributor) {
             const double before = std::fabs(elements_.at(contributor.wrong.element));
             return std::isfinite(before) && size >= kJump * std::max(before, 1.0) &&
                    !(contributor.is_wrong &&
                      contributor.wrong.kind == WrongElement::Kind::TooLarge && before >= kExtreme);
           });
  }

  void visit_source(int at) {
    const WrongElement& wrong = visits_[at].contributor.wrong;
    const Element& element = wrong.element;
    const double value = elements_.at(element);
    if (elements_.is_constant(element)) {
      // A constant that a select fills in is a mask, and an epsilon is meant to be small.
      const double size = std::fabs(value);
      const bool is_extreme =
          wrong.kind == WrongElement::Kind::Outside ||
          (wrong.kind == WrongElement::Kind::TooLarge ? size >= kExtreme : size <= 1 / kExtreme);
      return is_extreme && std::isfinite(value) && !is_fill(at) ? offer(OriginKind::Setting, at)
                                                                : void();
    }
    const Input* input = input_holding(trace_, element);
    if (input != nullptr && input->role == InputRole::Random) {
      return;
    }
    const bool holds_state = input != nullptr && is_state(input->role);
    const DType dtype = elements_.dtype(element);
    // A counter that has just wrapped around is close to the type's lowest value.
    if (holds_state && is_integer(dtype) && value < -integer_span(dtype) / 4) {
      return offer(OriginKind::IntegerOverflow, at, value + integer_span(dtype));
    }
    // Where the batch is not known, a tensor without a name may be data or anything else.
    if ((input != nullptr || has_batch()) && stands_out(wrong, input)) {
      const bool is_data = input != nullptr && input->role == InputRole::Batch;
      offer(is_data       ? OriginKind::Input
            : holds_state ? OriginKind::State
                          : OriginKind::Setting,
            at);
    }
  }

  bool has_batch() const {
    return std::ranges::count(trace_.inputs, InputRole::Batch, &Input::role) > 0;
  }

  // Whether a constant is only copied into place.
  bool is_fill(int at) {
    for (at = visits_[at].parent; at != kNone; at = visits_[at].parent) {
      const Element& element = visits_[at].contributor.wrong.element;
      if (!elements_.is(element, Primitive::Convert) && !elements_.is(element, Primitive::View)) {
        return elements_.copied_from(element).has_value();
      }
    }
    return false;
  }

  bool stands_out(const WrongElement& wrong, const Input* input) {
    const Tensor tensor =
        input == nullptr ? elements_.tensor(wrong.element) : elements_.replay.read(input->view);
    const double value = elements_.at(wrong.element);
    const double size = std::fabs(value);
    const double typical = typical_size(tensor);
    const bool holds_state = input != nullptr && is_state(input->role);
    switch (wrong.kind) {
      case WrongElement::Kind::Outside:
        return wrong.excess(value) >= 0;
      case WrongElement::Kind::TooSmall: {
        // Masks and sparse data are full of zeros, and so is state that has seen no gradient yet.
        const double share = share_of(tensor, [&](double x) { return std::fabs(x) <= size; });
        const bool is_rare = share <= 0.25 && !holds_only_zero_and_one(tensor);
        return size <= std::max(typical, 1.0) / kExtreme &&
               (holds_state ? input->role != InputRole::Optimizer : is_rare || tensor.size() == 1);
      }
      case WrongElement::Kind::TooLarge:
        break;
    }
    const double enough = holds_state ? kOutlyingState : kOutlyingInput;
    return !(size < kExtreme) ||
           (size >= kLeastOutlier && (size >= enough * typical || has_grown(input, tensor)));
  }

  bool has_grown(const Input* input, const Tensor& tensor) const {
    double squares = 0;
    for_each_value(tensor, [&](double value) { squares += value * value; });
    return input != nullptr && std::ranges::any_of(trace_.history, [&](const EarlierStep& step) {
             const auto norm = step.parameter_norms.find(input->name);
             return norm != step.parameter_norms.end() &&
                    std::sqrt(squares) >= kOutlyingInput * std::max(norm->second, 1.0);
           });
  }

  // Keeps the best origin. Of two with the same weight, the later one lies further back, and wins.
  void offer(OriginKind kind, int at, double exact = 0) {
    if (best_ && weight_of(kind) < weight_of(best_->kind)) {
      return;
    }
    best_ = {kind, {}, exact};
    for (; at != kNone; at = visits_[at].parent) {
      best_->elements.push_back(visits_[at].contributor.wrong);
    }
  }

  Elements& elements_;
  const Trace& trace_;
  std::vector<Visit> visits_;
  std::optional<OriginPath> best_;
};

}  // namespace

OriginSearch find_origin(Elements& elements, const WrongElement& start, int most_steps) {
  return OriginFinder(elements).run(start, most_steps);
}

bool is_far_outside(Elements& elements, const WrongElement& wrong) {
  const DType dtype = elements.dtype(wrong.element);
  const double excess = wrong.excess(elements.at(wrong.element));
  if (!is_float(dtype)) {
    return excess > 0;
  }
  std::vector<double> inside = elements.tensor_or_sample(wrong.element).values();
  std::erase_if(inside, [&](double value) { return !(wrong.excess(value) < 0); });
  const double typical =
      typical_size(Tensor::from_values(DType::Float64, {std::ssize(inside)}, inside));
  const double rounding = std::max(4 * info(dtype).epsilon, 1e-3);
  return excess > (typical == 0 ? rounding : kNoise * typical);
}

bool has_cancelled(Elements& elements, const Element& element) {
  const DType dtype = elements.dtype(element);
  if (!is_float(dtype) ||
      !(elements.is(element, Primitive::Add) || elements.is(element, Primitive::Sub))) {
    return false;
  }
  const double term = std::fabs(elements.at(elements.arg(element, 0)));
  return std::fabs(elements.at(element)) < 16 * info(dtype).epsilon * term;
}

const Input* input_holding(const Trace& trace, const Element& element) {
  const Input* first = input_of(trace, element.value);
  // Several inputs may be views of one buffer.
  for (const Input& input : trace.inputs) {
    if (input.view.value == element.value &&
        any(read_through(trace.layout(input.view),
                         only(element.position, trace.values[element.value].size)))) {
      return &input;
    }
  }
  return first;
}

}  // namespace nanhunt
