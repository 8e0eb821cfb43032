// Keeping the process within a limit on resident memory.
//
// Under a limit, large buffers are mapped from temporary files, and the trace from its own file. A
// background thread drops those pages whenever the limit comes near, and the kernel reads them back
// on the next access. The rest of the code is unaware of this, so results do not change.
#pragma once

#include <cstddef>
#include <cstdint>

namespace nanhunt {

// Call once, before any work. If the memory that cannot be paged out exceeds the limit, the process
// exits with kUnusable and a message.
void limit_resident_memory(int64_t bytes);
bool has_memory_limit();

// Writable memory, backed by a temporary file under a limit. Null if there is no address space;
// throws Error if the disk has no room.
std::byte* map_scratch(int64_t bytes);
// A file's contents, read-only. Null if it cannot be mapped, with errno set.
std::byte* map_file(int descriptor, int64_t bytes);
void unmap(std::byte* start, int64_t bytes);

}  // namespace nanhunt
