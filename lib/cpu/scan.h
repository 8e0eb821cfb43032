// The fast count of NaN and Inf.
#pragma once

#include <cstddef>

#include "tensor/counts.h"
#include "tensor/thread_pool.h"

namespace nanhunt::cpu {

// Adds that many packed elements to the counts.
void scan_packed(DType dtype, const std::byte* elements, int64_t count, Counts& counts);

Counts scan_tensor(ThreadPool& threads, const Tensor& tensor);

// Counts::merge, for a total that several threads add to.
void merge_shared(Counts& total, const Counts& part);

}  // namespace nanhunt::cpu
