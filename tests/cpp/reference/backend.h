#pragma once

#include <memory>

#include "kernels/backend.h"

namespace nanhunt {

// Slow and plainly correct: computes each primitive in float64 and rounds its result once.
std::unique_ptr<Backend> make_reference_backend();

}  // namespace nanhunt
