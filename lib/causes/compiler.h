// What is said of a failure that only the compiled run has.
#pragma once

#include "blame/compiled_failure.h"
#include "finding/finding.h"

namespace nanhunt {

// Writes the cause, the origin and the advice into a finding that has its place already.
// `search` is null where no what-if could be tried.
void blame_compiler(const Trace& trace, const CompiledFailure& failure, const Reproduction* search,
                    Finding& finding);

}  // namespace nanhunt
