#include "trace/mapped_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "tensor/error.h"
#include "tensor/paging.h"

namespace nanhunt {

int64_t size_of_input(const std::string& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) {
    require(errno != ENOENT, path, " does not exist");
    fail(path, " cannot be read: ", std::strerror(errno));
  }
  require(!S_ISDIR(status.st_mode), path, " is a folder, not a trace");
  require(S_ISREG(status.st_mode), path, " is not a regular file");
  require(status.st_size > 0, path, " is empty");
  return status.st_size;
}

MappedFile::MappedFile(std::string file_path) : path(std::move(file_path)) {
  const int64_t length = size_of_input(path);
  size = length;

  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  require(descriptor >= 0, path, " cannot be read: ", std::strerror(errno));
  std::byte* start = map_file(descriptor, length);
  const int error = errno;
  close(descriptor);
  require(start != nullptr, path, " cannot be mapped into memory: ", std::strerror(error));
  memory = {start, [length](std::byte* at) { unmap(at, length); }};
}

}  // namespace nanhunt
