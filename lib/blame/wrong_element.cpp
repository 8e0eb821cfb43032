#include "blame/wrong_element.h"

#include <algorithm>

#include "blame/structure.h"

namespace nanhunt {
namespace {

using Wrong = WrongElement::Kind;
using Contributors = std::vector<Contributor>;

// A value counts as large if it is this many times the usual size in its tensor, or reaches 100.
constexpr double kOutlyingSize = 8;
constexpr double kLargeByItself = 100;
// A constant divisor above this is an ordinary temperature or unit.
constexpr double kLeastScale = 1e-4;

// One term of a sum, or one candidate of a maximum.
struct Term {
  size_t arg = 0;
  int64_t position = 0;
  double value = 0;
};

bool is_sum_or_pick(const Node& node) {
  using enum Primitive;
  const Reads reads = info(node.primitive).reads;
  return node.primitive == Add || node.primitive == Sub || node.primitive == Max ||
         node.primitive == Min || node.primitive == Fold || node.primitive == Scatter ||
         reads == Reads::Prefix || node.primitive == Reduce;
}

class ContributorSearch {
 public:
  ContributorSearch(Elements& elements, const WrongElement& wrong)
      : elements_(elements),
        wrong_(wrong),
        element_(wrong.element),
        node_(*elements.node(element_)),
        value_(elements.at(element_)) {}

  Contributors contributors() {
    if (const std::optional<Element> source = elements_.copied_from(element_)) {
      return {{wrong_.moved_to(behind_replacement(*source))}};
    }
    if (node_.args.empty() || is_complex(elements_.arg_tensor(element_, 0).dtype)) {
      return {};
    }
    if (picks_one(node_)) {
      return of_pick();
    }
    if (is_sum_or_pick(node_)) {
      return of_sum();
    }
    if (sums_products(node_)) {
      return of_sum_of_products();
    }
    if (info(node_.primitive).family != Family::Element) {
      return {};
    }
    if (is(Primitive::Mul) || is(Primitive::Div)) {
      return of_product();
    }
    return of_function();
  }

 private:
  bool is(Primitive primitive) const { return node_.primitive == primitive; }
  bool is(Wrong kind) const { return wrong_.kind == kind; }
  Element arg(size_t index) { return elements_.arg(element_, index); }
  Element element_of(const Term& term) { return elements_.arg(element_, term.arg, term.position); }

  Contributor large(const Element& element) {
    const double size = std::fabs(elements_.at(element));
    return {{element, Wrong::TooLarge},
            !(size < kLargeByItself) || relative_size(elements_, element) >= kOutlyingSize};
  }
  static Contributor small(const Element& element) { return {{element, Wrong::TooSmall}}; }
  static Contributor outside(const Element& element, double one_end, double other_end) {
    return {{element, Wrong::Outside, std::min(one_end, other_end), std::max(one_end, other_end)}};
  }
  static Contributor contributing(Contributor contributor) { return {contributor.wrong, false}; }

  // A constant that replaces NaN or Inf, as in nan_to_num, only hides the fault. Follow what it
  // replaced.
  Element behind_replacement(const Element& chosen) {
    if (!is(Primitive::Select) || !elements_.is_constant(chosen)) {
      return chosen;
    }
    const Element other = arg(elements_.at(arg(0)) != 0 ? 2 : 1);
    return std::isfinite(elements_.at(other)) || elements_.is_constant(other) ? chosen : other;
  }

  std::vector<Term> terms() {
    std::vector<Term> all;
    const size_t count = is(Primitive::Scatter) ? node_.first_index() : node_.args.size();
    for (size_t index = 0; index < count; ++index) {
      const Tensor tensor = elements_.arg_tensor(element_, index);
      const double sign = is(Primitive::Sub) && index == 1 ? -1 : 1;
      for (const int64_t position : elements_.sources(element_, index)) {
        all.push_back({index, position, sign * tensor.at(position)});
      }
    }
    return all;
  }

  // Of two arguments, the one that is a constant while the other is not.
  std::optional<size_t> constant_side() {
    if (node_.args.size() != 2 || info(node_.primitive).family != Family::Element) {
      return std::nullopt;
    }
    const bool second = elements_.is_constant(arg(1));
    return second == elements_.is_constant(arg(0)) ? std::nullopt
                                                   : std::optional<size_t>(second ? 1 : 0);
  }

  Contributors of_pick() {
    // For a clamp, follow its input, which may have been further out still.
    if (const std::optional<size_t> bound = constant_side()) {
      const double other = elements_.at(arg(1 - *bound));
      const bool was_as_wrong = is(Wrong::Outside)    ? wrong_.excess(other) >= 0
                                : is(Wrong::TooLarge) ? !(std::fabs(other) < std::fabs(value_))
                                                      : std::fabs(other) <= std::fabs(value_);
      return {{wrong_.moved_to(arg(1 - *bound)), was_as_wrong}};
    }
    const std::vector<Term> all = terms();
    const auto chosen = std::ranges::find(all, value_, &Term::value);
    if (chosen == all.end()) {
      return {};
    }
    return {{wrong_.moved_to(element_of(*chosen)), !is(Wrong::TooSmall)}};
  }

  Contributors of_sum() {
    const std::vector<Term> all = terms();
    if (all.empty()) {
      return {};
    }
    const auto by_size = [](const Term& term) { return std::fabs(term.value); };
    if (is(Wrong::TooLarge)) {
      return {large(element_of(*std::ranges::max_element(all, {}, by_size)))};
    }
    if (const std::optional<size_t> constant = constant_side()) {
      const Term& varying = all[1 - *constant];
      const double shift = all[*constant].value;
      if (is(Wrong::TooSmall)) {
        // Beside an epsilon, the other term was small itself. A larger constant has cancelled it.
        return {{small(element_of(varying)).wrong, std::fabs(varying.value) <= std::fabs(value_)}};
      }
      const double sign = is(Primitive::Sub) && varying.arg == 1 ? -1 : 1;
      return {
          outside(element_of(varying), sign * (wrong_.low - shift), sign * (wrong_.high - shift))};
    }
    if (is(Wrong::TooSmall)) {
      return {{small(element_of(all.front())).wrong, all.size() == 1},
              contributing(small(element_of(all.back())))};
    }
    const bool too_low = value_ <= wrong_.low;
    const Term& worst = too_low ? *std::ranges::min_element(all, {}, &Term::value)
                                : *std::ranges::max_element(all, {}, &Term::value);
    return {unusual(element_of(worst))};
  }

  // An element that may be wrong by its size, or by a sign that few in its tensor have.
  Contributor unusual(const Element& element) {
    const double value = elements_.at(element);
    if (value >= 0 || relative_size(elements_, element) >= kOutlyingSize) {
      return {large(element).wrong, relative_size(elements_, element) >= kOutlyingSize};
    }
    const std::vector<double> all = elements_.tensor_or_sample(element).values();
    const int64_t negative = std::ranges::count_if(all, [](double other) { return other < 0; });
    return {outside(element, 0, HUGE_VAL).wrong, 4 * negative <= std::ssize(all)};
  }

  Contributor larger_factor(const Element& first, const Element& second) {
    const auto rank = [&](const Element& factor) {
      const double size = std::fabs(elements_.at(factor));
      return std::isfinite(size) ? std::max(size, 1.0) * relative_size(elements_, factor)
                                 : HUGE_VAL;
    };
    return large(rank(first) >= rank(second) ? first : second);
  }

  Contributors of_product() {
    const Element first = arg(0);
    const Element second = arg(1);
    const double a = elements_.at(first);
    const double b = elements_.at(second);
    const bool divides = is(Primitive::Div);
    if (is(Wrong::TooLarge)) {
      if (divides) {
        const bool only_scales = elements_.is_constant(second) && std::fabs(b) > kLeastScale;
        return {only_scales || std::fabs(a * b) >= 1 ? large(first) : small(second)};
      }
      return {larger_factor(first, second)};
    }
    if (is(Wrong::TooSmall)) {
      if (divides) {
        return {std::fabs(a * b) <= 1 ? small(first) : large(second)};
      }
      return {small(std::fabs(a) <= std::fabs(b) ? first : second)};
    }
    const std::optional<size_t> constant = constant_side();
    if (constant && (!divides || *constant == 1) && (*constant == 0 ? a : b) != 0) {
      const double factor = *constant == 0 ? 1 / a : divides ? b : 1 / b;
      return {outside(arg(1 - *constant), wrong_.low * factor, wrong_.high * factor)};
    }
    if (value_ < 0 && wrong_.low >= 0) {
      return {outside(a < 0 ? first : second, 0, HUGE_VAL)};
    }
    return {divides ? unusual(first) : unusual(larger_factor(first, second).wrong.element)};
  }

  Contributors of_sum_of_products() {
    const std::array<Tensor, 2> factors = {elements_.arg_tensor(element_, 0),
                                           elements_.arg_tensor(element_, 1)};
    const std::array from = {elements_.sources(element_, 0), elements_.sources(element_, 1)};
    if (from[0].empty() || from[1].empty()) {
      return {};
    }
    // A convolution's window is not known by element, so each side gives its largest.
    std::array<size_t, 2> best = {0, 0};
    for (size_t side = 0; side < 2; ++side) {
      double largest = -1;
      for (size_t i = 0; i < from[side].size(); ++i) {
        const double partner = is(Primitive::Dot) ? factors[1 - side].at(from[1 - side][i]) : 1;
        if (const double size = std::fabs(factors[side].at(from[side][i]) * partner);
            size > largest) {
          largest = size;
          best[side] = i;
        }
      }
    }
    const Element first = elements_.arg(element_, 0, from[0][best[0]]);
    const Element second = elements_.arg(element_, 1, from[1][best[1]]);
    if (is(Wrong::TooSmall)) {
      return {contributing(small(elements_.at(first) == 0 ? first : second))};
    }
    const Contributor factor = larger_factor(first, second);
    const bool explains =
        is(Wrong::TooLarge) || relative_size(elements_, element_) >= kOutlyingSize;
    return {explains ? factor : contributing(factor)};
  }

  Contributors of_function() {
    using enum Primitive;
    const Element x = arg(0);
    if (is(Neg)) {
      return {is(Wrong::Outside) ? outside(x, -wrong_.high, -wrong_.low)
                                 : Contributor{wrong_.moved_to(x)}};
    }
    if (is(Floor) || is(Ceil) || is(Trunc) || is(Round)) {
      return {{wrong_.moved_to(x), !is(Wrong::TooSmall)}};
    }
    const double exponent = is(Pow) ? elements_.at(arg(1)) : is(Rsqrt) ? -1 : 1;
    if (is(Pow) && elements_.is_constant(x) && !elements_.is_constant(arg(1))) {
      return {large(arg(1))};
    }
    const bool keeps_order = is(Pow) || is(Rsqrt) || is(Sqrt) || is(Cbrt) || is(Abs);
    if (keeps_order && is(Wrong::Outside)) {
      if (value_ < wrong_.high || exponent <= 0 || wrong_.high < 0) {
        return {contributing(unusual(x))};
      }
      const double limit = std::pow(wrong_.high, is(Sqrt) ? 2 : is(Cbrt) ? 3 : 1 / exponent);
      return {outside(x, -limit, limit)};
    }
    if (keeps_order) {
      return {is(Wrong::TooLarge) == (exponent > 0) ? large(x) : small(x)};
    }
    if (is(Log) && value_ < 0 && !is(Wrong::TooSmall)) {
      return {{small(x).wrong, is(Wrong::TooLarge)}};
    }
    // An exponential overflows or vanishes, and a sigmoid saturates, for a large argument.
    return is_inexact(elements_.dtype(x)) && node_.args.size() == 1 ? Contributors{large(x)}
                                                                    : Contributors{};
  }

  Elements& elements_;
  const WrongElement& wrong_;
  const Element& element_;
  const Node& node_;
  double value_;
};

bool is_ordering(Primitive primitive) {
  using enum Primitive;
  return primitive == Lt || primitive == Le || primitive == Gt || primitive == Ge;
}

}  // namespace

double relative_size(Elements& elements, const Element& element) {
  const double typical = typical_size(elements.tensor_or_sample(element));
  return typical == 0 ? 1 : std::fabs(elements.at(element)) / typical;
}

std::vector<Contributor> contributors_of(Elements& elements, const WrongElement& wrong) {
  return ContributorSearch(elements, wrong).contributors();
}

bool has_saturated(Elements& elements, Element element) {
  using enum Primitive;
  while (true) {
    element = elements.behind_copies(element);
    if (const Node* node = elements.node(element); node != nullptr && can_saturate(*node)) {
      return std::isfinite(elements.at(elements.arg(element, 0)));
    }
    const bool is_binary = elements.is(element, Add) || elements.is(element, Sub) ||
                           elements.is(element, Mul) || elements.is(element, Div);
    if (!is_binary && !elements.is(element, Neg)) {
      return false;
    }
    const bool is_second = is_binary && elements.is_constant(elements.arg(element, 0));
    if (is_binary && !is_second && !elements.is(element, Div) &&
        !elements.is_constant(elements.arg(element, 1))) {
      return false;
    }
    element = elements.arg(element, is_second ? 1 : 0);
  }
}

std::optional<Element> comparison_behind(Elements& elements, Element flag) {
  while (true) {
    flag = elements.behind_copies(flag);
    const Node* node = elements.node(flag);
    if (node == nullptr || node->args.empty() || elements.dtype(flag) != DType::Bool) {
      return std::nullopt;
    }
    if (elements.arg_tensor(flag, 0).dtype != DType::Bool) {
      // A `cond` may compare its branch's number, which is a converted flag.
      const bool may_be_flag = elements.is(flag, Primitive::Eq) || elements.is(flag, Primitive::Ne);
      const Element number = may_be_flag ? elements.behind_copies(elements.arg(flag, 0)) : flag;
      if (!may_be_flag || elements.dtype(number) != DType::Bool) {
        return flag;
      }
      flag = number;
      continue;
    }
    // `all` is false, and `any` true, because of an argument that is so.
    const double wanted =
        node->primitive == Primitive::Not ? 1 - elements.at(flag) : elements.at(flag);
    std::optional<Element> next;
    for (size_t arg = 0; arg < node->args.size() && !next; ++arg) {
      const Tensor flags = elements.arg_tensor(flag, arg);
      const std::vector<int64_t> from = elements.sources(flag, arg);
      // If all elements together decide, as for an `all` that is true, no single one is to blame.
      if (node->primitive == Primitive::Reduce && from.size() > 1 &&
          (wanted != 0) == (node->combine == Combine::Min || node->combine == Combine::Prod)) {
        return std::nullopt;
      }
      const auto same = std::ranges::find(from, wanted, [&](int64_t at) { return flags.at(at); });
      if (same != from.end()) {
        next = elements.arg(flag, arg, *same);
      }
    }
    if (!next) {
      return std::nullopt;
    }
    flag = *next;
  }
}

std::optional<WrongElement> wrong_side_of(Elements& elements, const Element& comparison) {
  using enum Primitive;
  const Primitive primitive = elements.node(comparison)->primitive;
  if (!is_ordering(primitive)) {
    return std::nullopt;
  }
  const std::array sides = {elements.arg(comparison, 0), elements.arg(comparison, 1)};
  const std::vector<bool> from_batch = computed_from(elements.trace, InputRole::Batch);
  const auto rank = [&](const Element& side) {
    const Element source = elements.behind_copies(side);
    const Place& place = source.place;
    const int64_t size =
        place.block == kNone
            ? elements.tensor(source).size()
            : element_count(elements.replay.body(place.op)->type(place.slot).shape);
    return std::tuple(!elements.is_constant(side), source.is_leaf() && from_batch[source.value],
                      size);
  };
  const size_t varies = rank(sides[1]) > rank(sides[0]) ? 1 : 0;
  const bool first_is_less = (primitive == Lt || primitive == Le) == (elements.at(comparison) != 0);
  WrongElement wrong{sides[varies]};
  (first_is_less == (varies == 0) ? wrong.low : wrong.high) = elements.at(sides[1 - varies]);
  return std::isfinite(elements.at(sides[0]) - elements.at(sides[1])) ? std::optional(wrong)
                                                                      : std::nullopt;
}

}  // namespace nanhunt
