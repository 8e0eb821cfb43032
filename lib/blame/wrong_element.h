// A finite element that is wrong, and the elements that made it so.
#pragma once

#include "blame/elements.h"

namespace nanhunt {

struct WrongElement {
  enum class Kind : uint8_t { Outside, TooSmall, TooLarge };

  Element element;
  Kind kind = Kind::Outside;
  // For the kind Outside, the range that it should be in.
  double low = -HUGE_VAL;
  double high = HUGE_VAL;

  WrongElement moved_to(const Element& other) const { return {other, kind, low, high}; }
  // How far a value lies outside; not positive for one inside.
  double excess(double value) const { return std::max(low - value, value - high); }
};

// An element of an argument, with the way in which it would have to be wrong.
struct Contributor {
  WrongElement wrong;
  // False if it is not wrong by itself, as one of many zeros in a sum is not.
  bool is_wrong = true;
};

// One step of the walk to the origin: the elements of its arguments that made an element wrong. For
// a product that is too large, that is the larger factor. The element must have a node.
std::vector<Contributor> contributors_of(Elements& elements, const WrongElement& wrong);

// The comparison that gave a flag its value, seen through logic and copies.
std::optional<Element> comparison_behind(Elements& elements, Element flag);
// For <, <=, > or >=: the side that varies, with the range that would give the other outcome.
std::optional<WrongElement> wrong_side_of(Elements& elements, const Element& comparison);

// Whether the element is an exp, a sigmoid or the like that has rounded to its limit from a finite
// argument, or is computed from one and constants, as 1 - sigmoid(x) is.
bool has_saturated(Elements& elements, Element element);

// How many times the element exceeds the usual size in its tensor.
double relative_size(Elements& elements, const Element& element);

}  // namespace nanhunt
