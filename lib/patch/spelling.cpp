#include "patch/spelling.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <iomanip>

#include "tensor/error.h"

namespace nanhunt {
namespace {

// A function's path in each framework. If empty, it is `name` in the framework's main module.
struct FunctionNames {
  std::string_view name;
  std::string_view pytorch{};
  std::string_view tensorflow{};
  std::string_view jax{};
};

constexpr auto kFunctions = std::to_array<FunctionNames>({
    {"arange", "", "range"},
    {"clamp", "", "clip_by_value", "numpy.clip"},
    {"diag", "", "linalg.diag"},
    {"isfinite", "", "math.is_finite"},
    {"log_sigmoid", "nn.functional.logsigmoid", "math.log_sigmoid", "nn.log_sigmoid"},
    {"log_softmax", "nn.functional.log_softmax", "nn.log_softmax", "nn.log_softmax"},
    {"logsumexp", "", "reduce_logsumexp", "nn.logsumexp"},
    {"sigmoid", "", "", "nn.sigmoid"},
    {"softmax", "", "nn.softmax", "nn.softmax"},
    {"softplus", "nn.functional.softplus", "math.softplus", "nn.softplus"},
    {"sum", "", "reduce_sum"},
    {"var", "", "math.reduce_variance"},
});

constexpr std::string_view kOldTensorflow = "tensorflow.compat.v1";

std::string with_commas(const std::vector<std::string>& arguments) {
  std::string text;
  for (const std::string& argument : arguments) {
    text += (text.empty() ? "" : ", ") + argument;
  }
  return text;
}

}  // namespace

Code literal(double value) {
  // Twelve digits leave out the rounding errors of the arithmetic that gave the value.
  const double rounded = std::stod(cat(std::setprecision(12), value));
  std::array<char, 32> buffer{};
  std::string text(buffer.data(), std::to_chars(buffer.begin(), buffer.end(), rounded).ptr);
  if (const size_t at = text.find('e'); at != std::string::npos) {
    text = cat(text.substr(0, at + 1), std::stoi(text.substr(at + 1)));
  } else if (text.find('.') == std::string::npos) {
    text += ".0";
  }
  return {text, Code::Precedence::Product};
}

Code plus(const Code& left, const Code& right) {
  using enum Code::Precedence;
  return {left.within(Sum) + " + " + right.within(Product), Sum};
}

Code times(const Code& left, const Code& right) {
  return {left.within(Code::Precedence::Product) + " * " + right.primary(),
          Code::Precedence::Product};
}

Code over(const Code& left, const Code& right) {
  return {left.within(Code::Precedence::Product) + " / " + right.primary(),
          Code::Precedence::Product};
}

Spelling::Spelling(std::string framework)
    : framework_(std::move(framework)),
      imports_({{"torch", "torch"},
                {"F", "torch.nn.functional"},
                {"tf", "tensorflow"},
                {"jax", "jax"},
                {"jnp", "jax.numpy"}}) {}

Spelling::Spelling(std::string framework, const Statement& statement)
    : framework_(std::move(framework)), imports_(statement.imports) {}

// The shortest way to write the name with the file's imports.
std::optional<std::string> Spelling::imported(std::string_view full_name) const {
  std::optional<std::string> best;
  for (const auto& [alias, module] : imports_) {
    if (full_name == module || full_name.starts_with(module + ".")) {
      const std::string text = cat(alias, full_name.substr(module.size()));
      best = best && best->size() <= text.size() ? *best : text;
    }
  }
  return best;
}

std::optional<std::string> Spelling::function_name(std::string_view function) const {
  const auto* row = std::ranges::find(kFunctions, function, &FunctionNames::name);
  const FunctionNames names = row == kFunctions.end() ? FunctionNames{function} : *row;
  std::vector<std::string> choices;
  if (is_pytorch()) {
    choices = {cat("torch.", names.pytorch.empty() ? function : names.pytorch)};
  } else if (is_tensorflow()) {
    const std::string_view name = names.tensorflow.empty() ? function : names.tensorflow;
    choices = {cat("tensorflow.", name), cat("tensorflow.compat.v2.", name),
               cat(kOldTensorflow, ".", name == "where" ? "where_v2" : name)};
  } else if (framework_ == "jax" && names.jax.starts_with("nn.")) {
    choices = {cat("jax.", names.jax), cat("flax.linen.", function), cat("flax.nnx.", function)};
  } else if (framework_ == "jax") {
    choices = {names.jax.empty() ? cat("jax.numpy.", function) : cat("jax.", names.jax)};
  } else {
    return std::string(function);
  }
  // Keras has these under the same names and arguments, for every framework.
  for (const std::string_view same : {"maximum", "minimum", "sqrt", "where", "softplus"}) {
    if (function == same) {
      choices.push_back(cat("keras.ops.", function));
    }
  }
  for (const std::string& choice : choices) {
    if (std::optional<std::string> name = imported(choice)) {
      return name;
    }
  }
  return std::nullopt;
}

Code Spelling::call(std::string_view function, const std::vector<std::string>& arguments) const {
  const std::optional<std::string> name = function_name(function);
  if (!name) {
    throw NoSafePatch{};
  }
  return {cat(*name, "(", with_commas(arguments), ")")};
}

Code Spelling::apply(std::string_view function, const Code& input,
                     std::vector<std::string> arguments) const {
  const auto* row = std::ranges::find(kFunctions, function, &FunctionNames::name);
  const bool is_method = is_pytorch() && (row == kFunctions.end() || row->pytorch.empty());
  if (is_method &&
      (input.precedence == Code::Precedence::Primary || !imported(cat("torch.", function)))) {
    return {cat(input.primary(), ".", function, "(", with_commas(arguments), ")")};
  }
  arguments.insert(arguments.begin(), input.text);
  return call(function, arguments);
}

std::string Spelling::axis(const std::string& value) const {
  return (is_pytorch() ? "dim=" : "axis=") + value;
}

std::string Spelling::dtype(DType type) const {
  const std::string name(info(type).name);
  const std::optional<std::string> spelled = function_name(name);
  if (!spelled) {
    throw NoSafePatch{};
  }
  return *spelled;
}

Code Spelling::cast(const Code& input, DType type) const {
  if (is_tensorflow()) {
    return call("cast", {input.text, dtype(type)});
  }
  if (is_pytorch() && type == DType::Float32) {
    return {input.primary() + ".float()"};
  }
  return {cat(input.primary(), is_pytorch() ? ".to(" : ".astype(", dtype(type), ")")};
}

Code Spelling::clamp(const Code& input, double low, double high, DType type) const {
  const auto bound = [&](double value) {
    return is_inexact(type) ? literal(value).text : cat(static_cast<int64_t>(value));
  };
  if (std::isfinite(low) && std::isfinite(high)) {
    return apply("clamp", input, {bound(low), bound(high)});
  }
  const bool from_below = std::isfinite(low);
  const std::string limit = bound(from_below ? low : high);
  return is_pytorch() ? apply("clamp", input, {(from_below ? "min=" : "max=") + limit})
                      : apply(from_below ? "maximum" : "minimum", input, {limit});
}

Code Spelling::keep(const Code& condition, bool kept, const Code& input, double fill,
                    DType type) const {
  std::string other = is_inexact(type) ? literal(fill).text : cat(static_cast<int64_t>(fill));
  // In a graph, a Python number that comes first decides the type.
  if (is_tensorflow() && !kept && type != DType::Float32) {
    other = call("constant", {other, dtype(type)}).text;
  }
  return call("where", {condition.text, kept ? input.text : other, kept ? other : input.text});
}

Code Spelling::diagonal(const Code& matrix, bool rising) const {
  const std::string name = matrix.primary();
  const std::string size =
      (is_tensorflow() ? call("shape", {matrix.text}).text : name + ".shape") + "[-1]";
  const std::string like =
      cat("dtype=", name, ".dtype", is_pytorch() ? cat(", device=", name, ".device") : "");
  if (!rising) {
    return call("eye", {size, like});
  }
  if (is_tensorflow()) {
    return call("diag", {call("cast", {call("arange", {"1", size + " + 1"}).text, like}).text});
  }
  return call("diag", {call("arange", {"1", size + " + 1", like}).text});
}

}  // namespace nanhunt
