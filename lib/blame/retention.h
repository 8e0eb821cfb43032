#pragma once

#include <memory>

#include "replay/retention.h"

namespace nanhunt {

// For ReplayOptions. It keeps the operands and results of the ops that give NaN or Inf, which are
// what blame reads.
std::shared_ptr<Retention> keep_for_blame(const Trace& trace);

}  // namespace nanhunt
