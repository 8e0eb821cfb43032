#include <algorithm>

#include "causes/rules.h"
#include "causes/spectrum.h"

namespace nanhunt::rules {
namespace {

bool factorises(const Node& node) {
  return node.primitive == Primitive::Cholesky || node.primitive == Primitive::Lu;
}

bool needs_regular(const Node& node) {
  return factorises(node) || node.primitive == Primitive::TriangularSolve;
}

// Frameworks split one call into a factorisation, solves and a check, so look at the whole call.
std::optional<Place> factorisation_behind(const RuleContext& context) {
  if (context.op == kNone) {
    return std::nullopt;
  }
  const Trace& trace = context.trace;
  std::vector<int> candidates;
  for (const int last : {context.written_op(), context.op}) {
    for (int op = last; op >= 0 && trace.location(op) == trace.location(last); --op) {
      candidates.push_back(op);
    }
  }
  // A library that retries with jitter raises on another line, so follow the tested status back.
  if (trace.is_raising_test(context.op)) {
    for (int op = context.op; op != kNone && !trace.operands(op).empty();) {
      const View& status = trace.operands(op).front();
      candidates.push_back(op);
      op = is_inexact(trace.type(status).dtype) ? kNone : trace.producer(status.value);
    }
  }
  // log(det(a)), or a solve with a factor that another call made.
  if (context.is_birth_at({Primitive::Log, Primitive::TriangularSolve})) {
    candidates.push_back(source_of_arg(context.replay, context.event.place, 0).place.op);
  }
  for (const auto test : {factorises, needs_regular}) {
    for (const int op : candidates) {
      if (const int slot = op == kNone ? kNone : find_slot(context.replay.body(op), test);
          slot != kNone) {
        return Place{op, slot};
      }
    }
  }
  return std::nullopt;
}

void add_jitter(Repairs& repairs, const Trace& trace, int op, int operand,
                const std::vector<double>& spectrum) {
  const double needed = std::max({-2 * spectrum.front(), 1e-6 * spectrum.back(), 1e-6});
  const double least = std::pow(10, std::ceil(std::log10(needed)));
  for (const double jitter : {least, 100 * least}) {
    add_to_diagonal(repairs, trace, op, operand, jitter, false);
  }
}

// Whether the failing log takes the determinant, and not some other result such as a solution.
bool takes_log_of_determinant(RuleContext& context, const Place& factorisation,
                              const std::vector<std::vector<double>>& spectra) {
  if (context.is_birth_at({Primitive::Constant, Primitive::Log}) &&
      context.op == factorisation.op) {
    return true;
  }
  return context.is_birth_at({Primitive::Log}) &&
         std::ranges::any_of(spectra, [&](const std::vector<double>& spectrum) {
           double log_size = 0;
           for (const double value : spectrum) {
             log_size += std::log(std::fabs(value));
           }
           return std::fabs(log_size - std::log(std::abs(context.arg(0)))) < 1e-3;
         });
}

}  // namespace

std::optional<Explanation> singular_matrix(RuleContext& context) {
  const std::optional<Place> place = factorisation_behind(context);
  if (!place) {
    return std::nullopt;
  }
  BodyValues values(context.replay, place->op);
  const Node& node = values.body().node(place->slot);
  const Tensor& matrices = values.arg(place->slot, 0);
  if (context.replay.backend().scan(matrices).bad() > 0) {
    return std::nullopt;
  }
  const bool needs_positive = node.primitive == Primitive::Cholesky;
  const auto spectra = spectra_of(context.replay.backend(), matrices,
                                  needs_positive ? Primitive::Eigh : Primitive::Svd);

  std::vector<int64_t> failing;
  for (int64_t i = 0; i < std::ssize(spectra); ++i) {
    const double noise = info(matrices.dtype).epsilon * static_cast<double>(spectra[i].size());
    if (spectra[i].front() <= noise * spectra[i].back()) {
      failing.push_back(i);
    }
  }
  // A regular matrix with a negative determinant is indefinite, and has no log-determinant.
  const bool negative_determinant =
      failing.empty() && takes_log_of_determinant(context, *place, spectra);
  if (failing.empty() && !negative_determinant) {
    return std::nullopt;
  }
  Explanation explanation{{.headline = needs_positive ? "the matrix is not positive definite"
                                                      : "the matrix is singular or indefinite",
                           .label = "the determinant is not positive",
                           .advice = "Look for repeated or collinear rows; add a multiple of the "
                                     "identity, or use a pseudo-inverse"},
                          {}};
  if (negative_determinant) {
    return explanation;
  }

  const std::vector<double>& spectrum = spectra[failing.front()];
  explanation.label = cat("its ", needs_positive ? "eigenvalues" : "singular values", " run from ",
                          number(spectrum.front()), " to ", number(spectrum.back()));
  explanation.details = {{"smallest", spectrum.front()}, {"largest", spectrum.back()}};
  if (spectra.size() > 1) {
    explanation.notes.push_back(cat("this holds for ", failing.size(), " of ", spectra.size(),
                                    " matrices, the first being number ", failing.front()));
  }
  explanation.shown = event_at_matrices(context, {place->op, node.args[0]}, failing);
  add_jitter(explanation.repairs, context.trace, place->op, matrix_operand(values.body(), node),
             spectrum);
  return explanation;
}

}  // namespace nanhunt::rules
