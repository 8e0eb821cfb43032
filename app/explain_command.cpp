#include <algorithm>
#include <iomanip>

#include "causes/causes.h"
#include "options.h"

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

Action set_up_explain(CLI::App& command) {
  struct Options {
    std::string cause;
    OutputOptions output;
  };
  auto options = std::make_shared<Options>();
  command.add_option("CAUSE", options->cause, "A cause's id; without one, the list");
  options->output.add_to(command);

  return [options] {
    std::vector<CausePage> pages;
    if (options->cause.empty()) {
      for (const Cause& cause : all_causes()) {
        pages.push_back(page_for(cause.name));
      }
      std::ranges::sort(pages, {}, &CausePage::id);
    } else {
      pages.push_back(page_for(options->cause));
    }
    const auto as_text = [&](Terminal& out) {
      for (const CausePage& page : pages) {
        if (options->cause.empty()) {
          out.put(cat(std::left, std::setw(26), page.id), Tone::Strong).line(page.summary);
        } else {
          print_page(out, page);
        }
      }
    };
    options->output.write(as_text, [&](std::ostream& out) { write_json(out, pages); });
    return kClean;
  };
}

}  // namespace nanhunt
