// The same hash, compiled for AVX2, where it is twice as fast.
#include "trace/hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace nanhunt {

uint64_t hash_bytes_with_avx2(const void* data, size_t size) {
  return XXH3_64bits(data, size);
}

}  // namespace nanhunt
