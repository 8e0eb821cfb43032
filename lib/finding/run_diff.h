// How two runs differ.
#pragma once

#include "finding/finding.h"

namespace nanhunt {

// Something of each run: A's, then B's.
template <typename T>
using Both = std::array<T, 2>;
inline constexpr size_t kA = 0;
inline constexpr size_t kB = 1;
inline constexpr Both<size_t> kSides = {kA, kB};
inline constexpr Both<const char*> kSideNames = {"A", "B"};

inline size_t other(size_t side) {
  return 1 - side;
}

enum class DiffVerdict : uint8_t { Same, Rounding, Different, Inconclusive };
inline constexpr std::array<std::string_view, 4> kDiffVerdictNames = {"same", "rounding",
                                                                      "different", "inconclusive"};

inline Verdict as_verdict(DiffVerdict verdict) {
  constexpr std::array kVerdicts = {Verdict::Clean, Verdict::Clean, Verdict::Found,
                                    Verdict::Inconclusive};
  return kVerdicts[static_cast<size_t>(verdict)];
}

enum class DifferenceKind : uint8_t { Input, Graph, Kernel };
inline constexpr std::array<std::string_view, 3> kDifferenceKindNames = {"input", "graph",
                                                                         "kernel"};

// What one run has at a difference.
struct DifferenceSide {
  std::string input;            // Its name for the input, if it has it.
  std::optional<OpSummary> op;  // For an input, the first that reads it.
  std::optional<double> value;
  std::string label;
};

struct FirstDifference {
  DifferenceKind kind = DifferenceKind::Graph;
  std::string name{};  // Of the input or the op.
  std::string headline{};
  Both<DifferenceSide> sides{};
  std::optional<Shape> element{};  // Where the two values are.
  // Whether the difference goes with one run's value in the other. It always has a reason.
  Proof confirmed{};
  std::vector<std::string> notes{};
};

// A row of the two steps side by side.
struct AlignedOps {
  Both<std::optional<OpSummary>> ops;
  std::optional<double> error;  // Between their results, relative to their size.
  bool is_first_difference = false;
};

struct ComparedStep {
  int64_t step = 0;
  DiffVerdict verdict = DiffVerdict::Same;
  double drift = 0;  // How far apart the parameters were before it, relative to their size.
};

struct RunDiff {
  DiffVerdict verdict = DiffVerdict::Same;
  Both<std::string> runs;  // As they were given.
  std::vector<ComparedStep> steps;
  // Those of the last step compared.
  Both<std::string> traces;
  int64_t rank = 0;
  int64_t world_size = 1;

  std::optional<FirstDifference> first;
  std::string why_inconclusive;
  std::vector<std::string> notes;
  std::vector<AlignedOps> ops;  // Of the last step compared; only where the settings ask for it.
};

}  // namespace nanhunt
