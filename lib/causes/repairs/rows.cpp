#include <algorithm>

#include "blame/rows.h"
#include "causes/repairs.h"

namespace nanhunt {
namespace {

void copy_row(const Tensor& batch, int64_t axis, int64_t from, int64_t to, Backend& backend) {
  Layout row = batch.layout;
  row.shape[axis] = 1;
  const auto row_at = [&](int64_t index) {
    return batch.with_layout({row.shape, row.strides, row.offset + index * row.strides[axis]});
  };
  const Tensor copy = backend.allocate(batch.dtype, row.shape);
  backend.copy(row_at(from), copy);
  backend.copy(copy, row_at(to));
}

}  // namespace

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
        const Tensor batch =
            editor.leaf(replay, input.view.value).with_layout(replay.trace().layout(input.view));
        for (const int64_t row : rows) {
          copy_row(batch, input.batch_axis, healthy, row, replay.backend());
        }
      }
    }
    return true;
  };
  repairs.push_back({cat("Replace ", numbered("row", rows),
                         " of the batch with a healthy row (row ", healthy, ")"),
                     apply, false, true});
}

}  // namespace nanhunt
