// Proofs that replay only as far as the birth: of the rows of the batch, and of the origin.
#pragma once

#include "diagnose/fault.h"

namespace nanhunt {

// Whether the fault is not born once the finding's rows are replaced by a healthy one. Empty where
// that cannot be tried.
std::optional<bool> verify_rows(Replay& base, const WhatIf& others, const Fault& fault);

// The fault's finding with its origin, unless the fault is still born with an ordinary value there.
// `replay` is the one that the fault was found in.
Finding with_origin(Replay& replay, Fault& fault);

}  // namespace nanhunt
