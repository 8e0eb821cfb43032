#pragma once

#include <memory>

#include "kernels/backend.h"

namespace nanhunt {

// With `threads` 0, one thread for each core that the process may use.
std::unique_ptr<Backend> make_cpu_backend(int threads);

}  // namespace nanhunt
