// Perturbations that stand for another batch.
#pragma once

#include "audit/auditor.h"
#include "blame/rows.h"

namespace nanhunt {

enum class Rows : uint8_t { First, All };

// The input's rows from `first` on, `count` of them.
Layout rows_of_input(const Trace& trace, const Input& input, int64_t first, int64_t count);
Layout rows_of_input(const Trace& trace, const Input& input, Rows rows);

// As in "a row of `mask` is all false".
Perturbation filled(const Auditor& auditor, const Input& input, Rows rows, double value);
// The next `count` rows of each input are copies of its first. It has no description.
Perturbation first_row_repeated(const Auditor& auditor, const std::vector<const Input*>& inputs,
                                int64_t count);

// What padding could look like: 0, an extreme of this batch, or a number that one of the masks
// among `sources` compares with.
std::set<double> padding_values(const Auditor& auditor, const Input& input,
                                const std::vector<View>& sources);

// The inputs of the batch that any of the views is computed from.
std::vector<const Input*> batch_behind(const Trace& trace, const std::vector<View>& views);

}  // namespace nanhunt
