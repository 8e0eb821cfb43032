#include "trace/hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace nanhunt {

uint64_t hash_bytes(const void* data, size_t size) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) {
    return hash_bytes_with_avx2(data, size);
  }
#endif
  return XXH3_64bits(data, size);
}

}  // namespace nanhunt
