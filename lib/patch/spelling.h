// Writing code in the user's framework, under the names that their file imports.
#pragma once

#include "patch/syntax.h"
#include "tensor/dtype.h"

namespace nanhunt {

// The shortest Python float for the value: "1e-8", "1.0".
Code literal(double value);
Code plus(const Code& left, const Code& right);
Code times(const Code& left, const Code& right);
Code over(const Code& left, const Code& right);

// Each function throws NoSafePatch if the file does not import what it needs.
class Spelling {
 public:
  // With the imports that the framework's own manual uses.
  explicit Spelling(std::string framework);
  Spelling(std::string framework, const Statement& statement);

  bool is_pytorch() const { return framework_ == "pytorch"; }
  bool is_tensorflow() const { return framework_ == "tensorflow"; }

  // `function` has its PyTorch name, or that of a row of the table in spelling.cpp.
  Code call(std::string_view function, const std::vector<std::string>& arguments) const;
  // The same with `input` first, and as its method where that is usual.
  Code apply(std::string_view function, const Code& input,
             std::vector<std::string> arguments = {}) const;
  // As in "dim=-1".
  std::string axis(const std::string& value) const;

  std::string dtype(DType type) const;
  Code cast(const Code& input, DType type) const;
  // Either bound may be infinite.
  Code clamp(const Code& input, double low, double high, DType type) const;
  // `input` where the condition has the value `kept`, and elsewhere `fill`.
  Code keep(const Code& condition, bool kept, const Code& input, double fill, DType type) const;
  // A matrix like the given one, with ones or with 1, 2, 3, ... on its diagonal.
  Code diagonal(const Code& matrix, bool rising) const;

 private:
  std::optional<std::string> imported(std::string_view full_name) const;
  std::optional<std::string> function_name(std::string_view function) const;

  std::string framework_;
  std::map<std::string, std::string> imports_;
};

}  // namespace nanhunt
