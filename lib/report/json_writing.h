// What the formats that are made of JSON share.
#pragma once

#include <cmath>
#include <nlohmann/json.hpp>

#include "report/escape.h"

namespace nanhunt {

using Json = nlohmann::ordered_json;

inline constexpr int kReportVersion = 1;

inline Json json_number(double value) {
  if (std::isnan(value)) {
    return "nan";
  }
  if (std::isinf(value)) {
    return value > 0 ? "inf" : "-inf";
  }
  if (value == std::round(value) && std::fabs(value) < 0x1p53) {
    return static_cast<int64_t>(value);
  }
  return value;
}

inline Json or_null(const std::string& text) {
  return text.empty() ? Json() : Json(text);
}

// With an `indent` of -1, on one line.
inline std::string dump_json(const Json& json, int indent) {
  // A path on the command line need not be UTF-8.
  return printable_json(json.dump(indent, ' ', false, Json::error_handler_t::replace));
}

}  // namespace nanhunt
