#include "report/terminal.h"

#include "finding/wording.h"

namespace nanhunt {

Terminal& Terminal::put(std::string_view text, Tone tone) {
  constexpr std::array<const char*, 6> kCodes = {"0", "1", "1;31", "1;33", "1;32", "1;34"};
  std::string safe = printable(text);
  const size_t first = safe.find_first_not_of(' ');
  if (first != std::string::npos) {
    // A CI runner takes a line that starts with "::" for a command.
    if (line_is_blank_ && tone != Tone::Margin && safe[first] == ':') {
      safe.replace(first, 1, "\\x3a");
    }
    line_is_blank_ = false;
  }
  if (color_ && tone != Tone::Plain) {
    out_ << "\x1b[" << kCodes[static_cast<size_t>(tone)] << 'm' << safe << "\x1b[0m";
  } else {
    out_ << safe;
  }
  return *this;
}

void Terminal::line(std::string_view text, Tone tone) {
  put(text, tone);
  out_ << '\n';
  line_is_blank_ = true;
}

void Terminal::notes(const std::vector<std::string>& sentences) {
  for (const std::string& sentence : sentences) {
    put("note", Tone::Strong).line(": " + sentence);
  }
}

std::string op_in_brief(const OpSummary& op) {
  std::string text = op.name;
  if (!op.label.empty()) {
    text += " `" + op.label + "`";
  }
  if (op.type) {
    text += ", " + to_string(*op.type);
  }
  return text + (op.counts.bad() > 0 ? ", " + to_string(op.counts) : "");
}

std::string op_row(const OpSummary& op) {
  return cat("op ", op.index, "  ", op_in_brief(op), "  ", name_in(kPhaseNames, op.phase),
             op.location ? "  " + short_location(*op.location) : "",
             op.scope.empty() ? "" : "  " + op.scope);
}

}  // namespace nanhunt
