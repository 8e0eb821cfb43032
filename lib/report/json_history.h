// A run's history as JSON, for programs and for the page's script.
#pragma once

#include "finding/history.h"
#include "report/json_writing.h"

namespace nanhunt {

Json history_json(const RunHistory& history);
Json history_json(const HistoryReport& report);
// For the report of a trace: only the steps that led to its own.
Json lead_up_json(const RunHistory& history);

}  // namespace nanhunt
