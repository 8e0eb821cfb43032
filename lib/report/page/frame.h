// What every page has around its sections: the style, the script and the rules for both.
#pragma once

#include <ostream>
#include <string>

namespace nanhunt {

// An element with a class, or with none, around escaped text.
std::string element(const char* tag, const char* style, std::string_view text);

void write_page_start(std::ostream& out, const std::string& title);
// `data` is the JSON that the script draws. Without any, the page has no script.
void write_page_end(std::ostream& out, const std::string& version, const std::string& data);

}  // namespace nanhunt
