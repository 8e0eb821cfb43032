// A statement of the user's source, as the recorder parsed it. See docs/trace-format.md.
#pragma once

#include <map>

#include "graph/site.h"

namespace nanhunt {

struct Expression {
  enum class Kind : uint8_t { Number, Variable, Primary, Function, Method, Operator, Call, Other };
  static constexpr std::array<std::string_view, 8> kKindNames = {
      "number", "variable", "primary", "function", "method", "operator", "call", "other"};

  Kind kind = Kind::Other;
  std::string name;
  std::string keyword;  // The keyword that it is passed by; empty if it is positional.
  double value = 0;
  // Bytes of the statement's text.
  size_t begin = 0;
  size_t end = 0;
  std::vector<int> arguments;
  int parent = kNone;
  // The lines on which a variable has this value.
  int64_t first_line = 0;
  int64_t last_line = 0;
};

struct Statement {
  std::string file_hash;
  int64_t line = 0;
  int64_t block_end = 0;  // The last line of the block that holds it.
  std::string text;       // Its whole lines, and the next one.
  std::string spare_name;
  std::map<std::string, std::string> imports;
  std::vector<Expression> expressions;  // Each after its arguments; the statement itself last.
};

}  // namespace nanhunt
