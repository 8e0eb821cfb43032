#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "trace/descriptor.h"

namespace nanhunt {

// A file that is read in chunks. A mapping would count as the process's memory, and would crash it
// if a trainer saved over the file meanwhile.
class InputFile {
 public:
  // Differs once the file has been written to or replaced.
  using Stamp = std::array<int64_t, 4>;

  // Throws Error, with a whole sentence, if the file is missing, unreadable or empty.
  explicit InputFile(std::string path);

  int64_t size() const { return size_; }
  Stamp stamp() const;
  void require_unchanged(const Stamp& earlier) const;

  // Several threads may call these.
  void read(int64_t offset, int64_t bytes, void* target) const;
  std::string text(int64_t offset, int64_t bytes) const;

 private:
  std::string path_;
  int64_t size_;
  Descriptor descriptor_;
};

}  // namespace nanhunt
