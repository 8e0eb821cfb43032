// The rows of a step's batch, and which elements belong to each.
#pragma once

#include "blame/structure.h"
#include "finding/finding.h"
#include "replay/edits.h"

namespace nanhunt {

// The inputs that have a part for each sample. As in reports, a row stands for a sample.
struct Batch {
  struct Part {
    const Input* input = nullptr;
    Layout layout;
    int64_t axis = 0;
    int64_t first_row = 0;

    int64_t row_count() const;
    // For each element, in row-major order.
    std::vector<int32_t> rows() const;
  };
  std::vector<Part> parts;
  int64_t size = 0;
  std::string remark{};  // How the rows are counted, where that is not along the given axis.

  // Along the axes that the trace gives, with the size that most inputs share. The rows of one
  // device of a `pmap`, or of one accumulated batch, follow those of another.
  static Batch of(const Trace& trace);
  // The same inputs, read as time-major. It has no parts if their shapes do not allow that.
  Batch along_second_axis(const Trace& trace) const;

  Samples samples(const std::vector<int64_t>& rows) const;
  // Replaces each row by one of the first `replacements` from the same batch. Empty if there is
  // none, or the samples differ in size.
  std::optional<WhatIf> with_rows_replaced(Replay& replay, const std::vector<int64_t>& rows,
                                           const std::vector<int64_t>& replacements) const;
};

// The row of each element of a tensor, as one Mask for each hexadecimal digit of the row's number.
// A mark holds the digit and its complement: row 5 is 0b1010'0101. When the marks of two rows are
// merged by OR, the halves are no longer complements, which shows that the element mixes rows.
struct RowLabels {
  static constexpr int64_t kMixed = -2;
  std::vector<Mask> digits;

  // kNone for an element of no row.
  int64_t at(int64_t position) const;
  // Whether some elements have a row, and none mixes several.
  bool are_separate() const;
};

// The places must have no block. Throws Unavailable.
std::vector<RowLabels> label_rows(Replay& replay, const Batch& batch,
                                  const std::vector<Place>& places);

}  // namespace nanhunt
