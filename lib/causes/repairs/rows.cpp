#include <algorithm>

#include "blame/rows.h"
#include "causes/repairs.h"

namespace nanhunt {

void add_row_replacement(Repairs& repairs, Replay& replay, const std::vector<int64_t>& rows) {
  const Trace& trace = replay.trace();
  // The batch size is the row count that most inputs share.
  std::map<int64_t, int> votes;
  for (const Input& input : trace.inputs) {
    if (input.role == InputRole::Batch && row_count(trace, input) > rows.back()) {
      ++votes[row_count(trace, input)];
    }
  }
  int64_t healthy = 0;
  while (std::ranges::binary_search(rows, healthy)) {
    ++healthy;
  }
  const auto most =
      std::ranges::max_element(votes, {}, [](const auto& vote) { return vote.second; });
  if (most == votes.end() || healthy >= most->first) {
    return;
  }
  const auto apply = [&replay, rows, healthy, size = most->first](Editor& editor) {
    for (const Input& input : replay.trace().inputs) {
      if (input.role == InputRole::Batch && row_count(replay.trace(), input) == size) {
        editor.copy_rows(replay, input.view.value, replay.trace().layout(input.view),
                         input.batch_axis, Shape(rows.size(), healthy), rows);
      }
    }
    return true;
  };
  repairs.push_back({cat("Replace ", numbered("row", rows),
                         " of the batch with a healthy row (row ", healthy, ")"),
                     apply, false, true});
}

}  // namespace nanhunt
