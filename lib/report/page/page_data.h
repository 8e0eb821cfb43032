#pragma once

#include "finding/finding.h"

namespace nanhunt {

// What the page's scripts draw, as JSON that is safe inside a script element.
std::string page_data(const Report& report);

}  // namespace nanhunt
