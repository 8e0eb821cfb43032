#include "trace/write.h"

#include <unistd.h>

#include <filesystem>

#include "tensor/error.h"
#include "trace/file_kind.h"
#include "trace/graph_writing.h"

namespace nanhunt {

void require_trace_suffix(const std::string& path) {
  require(has_h5_suffix(path) || path.ends_with(".json"), path,
          " must end in .h5, or in .json for the text form");
}

void write_trace(const Trace& trace, const std::string& path) {
  require_trace_suffix(path);
  const std::string unfinished = cat(path, ".", getpid(), ".part");
  std::error_code error;
  try {
    if (has_h5_suffix(path)) {
      write_hdf5_form(trace, unfinished);
    } else {
      write_text_form(trace, unfinished);
    }
    std::filesystem::rename(unfinished, path, error);
    require(!error, error.message());
  } catch (const Error& problem) {
    std::filesystem::remove(unfinished, error);
    fail(path, " cannot be written: ", problem.what());
  }
}

}  // namespace nanhunt
