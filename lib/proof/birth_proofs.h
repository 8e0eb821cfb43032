// Proofs that replay only as far as the birth: of the guilty rows, and of the origin.
#pragma once

#include "diagnose/fault.h"

namespace nanhunt {

// Whether the fault is not born once the finding's rows are replaced by a healthy one. Empty where
// that cannot be tried.
std::optional<bool> rows_are_guilty(Replay& base, const WhatIf& others, const Fault& fault);

// Gives the fault its origin, if one stands out and an ordinary value there is not seen to fail
// too. `replay` is the one that the fault was found in.
void add_origin(Replay& replay, Fault& fault);

}  // namespace nanhunt
