// Reading the expressions that the recorder parsed.
#pragma once

#include <optional>

#include "graph/statement.h"

namespace nanhunt {

// Thrown unless the changed source would surely do what was replayed.
struct NoSafePatch {};

inline void patch_only_if(bool holds) {
  if (!holds) {
    throw NoSafePatch{};
  }
}

// A Python expression.
struct Code {
  // Of its outermost operator, as in `a < b`, `a + b`, `a * b` and `f(a)`.
  enum class Precedence : uint8_t { Lowest, Sum, Product, Primary };

  std::string text;
  Precedence precedence = Precedence::Primary;

  // The text, in brackets if it binds less tightly than that.
  std::string within(Precedence needed) const {
    return precedence < needed ? "(" + text + ")" : text;
  }
  std::string primary() const { return within(Precedence::Primary); }
};

// The same name for each spelling of a function: "div" for `/`, `tf.math.divide` and `RealDiv`.
std::string common_name(std::string_view name);

// An expression of a frame's statement.
class Syntax {
 public:
  using Kind = Expression::Kind;

  Syntax(const Frame& frame, int index) : frame_(&frame), index_(index) {}

  const Frame& frame() const { return *frame_; }
  const Statement& statement() const { return *frame_->statement; }
  const Expression* operator->() const { return &statement().expressions[index_]; }
  bool operator==(const Syntax& other) const { return operator->() == other.operator->(); }

  Code code() const;
  // The common name of a function, method or operator; else empty.
  std::string name() const;
  bool is_among(std::initializer_list<std::string_view> names) const;
  // Whether it writes to its first argument, as `x.div_(y)` and `x /= y` do.
  bool is_in_place() const;
  // A number, text, None or the like: no tensor.
  bool is_literal() const;

  std::optional<Syntax> parent() const;
  bool contains(const Syntax& other) const;
  // A method's object is its first argument.
  std::vector<Syntax> arguments() const;
  std::vector<Syntax> positional() const;
  std::optional<Syntax> find(size_t position,
                             std::initializer_list<std::string_view> keywords) const;
  // Throws NoSafePatch if there is none.
  Syntax argument(size_t position, std::initializer_list<std::string_view> keywords = {}) const;

  // Its code, to be evaluated again at `place`. Throws NoSafePatch if the value could differ there.
  Code repeated_at(const Syntax& place) const;
  Code repeated() const { return repeated_at(*this); }
  bool can_repeat_at(const Syntax& place) const;

 private:
  const Frame* frame_;
  int index_;
};

// For an argument that can only be given by keyword.
inline constexpr size_t kByKeyword = SIZE_MAX;

}  // namespace nanhunt
