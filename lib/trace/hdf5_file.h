// Guarded access to the datasets of an HDF5 file. Nothing here opens another file or a plug-in.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "trace/library_guard.h"
#include "trace/mapped_file.h"

namespace nanhunt {

bool has_hdf5_signature(const MappedFile& file);

class Hdf5File {
 public:
  // Throws NotATrace unless the file has a summary.
  explicit Hdf5File(const MappedFile& file);
  ~Hdf5File();
  Hdf5File(const Hdf5File&) = delete;
  Hdf5File& operator=(const Hdf5File&) = delete;

  // These three check the dataset's hash.
  std::vector<char> text(const char* name) const;
  std::vector<int64_t> integers(const char* name) const;
  std::vector<double> numbers(const char* name) const;

  struct Bytes {
    std::shared_ptr<std::byte> memory;
    int64_t size = 0;
  };
  // Mapped where the file's layout allows it, else read.
  Bytes bytes(const char* name) const;

 private:
  const MappedFile& file_;
  std::optional<LibraryGuard> guard_;
  int64_t id_ = -1;
};

inline constexpr const char* kSummaryDataset = "nanhunt_summary";

}  // namespace nanhunt
