// The notes under a finding's source lines in the text report.
#pragma once

#include "report/terminal.h"

namespace nanhunt {

struct Note {
  std::string text;
  Tone tone = Tone::Plain;
};

// The three that matter most.
std::vector<Note> main_notes(const Finding& finding);
std::vector<Note> all_notes(const Finding& finding);

}  // namespace nanhunt
