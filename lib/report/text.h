// Reports for people.
#pragma once

#include "finding/overview.h"
#include "finding/replay_report.h"
#include "report/terminal.h"

namespace nanhunt {

enum class Verbosity : uint8_t { Brief, Verbose };

void write_text(Terminal& out, const Finding& finding, Verbosity verbosity);
void write_text(Terminal& out, const Report& report, Verbosity verbosity);
void write_text(Terminal& out, const ReplayReport& report);
void write_text(Terminal& out, const TraceOverview& overview);
void write_text(Terminal& out, const OpDetail& detail);
void write_text(Terminal& out, const OpList& list);
void write_text(Terminal& out, const ScopeList& list);
void write_text(Terminal& out, const TensorValues& tensor);
void write_text(Terminal& out, const Reduction& reduction);

}  // namespace nanhunt
