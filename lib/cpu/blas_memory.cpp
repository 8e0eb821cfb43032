// When OpenBLAS cannot map a work buffer it tries again for ever. The linker sends its calls
// through here (see lib/CMakeLists.txt), where the first refusal becomes an Error.
#include <sys/mman.h>

#include <cerrno>

#include "tensor/error.h"

namespace nanhunt::cpu {
namespace {

thread_local bool allocates_for_blas = false;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the names are the linker's.
extern "C" {

// A shared OpenBLAS need not export it.
__attribute__((weak)) void* __real_blas_memory_alloc(int position);
void* __real_mmap(void* start, size_t bytes, int protection, int flags, int file, off_t offset);

void* __wrap_blas_memory_alloc(int position) {
  allocates_for_blas = true;
  void* buffer = __real_blas_memory_alloc(position);
  allocates_for_blas = false;
  return buffer;
}

void* __wrap_mmap(void* start, size_t bytes, int protection, int flags, int file, off_t offset) {
  void* mapped = __real_mmap(start, bytes, protection, flags, file, offset);
  if (mapped == MAP_FAILED && errno == ENOMEM && allocates_for_blas && (flags & MAP_HUGETLB) == 0) {
    allocates_for_blas = false;
    fail("there is not enough memory: each thread needs ", bytes >> 20,
         " MiB of address space for matrix products; raise `ulimit -v`, or lower --threads");
  }
  return mapped;
}
}
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace nanhunt::cpu
