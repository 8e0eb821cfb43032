// The lists and values that `show` prints.
#include <iomanip>

#include "finding/wording.h"
#include "report/text.h"

namespace nanhunt {
namespace {

constexpr int64_t kValuesInLine = 8;

// As many digits as float32 holds, since a person may be looking for the last bit.
std::string in_full(std::complex<double> value, DType dtype) {
  if (is_complex(dtype) || !std::isfinite(value.real())) {
    return number(value);
  }
  for (int digits = is_float(dtype) ? 6 : 17;; ++digits) {
    std::string text = cat(std::setprecision(digits), value.real());
    if (digits == 17 || round_to(dtype, std::strtod(text.c_str(), nullptr)) == value.real()) {
      return text;
    }
  }
}

}  // namespace

void write_text(Terminal& out, const OpList& list) {
  for (const OpSummary& op : list.ops) {
    out.line(op_row(op), op.counts.bad() > 0 ? Tone::Bad : Tone::Plain);
  }
  out.line(cat(list.ops.size(), " of ", counted(list.op_total, "op"), " in ", list.trace,
               list.replayed ? ", as replayed" : ", as recorded"),
           Tone::Strong);
}

void write_text(Terminal& out, const ScopeList& list) {
  out.line("     ops  NaN or Inf  scope in " + list.trace, Tone::Strong);
  for (const ScopeCount& row : list.scopes) {
    out.line(cat(std::setw(8), row.ops, std::setw(12), row.bad_ops, "  ",
                 row.scope.empty() ? "(none)" : row.scope));
  }
}

void write_text(Terminal& out, const TensorValues& tensor) {
  const Shape& shape = tensor.detail.type.shape;
  out.line(cat(tensor.name, " in ", tensor.trace, ": ", to_string(tensor.detail.type), ", ",
               to_string(tensor.detail.counts.value_or(Counts{}))),
           Tone::Strong);
  if (!tensor.saved.empty()) {
    out.line("saved as " + tensor.saved);
    return;
  }
  std::vector<std::string> texts;
  size_t width = 0;
  for (const std::complex<double> value : tensor.values) {
    width = std::max(width, texts.emplace_back(in_full(value, tensor.detail.type.dtype)).size());
  }
  const int64_t columns = shape.empty() ? 1 : shape.back();
  Shape last = shape;
  std::ranges::for_each(last, [](int64_t& length) { --length; });
  for (int64_t at = 0; at < std::ssize(texts); ++at) {
    // Each line starts with the index of its first element.
    if (at % columns % kValuesInLine == 0) {
      out.put(cat(std::left, std::setw(static_cast<int>(to_string(last).size())),
                  to_string(unravel(at, shape))),
              Tone::Margin);
    }
    out.put(cat("  ", std::setw(static_cast<int>(width)), texts[at]),
            classify(tensor.values[at]) == kFinite ? Tone::Plain : Tone::Bad);
    if (at + 1 == std::ssize(texts) || (at + 1) % columns % kValuesInLine == 0) {
      out.line();
    }
  }
  if (const int64_t left = element_count(shape) - std::ssize(texts); left > 0) {
    out.line(cat("and ", left, " more; --slice picks a part, and --save writes all"));
  }
}

}  // namespace nanhunt
