// Reports for people.
#pragma once

#include "finding/checkpoint.h"
#include "finding/history.h"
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
void write_text(Terminal& out, const CheckpointScan& scan);
void write_text(Terminal& out, const Reduction& reduction);
void write_text(Terminal& out, const CausePages& pages);
void write_text(Terminal& out, const HistoryReport& report, int64_t columns);
// The steps that led to a trace's own, in a few lines.
void write_lead_up(Terminal& out, const RunHistory& history);

}  // namespace nanhunt
