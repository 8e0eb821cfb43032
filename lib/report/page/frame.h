// What the pages share: the style, the script and the rules for both, the header, and a line of
// source.
#pragma once

#include <ostream>
#include <string>

#include "report/sentences.h"

namespace nanhunt {

// An element with a class, or with none, around escaped text.
std::string element(const char* tag, const char* style, std::string_view text);

void write_page_start(std::ostream& out, const std::string& title);
void write_header(std::ostream& out, const std::string& job, const std::string& verdict,
                  const std::string& conclusion);
void write_excerpt(std::ostream& out, const SourceExcerpt& excerpt, const SourceRoot& sources);
// `data` is the JSON that the script draws. Without any, the page has no script.
void write_page_end(std::ostream& out, const std::string& version, const std::string& data);

}  // namespace nanhunt
