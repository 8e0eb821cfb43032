#include "patch/syntax.h"

#include <algorithm>

namespace nanhunt {
namespace {

// clang-format off
constexpr auto kOtherNames = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"/", "div"}, {"/=", "div"}, {"divide", "div"}, {"realdiv", "div"}, {"truediv", "div"},
    {"true_divide", "div"}, {"*", "mul"}, {"*=", "mul"}, {"multiply", "mul"}, {"+", "add"},
    {"+=", "add"}, {"-", "sub"}, {"-=", "sub"}, {"subtract", "sub"}, {"**", "pow"}, {"**=", "pow"},
    {"power", "pow"}, {"%", "rem"}, {"remainder", "rem"}, {"fmod", "rem"}, {"mod", "rem"},
    {"floormod", "rem"}, {"@", "matmul"}, {"batchmatmul", "matmul"}, {"negative", "neg"},
    {"select", "where"}, {"arctan2", "atan2"}, {"const", "constant"}, {"reduce_mean", "mean"},
    {"reduce_sum", "sum"}, {"reduce_std", "std"}, {"vector_norm", "norm"}, {"expit", "sigmoid"},
    {"logistic", "sigmoid"}, {"solve_triangular", "solve"}, {"triangular_solve", "solve"},
});
// clang-format on

// Parts of the names of functions that draw random numbers, or that change something.
constexpr auto kUnrepeatable = std::to_array<std::string_view>(
    {"rand",    "dropout", "normal", "uniform", "bernoulli", "multinomial", "gumbel",
     "poisson", "rrelu",   "sample", "shuffle", "empty",     "batch_norm",  "attention",
     "assign",  "grad",    "layers", "linen",   "nnx",       "checkpoint",  "distributed"});

// A variable or an attribute can stand for anything, so only known operations may be run twice.
bool has_effects(const Expression& call) {
  const std::string last = call.name.substr(call.name.rfind('.') + 1);
  const bool is_class = !last.empty() && std::isupper(static_cast<unsigned char>(last[0])) != 0;
  return is_class || (last != "normalize" && std::ranges::any_of(kUnrepeatable, [&](auto part) {
                        return call.name.find(part) != std::string::npos;
                      }));
}

}  // namespace

std::string common_name(std::string_view name) {
  std::string last(name.substr(name.rfind('.') + 1));
  std::ranges::transform(last, last.begin(), [](unsigned char c) { return std::tolower(c); });
  for (const std::string_view suffix : {"v1", "v2", "v3", "_"}) {
    if (last.ends_with(suffix)) {
      last.resize(last.size() - suffix.size());
    }
  }
  const auto* other = std::ranges::find(kOtherNames, last, [](auto row) { return row.first; });
  return other == kOtherNames.end() ? last : std::string(other->second);
}

Code Syntax::code() const {
  using enum Code::Precedence;
  const Syntax& self = *this;
  Code code{statement().text.substr(self->begin, self->end - self->begin), Primary};
  if (self->kind == Kind::Number || is_among({"add", "sub"})) {
    code.precedence = self->kind == Kind::Function || self->kind == Kind::Method ? Primary : Sum;
  } else if (self->kind == Kind::Operator) {
    code.precedence = is_among({"mul", "div", "matmul", "pow", "neg"}) ? Product : Lowest;
  } else if (self->kind == Kind::Other) {
    code.precedence = code.text.starts_with('[') && self->arguments.empty() ? Primary : Lowest;
  }
  return code;
}

std::string Syntax::name() const {
  const Kind kind = (*this)->kind;
  const bool is_named = kind == Kind::Function || kind == Kind::Method || kind == Kind::Operator;
  return is_named ? common_name((*this)->name) : "";
}

bool Syntax::is_among(std::initializer_list<std::string_view> names) const {
  return std::ranges::count(names, name()) > 0;
}

bool Syntax::is_in_place() const {
  const std::string& spelled = (*this)->name;
  if ((*this)->kind == Kind::Operator) {
    return spelled.ends_with('=') && !is_among({"==", "!=", "<=", ">="});
  }
  return !name().empty() && spelled.ends_with('_');
}

bool Syntax::is_literal() const {
  return (*this)->kind == Kind::Number ||
         ((*this)->kind == Kind::Primary && std::ranges::all_of(arguments(), &Syntax::is_literal));
}

std::optional<Syntax> Syntax::parent() const {
  return (*this)->parent == kNone ? std::nullopt : std::optional(Syntax(frame(), (*this)->parent));
}

bool Syntax::contains(const Syntax& other) const {
  return &statement() == &other.statement() && (*this)->begin <= other->begin &&
         other->end <= (*this)->end;
}

std::vector<Syntax> Syntax::arguments() const {
  std::vector<Syntax> all;
  for (const int number : (*this)->arguments) {
    all.emplace_back(frame(), number);
  }
  return all;
}

std::vector<Syntax> Syntax::positional() const {
  std::vector<Syntax> all = arguments();
  std::erase_if(all, [](const Syntax& argument) { return !argument->keyword.empty(); });
  return all;
}

std::optional<Syntax> Syntax::find(size_t position,
                                   std::initializer_list<std::string_view> keywords) const {
  if (const std::vector<Syntax> unnamed = positional(); position < unnamed.size()) {
    return unnamed[position];
  }
  for (const Syntax& argument : arguments()) {
    if (std::ranges::count(keywords, argument->keyword) > 0) {
      return argument;
    }
  }
  return std::nullopt;
}

Syntax Syntax::argument(size_t position, std::initializer_list<std::string_view> keywords) const {
  const std::optional<Syntax> found = find(position, keywords);
  if (!found) {
    throw NoSafePatch{};
  }
  return *found;
}

bool Syntax::can_repeat_at(const Syntax& place) const {
  const Syntax& self = *this;
  const int64_t line = place.statement().line;
  switch (self->kind) {
    case Kind::Variable:
      return self->first_line <= line && line <= self->last_line &&
             frame().function == place.frame().function;
    case Kind::Call:
    case Kind::Other:
      return false;
    default:
      return !is_in_place() && !has_effects(*self.operator->()) &&
             std::ranges::all_of(arguments(),
                                 [&](const Syntax& part) { return part.can_repeat_at(place); });
  }
}

Code Syntax::repeated_at(const Syntax& place) const {
  patch_only_if(frame().file == place.frame().file && can_repeat_at(place));
  return code();
}

}  // namespace nanhunt
