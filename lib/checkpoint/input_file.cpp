#include "checkpoint/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstring>

#include "tensor/error.h"
#include "trace/mapped_file.h"

namespace nanhunt {
namespace {

constexpr const char* kChanged = " changed while it was read; try again once it is saved";

}  // namespace

InputFile::InputFile(std::string path)
    : path_(std::move(path)),
      size_(size_of_input(path_)),
      descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC)) {
  require(descriptor_ >= 0, path_, " cannot be read: ", std::strerror(errno));
}

InputFile::Stamp InputFile::stamp() const {
  struct stat status {};
  fstat(descriptor_, &status);
  return {static_cast<int64_t>(status.st_ino), status.st_size, status.st_mtim.tv_sec,
          status.st_mtim.tv_nsec};
}

void InputFile::require_unchanged(const Stamp& earlier) const {
  require(stamp() == earlier, path_, kChanged);
}

void InputFile::read(int64_t offset, int64_t bytes, void* target) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(descriptor_, static_cast<char*>(target) + done, bytes - done, offset + done);
    if (count < 0) {
      fail(path_, " cannot be read: ", std::strerror(errno));
    }
    require(count > 0, path_, kChanged);
    done += count;
  }
}

std::string InputFile::text(int64_t offset, int64_t bytes) const {
  std::string text(bytes, '\0');
  read(offset, bytes, text.data());
  return text;
}

}  // namespace nanhunt
