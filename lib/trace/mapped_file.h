#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace nanhunt {

// Throws Error, with a whole sentence, unless it is a regular file with something in it.
int64_t size_of_input(const std::string& path);

// A whole file, read-only in memory.
struct MappedFile {
  // Throws Error, with a whole sentence, if the file is missing, unreadable or empty.
  explicit MappedFile(std::string file_path);

  std::string_view text() const { return {reinterpret_cast<const char*>(memory.get()), size}; }

  std::string path;
  std::shared_ptr<std::byte> memory;
  size_t size = 0;
};

}  // namespace nanhunt
