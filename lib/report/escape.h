// Keeping text from a trace mere text, in every format.
#pragma once

#include <string>
#include <string_view>

namespace nanhunt {

// One line of valid UTF-8 that can steer neither a terminal nor a CI runner: whatever could
// becomes a visible escape. The next two include this.
std::string printable(std::string_view text);
// For XML and HTML, as content or as a quoted attribute.
std::string markup_text(std::string_view text);
std::string markdown_text(std::string_view text);

// The same care for serialised JSON, whose values stay as they are. It may stand inside a
// script element too.
std::string printable_json(std::string_view json);

std::string replace_all(std::string text, std::string_view from, std::string_view to);
int64_t count_characters(std::string_view text);

}  // namespace nanhunt
