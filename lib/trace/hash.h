#pragma once

#include <cstddef>
#include <cstdint>

namespace nanhunt {

// XXH3-64.
uint64_t hash_bytes(const void* data, size_t size);
// Only for hash_bytes(), which knows whether the processor can run it.
uint64_t hash_bytes_with_avx2(const void* data, size_t size);

}  // namespace nanhunt
