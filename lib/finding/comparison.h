// What a second device says about a step.
#pragma once

#include "finding/finding.h"

namespace nanhunt {

// Why two devices differ.
enum class MismatchKind : uint8_t { Rounding, Kernel, Hardware };
inline constexpr std::array<std::string_view, 3> kMismatchKindNames = {"rounding", "kernel",
                                                                       "hardware"};

struct Difference {
  OpSummary op;
  // Whether one result is NaN, +Inf, -Inf or an error where the other is not.
  bool in_class = false;
  MismatchKind reason = MismatchKind::Rounding;
  std::string suspect;  // The device at fault, if that can be told.
  std::string message;
};

struct Comparison {
  std::string device;
  std::optional<double> loss;
  std::string symptom;  // Of that device's own replay; empty if there is none.
  int ops_compared = 0;
  int difference_total = 0;
  std::vector<Difference> differences;  // The first of them.
  // The first that rounding does not explain.
  std::optional<Difference> first_fault;
};

}  // namespace nanhunt
