// What nanhunt found. Every output format is made from these types alone.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <variant>

#include "graph/site.h"
#include "graph/summary.h"
#include "tensor/counts.h"

namespace nanhunt {

struct ElementMap;

struct RunHistory;
struct StepProfile;

struct OpSummary {
  int index = kNone;
  std::string name;
  std::string scope;
  std::string label;
  Phase phase = Phase::Forward;
  std::optional<TensorType> type;  // Of the result in question.
  Counts counts;
  std::optional<Frame> location;
};

struct OperandSummary {
  std::string name;
  TensorType type;
  std::optional<double> value;  // At the element in question, where the op works by element.
};

struct Related {
  std::string role;
  Frame frame;
  std::string label;
};

// The outcome of a proof. Where it could not be tried it has no value, and a reason.
struct Proof {
  std::optional<bool> holds;
  std::string reason;
};

// A statement of the user's source, rewritten.
struct SourceEdit {
  Frame frame;
  std::string text;  // In place of the text of the frame's statement.
};

// A change to the user's program or data.
struct Fix {
  std::string summary;
  Proof verified;
  std::string effect{};             // What the replay with the change gave.
  std::optional<Frame> location{};  // The line to change.
  std::string patch{};              // A unified diff of the user's file, or empty.
  std::vector<SourceEdit> edits{};  // What add_patches() makes `patch` from.
};

enum class OriginKind : uint8_t {
  Input,
  State,
  Setting,
  Rounding,
  IntegerOverflow,
  Uninitialised,
  Compiler,
  Op
};
inline constexpr std::array<std::string_view, 8> kOriginKindNames = {
    "input", "state", "setting", "rounding", "integer-overflow", "uninitialised", "compiler", "op"};

// Where the value first went wrong, while it was still finite.
struct Origin {
  OriginKind kind = OriginKind::Op;
  std::string name;  // Of the input, state or setting; else of the op.
  std::optional<double> value;
  std::string label;  // What is wrong there, with values: "999 rounds to 1000 in bfloat16".
  std::optional<Frame> location;  // For a leaf, the line that reads it.
  std::optional<int64_t> step;    // Since when it has been so, if that is known.
  Proof confirmed;  // Whether an ordinary value there keeps the fault from being born.

  struct Hop {
    OpSummary op;
    double value = 0;  // The element that the walk followed.
  };
  std::vector<Hop> path;  // From the origin up to the birth, which is left out.
};

// The members of one map in which the fault is born.
struct Members {
  MapKind kind = MapKind::Vmap;
  std::vector<int64_t> indexes;
};

// The samples in which the fault is born.
struct Samples {
  std::vector<int64_t> places;  // In the batch.
  std::vector<int64_t> ids{};   // In the data set; empty where they are not known.
  bool are_rows = true;         // Else each takes several rows, as a graph does.
  std::string guessed_from{};   // The input, if the recorder only guesses that it is the batch.

  bool operator==(const Samples& other) const { return places == other.places; }
};

// A figure for programs that read the report.
using Detail = std::variant<double, std::string, std::vector<double>, std::vector<std::string>>;

// What the rule of a cause has to say.
struct Description {
  std::string headline{};
  std::string label{};   // What happened at the location, with values.
  std::string advice{};  // What else to try; never replayed.
  std::vector<std::string> notes{};
  std::map<std::string, Detail> details{};  // The figures in the notes, for programs.
  std::vector<Related> related{};
  std::vector<std::string> limits{};  // The walks and searches that stopped at their limit.
};

struct Finding : Description {
  std::string cause;
  std::string trace;
  Phase phase = Phase::Forward;
  int64_t step = 0;
  int64_t rank = 0;
  int64_t world_size = 1;
  Shape iteration;
  std::vector<Members> members;
  bool handled = false;        // The program went on after it, with finite training.
  std::optional<Spike> spike;  // Where the step is finite, and only left the run's usual level.

  std::optional<OpSummary> op;
  int op_total = 0;
  std::string gradient_of;       // The name of the op whose derivative this op is part of.
  std::string tensor;            // The input that held the value, where no op made it.
  std::optional<Shape> element;  // The first bad one.
  std::vector<OperandSummary> operands;

  std::optional<Frame> location;
  std::vector<Frame> stack;

  std::vector<OpSummary> path;  // From the birth to the symptom.
  std::string symptom;
  std::optional<Samples> samples;
  // Whether the fault is not born in a replay with these rows replaced; empty if it was not tried.
  std::optional<bool> samples_verified;

  std::optional<Origin> origin;  // Empty where the birth is the fault, or nothing stands out.

  Proof confirmed;  // Proves the place, not the cause.
  // What removes the fault. Where no cure is known, it says what to look at, and has no proof.
  Fix fix;
  std::optional<Fix> stopgap;  // Only gets this step through.

  bool is_difference = false;  // Between two runs: it has no symptom and no fix.
  std::string trigger;         // For a trap that an audit found: the what-if that makes it fail.
  std::string fingerprint;     // The same for this fault in every run.
  std::shared_ptr<const ElementMap> bad_elements;  // Only in a report with a profile.
};

// Something wrong that is no failure: it made no NaN, or training went on without it.
struct Warning {
  std::string cause;
  std::string message;
  std::optional<OpSummary> op;
  std::optional<int64_t> step{};  // Only for one that the run log lists.
};

// What stands for the cause in a warning that the run log lists.
inline constexpr const char* kHandledWarning = "handled";
inline constexpr const char* kOutsideTrainingWarning = "outside-training";
inline constexpr const char* kSpikeWarning = "spike";

// A cause's page of the manual.
struct CausePage {
  std::string id;
  std::string summary;
  std::string text;
};

// What `nanhunt explain` shows.
struct CausePages {
  std::vector<CausePage> pages;
  bool is_index = false;  // The text then has only each page's summary.
};

enum class Verdict : uint8_t { Clean, Found, Inconclusive };
inline constexpr std::array<std::string_view, 3> kVerdictNames = {"clean", "found", "inconclusive"};

struct OpTally {
  int total = 0;
  int opaque = 0;
  std::map<std::string, int> opaque_by_name;
};

// The ranks of a distributed step, by their part in its failure.
struct RankRoles {
  int64_t total = 1;
  std::vector<int64_t> born;
  std::vector<int64_t> received;
  std::vector<int64_t> missing;
};

struct RunSummary {
  std::string id;
  std::string log;
  int64_t checked = 0;
  bool complete = true;  // Else more steps may have been checked than the log knows of.
};

enum class Command : uint8_t { Bisect, Audit, Diff };
inline constexpr std::array<std::string_view, 3> kCommandNames = {"bisect", "audit", "diff"};

struct Report {
  Command command = Command::Bisect;
  Verdict verdict = Verdict::Clean;
  std::string verdict_name;  // Empty unless the command has its own, as `rounding` is of diff.
  std::string trace;         // Empty where there was none to read.
  std::string conclusion;    // Empty where the step and its findings give one.
  std::optional<RunSummary> run;
  int64_t step = 0;
  OpTally ops;
  int traces_found = 0;
  int traces_replayed = 0;
  std::optional<int64_t> last_clean_step;
  std::vector<Finding> findings;
  std::vector<Warning> warnings;
  std::vector<std::string> notes;

  std::shared_ptr<const RunHistory> history;  // From the trace, if it holds earlier steps.

  std::optional<RankRoles> ranks;
  int arrival = kNone;  // The collective op through which another rank's NaN or Inf came.

  std::vector<Finding> accepted;               // The traps that a baseline lists.
  std::shared_ptr<const StepProfile> profile;  // Only where the settings ask for it.
};

}  // namespace nanhunt
