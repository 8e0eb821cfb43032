#include "trace/statement_json.h"

namespace nanhunt {
namespace {

constexpr size_t kMostExpressions = 4000;
constexpr int64_t kMostSourceLines = int64_t{1} << 30;

Expression parse_expression(const Fields& fields, int64_t text_size) {
  Expression expression;
  expression.kind = fields.choice<Expression::Kind>("kind", Expression::kKindNames);
  expression.name = fields.optional_text("name");
  expression.keyword = fields.optional_text("keyword");
  expression.value = fields.number("value").value_or(0);
  const Shape span = fields.integers("span");
  require(span.size() == 2 && 0 <= span[0] && span[0] < span[1] && span[1] <= text_size,
          "an expression's span lies outside its statement");
  expression.begin = span[0];
  expression.end = span[1];
  for (const Json& argument : fields.list("arguments")) {
    expression.arguments.push_back(as_index(argument, "arguments"));
  }
  if (const Shape lines = fields.integers("lines"); lines.size() == 2) {
    expression.first_line = lines[0];
    expression.last_line = lines[1];
  }
  return expression;
}

}  // namespace

Statement parse_statement(const Fields& fields) {
  Statement statement;
  statement.file_hash = fields.text("xxh3");
  statement.line = fields.integer("line");
  statement.block_end = fields.integer("block_end", 0);
  statement.text = fields.text("text");
  statement.spare_name = fields.optional_text("spare_name");
  require(statement.line > 0 && statement.line < kMostSourceLines, "a statement's line cannot be ",
          statement.line);
  if (fields.has("imports")) {
    const Fields imports(fields.at("imports"), "imports");
    for (const auto& entry : fields.at("imports").items()) {
      statement.imports[entry.key()] = imports.text(entry.key().c_str());
    }
  }
  std::vector<Expression>& all = statement.expressions;
  for (const Json& entry : fields.list("expressions")) {
    Expression expression =
        parse_expression(Fields(entry, "an expression"), std::ssize(statement.text));
    for (const int number : expression.arguments) {
      require(number >= 0 && number < std::ssize(all) && all[number].parent == kNone &&
                  all[number].begin >= expression.begin && all[number].end <= expression.end,
              "an expression's argument is not a part of it");
      all[number].parent = static_cast<int>(all.size());
    }
    all.push_back(std::move(expression));
  }
  require(!all.empty() && all.size() <= kMostExpressions, "a statement cannot have ", all.size(),
          " expressions");
  return statement;
}

}  // namespace nanhunt
