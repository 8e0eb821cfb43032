#include "session/paths.h"

#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "tensor/error.h"
#include "trace/file_kind.h"
#include "trace/runs.h"

namespace nanhunt {

std::string choose_trace(const std::string& argument) {
  std::error_code ignored;
  if (!argument.empty() && !std::filesystem::is_directory(argument, ignored)) {
    return argument;
  }
  const std::vector<std::string> paths(argument.empty() ? 0 : 1, argument);
  return default_trace(find_runs(paths, false)).path;
}

void require_writable(const std::string& path) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  require(!is_trace_or_log(path), path, " is a trace or a run log; it will not be overwritten");
  const bool has_content = fs::is_regular_file(path, ignored) && !fs::is_empty(path, ignored);
  require(!has_content || !is_checkpoint(kind_of(path)), path,
          " is a checkpoint; it will not be overwritten");
  require(!fs::is_directory(path, ignored), path, " cannot be written: it is a folder");
  const fs::path target =
      fs::exists(path, ignored) ? fs::path(path) : fs::absolute(path).parent_path();
  if (access(target.c_str(), W_OK) != 0) {
    fail(path, " cannot be written: ", std::strerror(errno));
  }
}

}  // namespace nanhunt
