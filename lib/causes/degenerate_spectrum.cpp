#include <algorithm>

#include "causes/rules.h"
#include "causes/spectrum.h"

namespace nanhunt::rules {

namespace {

void add_uneven_jitter(Repairs& repairs, const Trace& trace, int op, int operand, double largest) {
  const double step = std::pow(10, std::ceil(std::log10(std::max(largest, 1e-2))) - 4);
  add_to_diagonal(repairs, trace, op, operand, step, true);
}

}  // namespace

std::optional<Explanation> degenerate_spectrum(RuleContext& context) {
  if (!context.in_gradient()) {
    return std::nullopt;
  }
  const int op = context.written_op();
  const int slot = find_slot(context.replay.body(op), [](const Node& node) {
    return node.primitive == Primitive::Eigh || node.primitive == Primitive::Svd;
  });
  if (slot == kNone) {
    return std::nullopt;
  }
  BodyValues values(context.replay, op);
  const Node& node = values.body().node(slot);
  const Tensor& matrices = values.arg(slot, 0);
  const auto spectra = spectra_of(context.replay.backend(), matrices, node.primitive);

  std::vector<int64_t> failing;
  double repeated = 0;
  for (int64_t i = std::ssize(spectra); i-- > 0;) {
    std::vector<double> spectrum = spectra[i];
    if (node.primitive == Primitive::Svd) {
      spectrum.insert(spectrum.begin(), 0);  // The gradient divides by the singular values too.
    }
    const double noise =
        info(matrices.dtype).epsilon * std::max(-spectrum.front(), spectrum.back());
    const auto pair = std::ranges::adjacent_find(
        spectrum, [&](double low, double high) { return high - low <= noise; });
    if (pair != spectrum.end()) {
      failing.insert(failing.begin(), i);
      repeated = *pair;
    }
  }
  if (failing.empty()) {
    return std::nullopt;
  }
  const char* what = node.primitive == Primitive::Eigh ? "eigenvalue" : "singular value";
  Explanation explanation{
      {.headline =
           cat("the gradient of a decomposition is undefined where two ", what, "s are equal"),
       .label = cat("the ", what, " ", number(repeated),
                    " is repeated, and the gradient divides by the gap"),
       .advice = "Add a different small amount to each diagonal entry, or use only the values, "
                 "whose gradient is defined",
       .details = {{"repeated_value", repeated}}},
      {}};
  if (spectra.size() > 1) {
    explanation.notes.push_back(
        cat("this holds for ", failing.size(), " of ", spectra.size(), " matrices"));
  }
  const std::vector<double>& first = spectra[failing.front()];
  add_uneven_jitter(explanation.repairs, context.trace, op, matrix_operand(values.body(), node),
                    std::max(-first.front(), first.back()));
  return explanation;
}

}  // namespace nanhunt::rules
