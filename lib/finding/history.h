// The course of a run: its measures over time, its events, and what moved before each.
#pragma once

#include <optional>

#include "graph/curve.h"

namespace nanhunt {

struct MovedParameter {
  std::string name;
  double usual = 0;
  double value = 0;  // At the step of the move.
  Curve curve;
};

enum class MoveKind : uint8_t {
  First,     // Ahead of the others.
  Together,  // With many of the others.
  Gradual,   // At no one step. These grew most.
};
inline constexpr std::array<std::string_view, 3> kMoveKindNames = {"first", "together", "gradual"};

// Parameters whose weights, or whose gradients, left their usual norm at the same time.
struct ParameterMove {
  MoveKind kind = MoveKind::First;
  Measure measure = Measure::GradientNorm;
  int64_t after = 0;  // The last step at which they were seen at their usual norm.
  int64_t step = 0;
  int64_t count = 0;
  int64_t total = 0;
  std::vector<MovedParameter> parameters{};  // The few that moved most, in that order.
};

// The ranks whose loss left that of the others first.
struct RankDeparture {
  std::vector<int64_t> ranks;
  int64_t step = 0;
  double value = 0;   // Of the first of them.
  double others = 0;  // The others' highest around that step.
};

struct RunEvent {
  std::string kind;  // "failure", "spike", "handled", "warning" or "end".
  int64_t step = 0;
  std::string message;
  size_t timeline = 0;
  std::vector<int64_t> ranks{};  // Those that logged it.
  std::string trace{};
  std::optional<int64_t> since{};  // For a spike: the last step at the usual level.

  int64_t lead_up_from = 0;            // The first of the steps that are worth a close look.
  bool has_norms = false;              // Whether those of each parameter are known before it.
  std::vector<ParameterMove> moves{};  // The earliest first.
  std::optional<RankDeparture> departure{};

  bool has_lead_up() const { return kind != "handled" && kind != "warning"; }
};

// The steps of one watcher. The ranks of a job share a timeline.
struct Timeline {
  std::string name;
  std::string framework;
  int64_t first_step = 0;
  int64_t last_step = -1;
  Curves curves{};                         // Those of the lowest rank.
  std::map<int64_t, Curve> rank_losses{};  // Empty unless there are several.
};

struct RunHistory {
  std::string run;
  std::vector<std::string> files;  // Its logs, or else a trace.
  std::optional<int64_t> checked;  // Not known of a trace.
  bool complete = true;
  std::vector<Timeline> timelines;
  std::vector<RunEvent> events;  // By step.
  std::vector<std::string> notes;

  // The first failure, else the first spike, else a move before the end. It may be null.
  const RunEvent* main_event() const;
  // The places of so many at most: those with a failure or a spike, and then the latest.
  std::vector<size_t> timelines_to_show(size_t most) const;
};

struct HistoryReport {
  std::vector<RunHistory> runs;
  std::vector<std::string> notes;
};

// As in "gradient norm".
std::string title_of(Measure measure);
// As in "train_step (pytorch), steps 0 to 279".
std::string title_of(const Timeline& timeline);
// As in "280 steps checked; it has ended".
std::string state_of(const RunHistory& history);
// Which rank and which parameter moved first.
std::vector<std::string> lead_up_of(const RunEvent& event);

}  // namespace nanhunt
