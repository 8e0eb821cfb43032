// Reports for programs. schemas/report.schema.json describes them.
#pragma once

#include <ostream>

#include "finding/checkpoint.h"
#include "finding/history.h"
#include "finding/overview.h"
#include "finding/replay_report.h"
#include "finding/run_diff.h"

namespace nanhunt {

void write_json(std::ostream& out, const Report& report);
void write_json(std::ostream& out, const ReplayReport& report);
void write_json(std::ostream& out, const TraceOverview& overview);
void write_json(std::ostream& out, const OpDetail& detail);
void write_json(std::ostream& out, const OpList& list);
void write_json(std::ostream& out, const ScopeList& list);
void write_json(std::ostream& out, const TensorValues& tensor);
void write_json(std::ostream& out, const CheckpointScan& scan);
void write_json(std::ostream& out, const Reduction& reduction);
void write_json(std::ostream& out, const HistoryReport& report);

void write_json(std::ostream& out, const RunDiff& diff);
void write_json(std::ostream& out, const CausePages& pages);

}  // namespace nanhunt
