#include "trace/json_fields.h"

#include <climits>
#include <limits>

namespace nanhunt {
namespace {

constexpr int kMaxNesting = 64;

// Quotes the bare non-finite numbers, and refuses nesting that would overflow the stack.
std::string prepare(std::string_view text) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kSpellings = {
      {{"NaN", "\"nan\""}, {"Infinity", "\"inf\""}, {"-Infinity", "\"-inf\""}}};
  std::string prepared;
  size_t copied = 0;
  int depth = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') {
      for (++at; at < text.size() && text[at] != '"'; ++at) {
        at += text[at] == '\\' ? 1 : 0;
      }
    } else if (letter == '[' || letter == '{') {
      require(++depth <= kMaxNesting, "its JSON nests more than ", kMaxNesting, " deep");
    } else if (letter == ']' || letter == '}') {
      --depth;
    } else if (letter == 'N' || letter == 'I' || letter == '-') {
      for (const auto& [bare, quoted] : kSpellings) {
        if (text.substr(at).starts_with(bare)) {
          prepared.append(text.substr(copied, at - copied)).append(quoted);
          copied = at + bare.size();
          at = copied - 1;
          break;
        }
      }
    }
  }
  return prepared.append(text.substr(copied));
}

}  // namespace

Json parse_json(std::string_view text) {
  try {
    return Json::parse(prepare(text));
  } catch (const Json::exception& error) {
    // Drop the library's "[json.exception...] " and the raw input that it quotes.
    std::string_view message = error.what();
    message.remove_prefix(message.find("] ") + 2);
    fail("its JSON is cut short or malformed (", message.substr(0, message.find("; last read")),
         ")");
  }
}

int64_t as_integer(const Json& json, std::string_view what) {
  require(json.is_number_integer(), "'", what, "' must be a whole number");
  return json.get<int64_t>();
}

int as_index(const Json& json, std::string_view what) {
  const int64_t number = as_integer(json, what);
  require(number >= -1 && number <= INT_MAX, "'", what, "' cannot be ", number);
  return static_cast<int>(number);
}

double as_number(const Json& json, std::string_view what) {
  if (json.is_number()) {
    return json.get<double>();
  }
  if (json.is_boolean()) {
    return json.get<bool>() ? 1 : 0;
  }
  if (json == "nan") {
    return std::numeric_limits<double>::quiet_NaN();
  }
  require(json == "inf" || json == "-inf", "'", what, "' must be a number");
  return (json == "inf" ? 1 : -1) * std::numeric_limits<double>::infinity();
}

std::complex<double> as_complex(const Json& json, std::string_view what) {
  if (json.is_array() && json.size() == 2) {
    return {as_number(json[0], what), as_number(json[1], what)};
  }
  return as_number(json, what);
}

const Json& as_list(const Json& json, std::string_view what) {
  require(json.is_array(), "'", what, "' must be a list");
  return json;
}

Shape as_integers(const Json& json, std::string_view what) {
  Shape numbers;
  for (const Json& entry : as_list(json, what)) {
    numbers.push_back(as_integer(entry, what));
  }
  return numbers;
}

Fields::Fields(const Json& object, std::string_view what) : object_(object), what_(what) {
  require(object.is_object(), what, " must be a JSON object");
}

bool Fields::has(const char* key) const {
  const auto found = object_.find(key);
  return found != object_.end() && !found->is_null();
}

const Json& Fields::at(const char* key) const {
  require(has(key), what_, " has no '", key, "'");
  return object_[key];
}

std::optional<double> Fields::number(const char* key) const {
  return has(key) ? std::optional(as_number(at(key), key)) : std::nullopt;
}

bool Fields::flag(const char* key, bool absent) const {
  if (!has(key)) {
    return absent;
  }
  require(at(key).is_boolean(), "'", key, "' must be true or false");
  return at(key).get<bool>();
}

std::string Fields::text(const char* key) const {
  require(at(key).is_string(), "'", key, "' must be text");
  return at(key).get<std::string>();
}

const Json& Fields::list(const char* key) const {
  static const Json empty = Json::array();
  return has(key) ? as_list(at(key), key) : empty;
}

std::vector<std::string> Fields::texts(const char* key) const {
  std::vector<std::string> all;
  for (const Json& entry : list(key)) {
    require(entry.is_string(), "'", key, "' must be a list of texts");
    all.push_back(entry.get<std::string>());
  }
  return all;
}

}  // namespace nanhunt
