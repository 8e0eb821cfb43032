// Typed access to JSON, with errors that name the field.
#pragma once

#include <array>
#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <string_view>

#include "tensor/error.h"
#include "tensor/layout.h"

namespace nanhunt {

using Json = nlohmann::json;

// Also takes a byte order mark, and the bare NaN and Infinity that Python writes.
Json parse_json(std::string_view text);

// The keys that lead to a value. An entry of a list has an empty one.
using JsonPath = std::vector<std::string>;
using JsonVisitor = std::function<void(const JsonPath&, const Json&)>;
// Visits each value in turn and keeps none, so a repeated key is seen twice. An object or a list is
// visited as an empty one, before its contents.
void walk_json(std::string_view text, const JsonVisitor& visit);

int64_t as_integer(const Json& json, std::string_view what);
int as_index(const Json& json, std::string_view what);
// Also reads "nan", "inf" and "-inf".
double as_number(const Json& json, std::string_view what);
std::complex<double> as_complex(const Json& json, std::string_view what);
const Json& as_list(const Json& json, std::string_view what);
Shape as_integers(const Json& json, std::string_view what);

// The fields of one object. A null field counts as absent.
class Fields {
 public:
  Fields(const Json& object, std::string_view what);

  bool has(const char* key) const;
  const Json& at(const char* key) const;

  int64_t integer(const char* key) const { return as_integer(at(key), key); }
  int64_t integer(const char* key, int64_t absent) const {
    return has(key) ? integer(key) : absent;
  }
  int index(const char* key) const { return as_index(at(key), key); }
  int index(const char* key, int absent) const { return has(key) ? index(key) : absent; }
  std::optional<double> number(const char* key) const;
  bool flag(const char* key, bool absent = false) const;
  std::string text(const char* key) const;
  std::string optional_text(const char* key) const { return has(key) ? text(key) : ""; }
  DType dtype() const { return parse_dtype(text("dtype")); }

  // These are empty where the field is absent.
  const Json& list(const char* key) const;
  Shape integers(const char* key) const { return as_integers(list(key), key); }
  std::vector<std::string> texts(const char* key) const;

  template <typename Enum, size_t kCount>
  Enum choice(const char* key, const std::array<std::string_view, kCount>& names) const {
    const std::string name = text(key);
    for (size_t i = 0; i < kCount; ++i) {
      if (names[i] == name) {
        return static_cast<Enum>(i);
      }
    }
    fail("'", key, "' cannot be '", name, "'");
  }

  template <typename Enum, size_t kCount>
  Enum choice(const char* key, const std::array<std::string_view, kCount>& names,
              Enum absent) const {
    return has(key) ? choice<Enum>(key, names) : absent;
  }

 private:
  const Json& object_;
  std::string_view what_;
};

}  // namespace nanhunt
