#include "graph/limits.h"

#include <sys/sysinfo.h>

#include "graph/blocks.h"
#include "tensor/error.h"

namespace nanhunt {

void require_tensors_fit(const Trace& trace, int64_t memory_bytes) {
  const auto require_fit = [&](int64_t elements, int64_t element_bytes) {
    require(elements * element_bytes <= memory_bytes, trace.path, " has a tensor of ", elements,
            " elements, which does not fit into ", memory_bytes >> 20, " MiB of memory");
  };
  for (int value = 0; value < std::ssize(trace.values); ++value) {
    if (!trace.extent(value).is_empty()) {
      require_fit(trace.values[value].size, info(trace.values[value].dtype).bytes);
    }
  }
  // Views and the inside of an op need not be stored, but blame takes a byte for each element.
  for (const ViewType& view : trace.view_types) {
    require_fit(element_count(view.type.shape), 1);
  }
  for (const Body& body : trace.bodies) {
    int64_t largest = 0;
    for (int slot = 0; slot < body.slot_count(); ++slot) {
      largest = std::max(largest, element_count(body.type(slot).shape));
    }
    const auto blocks = largest > memory_bytes ? Blocks::of(body) : nullptr;
    require_fit(blocks ? blocks->largest() : largest, 1);
  }
}

int64_t machine_memory() {
  struct sysinfo machine {};
  if (sysinfo(&machine) != 0) {
    return INT64_MAX;
  }
  return static_cast<int64_t>((machine.totalram + machine.totalswap) * machine.mem_unit);
}

}  // namespace nanhunt
