#include "patch/rewrite.h"

#include <algorithm>

#include "tensor/error.h"

namespace nanhunt {
namespace {

Syntax root_of(const Syntax& expression) {
  return {expression.frame(), static_cast<int>(expression.statement().expressions.size()) - 1};
}

// Only a statement that has its lines to itself can be moved, or have a line put before it.
std::string indentation_of(const Syntax& root) {
  const std::string& text = root.statement().text;
  const size_t next = text.find_first_not_of(" \t", root->end);
  patch_only_if(text.find_first_not_of(" \t") == root->begin &&
                (next == std::string::npos || text[next] != ';'));
  return text.substr(0, root->begin);
}

std::string line_end_of(const Statement& statement) {
  return statement.text.find("\r\n") == std::string::npos ? "\n" : "\r\n";
}

// How tightly an argument must bind to stand in its place without brackets.
Code::Precedence precedence_needed(const Syntax& outer, size_t position) {
  using enum Code::Precedence;
  switch (outer->kind) {
    case Syntax::Kind::Function:
      return Lowest;
    case Syntax::Kind::Method:
    case Syntax::Kind::Call:
      return position == 0 ? Primary : Lowest;
    case Syntax::Kind::Operator:
      if (outer.is_in_place()) {
        return position == 0 ? Primary : Lowest;
      }
      if (outer.is_among({"add", "sub"})) {
        return position == 0 ? Sum : Product;
      }
      return outer.is_among({"mul", "div", "matmul"}) && position == 0 ? Product : Primary;
    case Syntax::Kind::Other:
      return Sum;
    default:
      return Primary;
  }
}

}  // namespace

Rewrite::Lines& Rewrite::lines_of(const Syntax& expression) {
  const auto found = std::ranges::find(statements_, root_of(expression), &Lines::root);
  return found != statements_.end() ? *found : statements_.emplace_back(Lines{root_of(expression)});
}

void Rewrite::wrap(const Syntax& expression, std::function<Code(const Code&)> wrapper) {
  patch_only_if(expression.parent().has_value());
  lines_of(expression);
  changes_.push_back({expression, std::move(wrapper)});
}

void Rewrite::replace(const Syntax& expression, Code code) {
  wrap(expression, [code = std::move(code)](const Code&) { return code; });
  changes_.back().replaces = true;
}

void Rewrite::set_keyword(const Syntax& call, const std::string& keyword,
                          const std::string& value) {
  if (const std::optional<Syntax> given = call.find(kByKeyword, {keyword})) {
    replace(*given, {value});
    return;
  }
  const std::vector<Syntax> arguments = call.arguments();
  patch_only_if(call->kind != Syntax::Kind::Operator && !arguments.empty());
  const size_t after = arguments.back()->end;
  const std::string tail = call.statement().text.substr(after, call->end - after);
  const bool is_empty = call->kind == Syntax::Kind::Method && arguments.size() == 1;
  const bool has_comma = tail.substr(0, tail.find('#')).find(',') != std::string::npos;
  const std::string added = cat(is_empty || has_comma ? "" : ", ", keyword, "=", value, ")");
  wrap(call, [added](const Code& code) {
    return Code{code.text.substr(0, code.text.size() - 1) + added};
  });
}

Code Rewrite::hoist(const Syntax& argument) {
  const Syntax root = root_of(argument);
  const std::vector<Syntax> parts = root.arguments();
  const std::string& name = root.statement().spare_name;
  patch_only_if(!name.empty() && root->kind == Syntax::Kind::Other && parts.size() == 2 &&
                parts[0]->kind == Syntax::Kind::Variable && argument.parent() == parts[1] &&
                parts[1].arguments().front() == argument);
  // The recorder gives only one unused variable name for each file.
  for (const Lines& other : statements_) {
    patch_only_if(other.before.empty() || other.root == root);
  }
  if (Lines& lines = lines_of(argument); lines.before.empty()) {
    const Code code = argument.code();
    const bool is_long = code.text.find('\n') != std::string::npos;
    lines.before = cat(indentation_of(root), name, " = ",
                       is_long ? "(" + code.text + ")" : code.text, line_end_of(root.statement()));
    replace(argument, {name});
  }
  return {name};
}

void Rewrite::enclose(const Syntax& expression, const std::string& header) {
  const Syntax root = root_of(expression);
  const std::string indentation = indentation_of(root);
  // Lines that continue the statement may keep their indentation.
  lines_of(expression).header = cat(header, line_end_of(root.statement()), indentation,
                                    indentation.ends_with('\t') ? "\t" : "    ");
}

bool Rewrite::is_changed(const Syntax& expression) const {
  return std::ranges::any_of(changes_,
                             [&](const Change& change) { return expression.contains(change.at); });
}

Code Rewrite::changed(const Syntax& expression) const {
  const std::string& text = expression.statement().text;
  const std::vector<Syntax> arguments = expression.arguments();
  std::map<size_t, size_t> changed_by_begin;
  for (size_t position = 0; position < arguments.size(); ++position) {
    if (is_changed(arguments[position])) {
      changed_by_begin[arguments[position]->begin] = position;
    }
  }
  Code code{"", expression.code().precedence};
  size_t done = expression->begin;
  for (const auto& [begin, position] : changed_by_begin) {
    const Syntax& argument = arguments[position];
    const size_t end = argument->end;
    patch_only_if(begin >= done);
    const Code inner = changed(argument);
    const Code::Precedence needed = precedence_needed(expression, position);
    const bool is_bracketed =
        begin > done && end < expression->end && text[begin - 1] == '(' && text[end] == ')';
    // Brackets that only held the old argument together may go, unless they hold a line break.
    const bool drops =
        is_bracketed && needed == Code::Precedence::Primary && inner.precedence == needed &&
        inner.text.find('\n') == std::string::npos &&
        (begin < 2 || std::isalnum(static_cast<unsigned char>(text[begin - 2])) == 0) &&
        expression->kind != Syntax::Kind::Primary;
    code.text += text.substr(done, begin - done - (drops ? 1 : 0));
    code.text += is_bracketed ? inner.text : inner.within(needed);
    done = end + (drops ? 1 : 0);
  }
  code.text += text.substr(done, expression->end - done);
  bool is_first = changed_by_begin.empty();
  for (const Change& change : changes_) {
    if (change.at == expression) {
      patch_only_if(is_first || !change.replaces);
      code = change.wrapper(code);
      is_first = false;
    }
  }
  return code;
}

std::vector<SourceEdit> Rewrite::edits() const {
  std::vector<SourceEdit> all;
  for (const auto& [root, before, header] : statements_) {
    // Two edits of one line would overwrite each other.
    for (const SourceEdit& other : all) {
      patch_only_if(other.frame.file != root.frame().file ||
                    other.frame.statement->line != root.statement().line);
    }
    const std::string& text = root.statement().text;
    all.push_back({root.frame(), cat(before, text.substr(0, root->begin), header,
                                     changed(root).text, text.substr(root->end))});
  }
  return all;
}

}  // namespace nanhunt
