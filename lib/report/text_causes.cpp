#include <iomanip>
#include <sstream>

#include "report/text.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

void print_page(Terminal& out, const CausePage& page) {
  std::istringstream lines(page.text);
  bool in_code = false;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("```")) {
      in_code = !in_code;
    } else if (!in_code && line.starts_with('#')) {
      out.line(line.substr(line.find(' ') + 1), Tone::Strong);
    } else {
      out.line((in_code && !line.empty() ? "    " : "") + line);
    }
  }
}

}  // namespace

void write_text(Terminal& out, const CausePages& pages) {
  for (const CausePage& page : pages.pages) {
    if (pages.is_index) {
      out.put(cat(std::left, std::setw(26), page.id), Tone::Strong).line(page.summary);
    } else {
      print_page(out, page);
    }
  }
}

}  // namespace nanhunt
