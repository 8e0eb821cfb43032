// How traces spell the choices among a node's attributes, in the order of their enums.
#pragma once

#include <array>
#include <string_view>

namespace nanhunt {

inline constexpr std::array<std::string_view, 6> kCombineNames = {"set", "sum", "prod",
                                                                  "max", "min", "logsumexp"};
inline constexpr std::array<std::string_view, 4> kOutOfRangeNames = {"raise", "clamp", "fill",
                                                                     "drop"};

}  // namespace nanhunt
