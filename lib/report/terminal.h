// Text on a terminal.
#pragma once

#include <ostream>
#include <string>
#include <string_view>

#include "finding/finding.h"
#include "report/escape.h"

namespace nanhunt {

enum class Tone : uint8_t { Plain, Strong, Bad, Caution, Good, Margin };

// All text passes through here, and is made printable.
class Terminal {
 public:
  Terminal(std::ostream& out, bool color) : out_(out), color_(color) {}

  Terminal& put(std::string_view text, Tone tone = Tone::Plain);
  void line(std::string_view text = "", Tone tone = Tone::Plain);
  void notes(const std::vector<std::string>& sentences);

 private:
  std::ostream& out_;
  bool color_;
  bool line_is_blank_ = true;
};

// As in "aten.div, float32[8, 64], 1 NaN".
std::string op_in_brief(const OpSummary& op);
// As in "op 412  aten.div, float32[8, 64], 1 NaN  train.py:31".
std::string op_row(const OpSummary& op);

}  // namespace nanhunt
