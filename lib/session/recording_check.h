// Checking a replay against its recording.
#pragma once

#include "finding/replay_report.h"
#include "replay/replay.h"

namespace nanhunt {

// Where one is finite and the other is not, or only one raised, or the losses are far apart. The
// counts themselves may differ: the order of a sum decides between Inf and NaN.
std::vector<Disagreement> disagreements(const Replay& replay);

// Says so if ops that agree in that sense have other counts than the recorded ones.
void note_other_counts(const Replay& replay, std::vector<std::string>& notes);

// The recorder's notes, and what limits any answer about this trace.
std::vector<std::string> notes_on(const Trace& trace);

}  // namespace nanhunt
