// Which parameter and which rank moved first. docs/history.md states the rules.
#pragma once

#include "finding/history.h"

namespace nanhunt {

// The earliest move of the weights, and that of the gradients, before the event.
std::vector<ParameterMove> moves_before(const RunEvent& event, const ParameterCurves& norms);

std::optional<RankDeparture> departure_before(const RunEvent& event,
                                              const std::map<int64_t, Curve>& losses);

}  // namespace nanhunt
