// A finite element that is wrong, and the elements that made it so.
#pragma once

#include "blame/elements.h"

namespace nanhunt {

struct WrongElement {
  enum class Kind : uint8_t { Outside, TooSmall, TooLarge };

  Element element;
  Kind kind = Kind::Outside;
  // For Outside, where it should be.
  double low = -HUGE_VAL;
  double high = HUGE_VAL;

  WrongElement moved_to(const Element& other) const { return {other, kind, low, high}; }
  // How far a value lies outside; not positive for one inside.
  double excess(double value) const { return std::max(low - value, value - high); }
};

struct Contributor {
  WrongElement wrong;
  // False for an element that contributes, but is not wrong by itself: one of many zeros in a sum.
  bool is_wrong = true;
};

// One step of the walk to the origin. The suspect must have a node.
std::vector<Contributor> contributors_of(Elements& elements, const WrongElement& wrong);

// The comparison that gave a flag its value, seen through logic and copies.
std::optional<Element> comparison_behind(Elements& elements, Element flag);
// The side of an ordering that varies, with the range in which the outcome would be the other.
std::optional<WrongElement> wrong_side_of(Elements& elements, const Element& comparison);

// Whether the element is, or is a constant away from, an exp or a sigmoid that has rounded to its
// limit from a finite argument.
bool has_saturated(Elements& elements, Element element);

// How many times the element exceeds the usual size in its tensor.
double relative_size(Elements& elements, const Element& element);

}  // namespace nanhunt
