// Collects changes to the user's statements. Each throws NoSafePatch if it cannot be made.
#pragma once

#include <functional>

#include "finding/finding.h"
#include "patch/calls.h"
#include "patch/spelling.h"

namespace nanhunt {

class Rewrite {
 public:
  explicit Rewrite(const Trace& trace) : calls(trace), trace_(trace) {}

  SourceCalls calls;

  Spelling spelling(const Syntax& at) const { return {trace_.summary.framework, at.statement()}; }

  // Puts code around the expression, and around the changes that were made to it before.
  void wrap(const Syntax& expression, std::function<Code(const Code&)> wrapper);
  void replace(const Syntax& expression, Code code);
  void set_keyword(const Syntax& call, const std::string& keyword, const std::string& value);
  // Assigns the first argument of `x = f(argument, ...)` to a new variable, and gives its name.
  Code hoist(const Syntax& argument);
  // Puts the expression's statement into a block that begins with `header`.
  void enclose(const Syntax& expression, const std::string& header);

  std::vector<SourceEdit> edits() const;
  // The expression as it reads with the changes.
  Code changed(const Syntax& expression) const;

 private:
  struct Change {
    Syntax at;
    std::function<Code(const Code&)> wrapper;
    bool replaces = false;
  };
  struct Lines {
    Syntax root;
    std::string before{};
    std::string header{};
  };

  Lines& lines_of(const Syntax& expression);
  bool is_changed(const Syntax& expression) const;

  const Trace& trace_;
  std::vector<Change> changes_;
  std::vector<Lines> statements_;
};

}  // namespace nanhunt
