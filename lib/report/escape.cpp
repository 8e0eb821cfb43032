#include "report/escape.h"

#include <algorithm>
#include <array>
#include <iomanip>

#include "tensor/error.h"

namespace nanhunt {
namespace {

struct Character {
  char32_t code = 0;
  size_t bytes = 1;
  bool valid = true;  // Else `code` is a stray byte.
};

Character first_character(std::string_view text) {
  constexpr std::array<char32_t, 5> kLowest = {0, 0, 0x80, 0x800, 0x10000};
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) {
    return {lead};
  }
  const Character stray{lead, 1, false};
  const size_t bytes = lead >= 0xF0 ? 4 : (lead >= 0xE0 ? 3 : 2);
  if (lead < 0xC0 || lead > 0xF4 || bytes > text.size()) {
    return stray;
  }
  char32_t code = lead & (0x7F >> bytes);
  for (size_t i = 1; i < bytes; ++i) {
    if ((text[i] & 0xC0) != 0x80) {
      return stray;
    }
    code = code << 6 | (text[i] & 0x3F);
  }
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  return code < kLowest[bytes] || code > 0x10FFFF || surrogate ? stray : Character{code, bytes};
}

// Controls, line breaks, changes of the writing direction, and what XML forbids.
bool is_control(char32_t code) {
  return code < 0x20 || (code >= 0x7F && code <= 0x9F) || (code >= 0x2028 && code <= 0x202E) ||
         (code >= 0x2066 && code <= 0x2069) || code == 0xFFFE || code == 0xFFFF;
}

// GitHub's and Azure's runners obey these anywhere in a line.
bool starts_runner_command(std::string_view text) {
  return text.starts_with("##[") || text.starts_with("##vso[");
}

std::string hex_escape(const char* prefix, int digits, char32_t code) {
  return cat(prefix, std::hex, std::setw(digits), std::setfill('0'), static_cast<uint32_t>(code));
}

}  // namespace

std::string printable(std::string_view text) {
  std::string safe;
  while (!text.empty()) {
    const auto [code, bytes, valid] = first_character(text);
    if (code == '\t') {
      safe += ' ';
    } else if (!valid || is_control(code) || starts_runner_command(text)) {
      safe += code <= 0xFF ? hex_escape("\\x", 2, code) : hex_escape("\\u", 4, code);
    } else {
      safe += text.substr(0, bytes);
    }
    text.remove_prefix(bytes);
  }
  return safe;
}

std::string markup_text(std::string_view text) {
  std::string safe = replace_all(printable(text), "&", "&amp;");
  safe = replace_all(replace_all(safe, "<", "&lt;"), ">", "&gt;");
  return replace_all(replace_all(safe, "\"", "&quot;"), "'", "&#39;");
}

std::string markdown_text(std::string_view text) {
  constexpr std::string_view kMarkup = "\\`*_[]{}|~#$!+=%";
  constexpr std::string_view kWordJoiner = "&#8288;";
  const std::string line = printable(text);
  std::string safe;
  for (size_t at = 0; at < line.size(); ++at) {
    const char letter = line[at];
    // A bare address becomes a link, and :name: a picture.
    const bool before_word = at + 1 < line.size() && line[at + 1] != ' ' &&
                             std::isdigit(static_cast<unsigned char>(line[at + 1])) == 0;
    const bool links = before_word && (letter == ':' || (letter == '.' && safe.ends_with("www")));
    if (letter == '&' || letter == '<' || letter == '>') {
      safe += markup_text({&letter, 1});
      continue;
    }
    if (links || kMarkup.find(letter) != std::string_view::npos) {
      safe += '\\';
    }
    safe += letter;
    // Mentions and mail addresses are found after escapes are undone.
    if (letter == '@') {
      safe += kWordJoiner;
    }
  }
  return safe;
}

std::string printable_json(std::string_view json) {
  std::string safe;
  safe.reserve(json.size());
  while (!json.empty()) {
    const auto [code, bytes, valid] = first_character(json);
    // A raw line feed lies between values, and none of the others can.
    if ((is_control(code) && code != '\n') || code == '<' || starts_runner_command(json)) {
      safe += hex_escape("\\u", 4, code);
    } else {
      safe += json.substr(0, bytes);
    }
    json.remove_prefix(bytes);
  }
  return safe;
}

std::string replace_all(std::string text, std::string_view from, std::string_view to) {
  if (text.find(from) == std::string::npos) {
    return text;
  }
  std::string replaced;
  size_t done = 0;
  for (size_t at = 0; (at = text.find(from, done)) != std::string::npos; done = at + from.size()) {
    replaced.append(text, done, at - done).append(to);
  }
  return replaced.append(text, done);
}

int64_t count_characters(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace nanhunt
