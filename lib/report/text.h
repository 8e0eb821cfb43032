// Reports for people.
#pragma once

#include "finding/overview.h"
#include "finding/replay_report.h"
#include "report/terminal.h"

namespace nanhunt {

void write_text(Terminal& out, const Finding& finding);
void write_text(Terminal& out, const Report& report);
// Its warnings and notes.
void write_remarks(Terminal& out, const Report& report);
void write_audit_text(Terminal& out, const Report& report);
void write_text(Terminal& out, const ReplayReport& report);
void write_text(Terminal& out, const TraceOverview& overview);
void write_text(Terminal& out, const OpDetail& detail);
void write_text(Terminal& out, const OpList& list);
void write_text(Terminal& out, const ScopeList& list);
void write_text(Terminal& out, const TensorValues& tensor);
void write_text(Terminal& out, const Reduction& reduction);

}  // namespace nanhunt
