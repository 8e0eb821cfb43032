// What `show` has to say about a checkpoint.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "finding/finding.h"

namespace nanhunt {

struct TensorScan {
  std::string name;
  size_t file = 0;
  std::string_view dtype;  // A checkpoint has more types than DType.
  bool is_inexact = false;
  Shape shape;
  Counts counts;                     // Its max_abs is unknown if no element is finite, too.
  std::optional<int64_t> first_bad;  // A row-major position.
  int64_t float16_overflows = 0;     // Finite elements that round to Inf.
};

struct CheckpointScan {
  std::string path;
  std::vector<std::string> files;  // Those of a folder or an index are relative to the folder.
  int64_t bytes = 0;
  std::vector<TensorScan> tensors;  // In the order of their data.
  std::vector<std::string> notes;

  Verdict verdict() const {
    const auto is_bad = [](const TensorScan& tensor) { return tensor.counts.bad() > 0; };
    return std::ranges::any_of(tensors, is_bad) ? Verdict::Found : Verdict::Clean;
  }
};

}  // namespace nanhunt
