#include "trace/json_fields.h"

#include <climits>
#include <limits>

namespace nanhunt {
namespace {

constexpr int kMaxNesting = 64;

void require_shallow(int64_t depth) {
  require(depth <= kMaxNesting, "its JSON nests more than ", kMaxNesting, " deep");
}

[[noreturn]] void fail_as_malformed(const Json::exception& error) {
  constexpr size_t kMostBytes = 300;
  // Drop the library's "[json.exception...] " and the raw input that it quotes.
  std::string_view message = error.what();
  message.remove_prefix(message.find("] ") + 2);
  fail("its JSON is cut short or malformed (",
       message.substr(0, std::min(message.find("; last read"), kMostBytes)), ")");
}

class JsonWalker final : public Json::json_sax_t {
 public:
  explicit JsonWalker(const JsonVisitor& visit) : visit_(visit) {}

  bool null() override { return take(nullptr); }
  bool boolean(bool value) override { return take(value); }
  bool number_integer(int64_t value) override { return take(value); }
  bool number_unsigned(uint64_t value) override { return take(value); }
  bool number_float(double value, const std::string& /*text*/) override { return take(value); }
  bool string(std::string& value) override { return take(std::move(value)); }
  bool binary(Json::binary_t& value) override { return take(value); }
  bool start_object(size_t /*size*/) override { return enter(object_); }
  bool start_array(size_t /*size*/) override { return enter(list_); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }
  bool key(std::string& name) override {
    path_.back() = name;
    return true;
  }
  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    fail_as_malformed(error);
  }

 private:
  bool take(const Json& value) {
    visit_(path_, value);
    return true;
  }
  bool enter(const Json& empty) {
    take(empty);
    path_.emplace_back();
    require_shallow(std::ssize(path_));
    return true;
  }
  bool leave() {
    path_.pop_back();
    return true;
  }

  const JsonVisitor& visit_;
  const Json object_ = Json::object();
  const Json list_ = Json::array();
  JsonPath path_;
};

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
      require_shallow(++depth);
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
    fail_as_malformed(error);
  }
}

void walk_json(std::string_view text, const JsonVisitor& visit) {
  // The library would take it for the end of the text.
  require(text.find('\0') == std::string_view::npos, "its JSON has a zero byte");
  JsonWalker walker(visit);
  Json::sax_parse(text, &walker);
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
