// The words that the formats share. None of this is escaped yet.
#pragma once

#include "finding/finding.h"
#include "report/source_root.h"

namespace nanhunt {

inline constexpr const char* kHandledSentence =
    "the program went on, and its training stayed finite";

// As in "nanhunt bisect".
std::string job_of(const Report& report);
// As in "found".
std::string verdict_of(const Report& report);
// As in "1 fault in step 3 (trace.h5, 958 ops)"; it follows the verdict.
std::string conclusion_of(const Report& report);

// "error", or "warning" for a trap or a fault that the program has handled.
const char* level_of(const Finding& finding);

// As in "src/train.py:31".
std::string file_and_line(const Frame& frame, const SourceRoot& sources);

struct Fact {
  std::string name;
  std::string text;
};
// All that is known about the finding, apart from its source lines and its help.
std::vector<Fact> facts_of(const Finding& finding);
// What the replay showed of the place of the birth, and of the origin.
std::string proof_of(const Finding& finding);
std::string proof_of(const Origin& origin);
std::string proof_of_difference(const Proof& proof);
// Whether no op of the step made the value.
bool is_leaf(const Origin& origin);
// "origin", or "possible origin" unless a replay has confirmed it.
std::string title_of(const Origin& origin);
// As in "`seen`: 2147483647 + 16 wraps around, since step 14".
std::string describe(const Origin& origin);

struct SourceExcerpt {
  enum class Role : uint8_t { Birth, Origin, Related };
  Role role = Role::Related;
  Frame frame;
  std::string label;
};
// The lines that a finding shows, in the order of the source.
std::vector<SourceExcerpt> excerpts_of(const Finding& finding);

// As in ", device 2"; empty for an op under no map.
std::string members_of(const Finding& finding);
// As in "row 1 of the batch (sample 137 of the data set)".
std::string describe(const Samples& samples);
// Whether the frame's line is one of those. Apart from the lines to change, no report holds the
// text of any other, since a caller's line may have a secret in it.
bool is_excerpt(const Frame& frame, const Finding& finding);
// The call within a frame's line, in bytes.
std::pair<size_t, size_t> call_span(const Frame& frame);

// The lines of a message that stands beside the source, as an annotation does.
std::vector<std::string> message_lines(const Finding& finding, const SourceRoot& sources);

}  // namespace nanhunt
