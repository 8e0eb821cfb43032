// Keeping the process within a limit on resident memory.
//
// Under a limit, large buffers are mapped from temporary files, as the trace is from its own. A
// thread hands such pages back to the system whenever the limit comes near, and they are read in
// again when next touched. Nothing else has to know, so the answer cannot change.
#pragma once

#include <cstddef>
#include <cstdint>

namespace nanhunt {

// Call it once, before any work. If what cannot be paged out passes the limit, the process ends
// with exit status 2 and a sentence that says so.
void limit_resident_memory(int64_t bytes);
bool has_memory_limit();

// Writable memory, backed by a temporary file under a limit. Null if there is no address space;
// throws Error if the disk has no room.
std::byte* map_scratch(int64_t bytes);
// A file's contents, read-only. Null if it cannot be mapped, with errno set.
std::byte* map_file(int descriptor, int64_t bytes);
void unmap(std::byte* start, int64_t bytes);

}  // namespace nanhunt
