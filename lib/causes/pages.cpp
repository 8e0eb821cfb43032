#include "causes/pages.h"

#include <algorithm>
#include <sstream>

#include "causes/causes.h"

namespace nanhunt {

// A page's first line is its title, and its third is a summary.
CausePage page_for(std::string_view id) {
  CausePage page{std::string(id), "", std::string(page_of(id))};
  require(!page.text.empty(), "there is no cause '", id, "'; `nanhunt explain` lists them");
  std::istringstream lines(page.text);
  for (int line = 0; line < 3; ++line) {
    std::getline(lines, page.summary);
  }
  return page;
}

CausePages explain_causes(std::string_view id) {
  if (!id.empty()) {
    return {{page_for(id)}};
  }
  CausePages index{{}, true};
  for (const Cause& cause : all_causes()) {
    index.pages.push_back(page_for(cause.name));
  }
  std::ranges::sort(index.pages, {}, &CausePage::id);
  return index;
}

}  // namespace nanhunt
