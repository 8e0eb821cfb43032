// The HDF5 library can crash or loop on damaged metadata that has no checksum, as in the old file
// layout that h5repack and other writers use.
#pragma once

#include <array>
#include <csignal>
#include <string>

namespace nanhunt {

// While the guard exists, a crash or an endless loop prints `sentence` and exits with kUnusable.
class LibraryGuard {
 public:
  LibraryGuard(const std::string& sentence, int cpu_seconds);
  ~LibraryGuard();
  LibraryGuard(const LibraryGuard&) = delete;
  LibraryGuard& operator=(const LibraryGuard&) = delete;

 private:
  static constexpr std::array kSignals = {SIGSEGV, SIGBUS, SIGFPE, SIGABRT, SIGPROF};

  std::string line_;
  std::array<struct sigaction, kSignals.size()> earlier_{};
};

}  // namespace nanhunt
