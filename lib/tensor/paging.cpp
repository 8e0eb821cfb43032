#include "tensor/paging.h"

#include <fcntl.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <system_error>
#include <thread>

#include "tensor/error.h"
#include "tensor/exit_status.h"

namespace nanhunt {
namespace {

using namespace std::chrono_literals;

// Paging out starts at this share of the limit, since the workers touch more between two checks.
constexpr double kShareToFill = 0.7;

struct Pager {
  std::atomic<int64_t> limit = 0;
  std::mutex mutex;
  std::map<std::byte*, int64_t> backed_by_files;
};

// Never destroyed, since its thread runs until the process ends.
Pager& pager() {
  static auto* const instance = new Pager;
  return *instance;
}

struct Resident {
  int64_t all = 0;
  int64_t backed_by_files = 0;
};

Resident resident_memory() {
  int64_t mapped = 0;
  Resident pages;
  std::ifstream("/proc/self/statm") >> mapped >> pages.all >> pages.backed_by_files;
  return {pages.all * getpagesize(), pages.backed_by_files * getpagesize()};
}

void page_out() {
  const std::lock_guard lock(pager().mutex);
  for (const auto& [start, bytes] : pager().backed_by_files) {
    madvise(start, bytes, MADV_DONTNEED);
  }
  malloc_trim(0);
}

[[noreturn]] void watch_memory(int64_t limit) {
  while (true) {
    if (static_cast<double>(resident_memory().all) > kShareToFill * static_cast<double>(limit)) {
      page_out();
      if (const Resident left = resident_memory(); left.all - left.backed_by_files > limit) {
        exit_unusable(cat("nanhunt: this trace needs more than the ", limit >> 20,
                          " MiB of --max-memory for what cannot go to disk\n"));
      }
    }
    std::this_thread::sleep_for(2ms);
  }
}

std::byte* map_backed(int descriptor, int64_t bytes, int protection, int sharing) {
  void* start = mmap(nullptr, bytes, protection, sharing, descriptor, 0);
  if (start == MAP_FAILED) {
    return nullptr;
  }
  const std::lock_guard lock(pager().mutex);
  pager().backed_by_files[static_cast<std::byte*>(start)] = bytes;
  return static_cast<std::byte*>(start);
}

// The default is /var/tmp, because /tmp is often a tmpfs, which is memory too.
int open_temporary_file(int64_t bytes) {
  const char* chosen = std::getenv("TMPDIR");
  const std::string folder = chosen == nullptr || *chosen == '\0' ? "/var/tmp" : chosen;
  std::string path = folder + "/nanhunt-XXXXXX";
  const int descriptor = mkostemp(path.data(), O_CLOEXEC);
  int error = errno;
  if (descriptor >= 0) {
    unlink(path.c_str());
    // A full disk would otherwise show as a crash, on some later write.
    error = posix_fallocate(descriptor, 0, bytes);
    if (error == 0) {
      return descriptor;
    }
    close(descriptor);
  }
  fail("--max-memory cannot spill to ", folder, ": ", std::strerror(error),
       "; set TMPDIR to another folder");
}

}  // namespace

void limit_resident_memory(int64_t bytes) {
  if (pager().limit.exchange(bytes) == 0) {
    try {
      std::thread(watch_memory, bytes).detach();
    } catch (const std::system_error& error) {
      fail("--max-memory needs a thread, and there is no memory for one: ", error.what());
    }
  }
}

bool has_memory_limit() {
  return pager().limit > 0;
}

std::byte* map_scratch(int64_t bytes) {
  constexpr int kWritable = PROT_READ | PROT_WRITE;
  if (!has_memory_limit()) {
    void* start = mmap(nullptr, bytes, kWritable, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return start == MAP_FAILED ? nullptr : static_cast<std::byte*>(start);
  }
  const int descriptor = open_temporary_file(bytes);
  std::byte* start = map_backed(descriptor, bytes, kWritable, MAP_SHARED);
  close(descriptor);
  return start;
}

std::byte* map_file(int descriptor, int64_t bytes) {
  return map_backed(descriptor, bytes, PROT_READ, MAP_PRIVATE);
}

void unmap(std::byte* start, int64_t bytes) {
  const std::lock_guard lock(pager().mutex);
  pager().backed_by_files.erase(start);
  munmap(start, bytes);
}

}  // namespace nanhunt
