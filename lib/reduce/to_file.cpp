#include <filesystem>

#include "inspect/inspect.h"
#include "reduce/reduce.h"
#include "session/paths.h"
#include "tensor/error.h"
#include "trace/file_kind.h"
#include "trace/write.h"

namespace nanhunt {

void check_target(const std::string& source, const std::string& target) {
  require_trace_suffix(target);
  std::error_code ignored;
  require(!std::filesystem::equivalent(source, target, ignored), target,
          " is the trace; it will not be overwritten");
  if (!is_reduced_trace(target)) {
    require_writable(target);
  }
}

Reduction reduce_to_file(Session& session, const ReduceOptions& options) {
  Reduction reduction;
  Trace reduced = options.whole ? session.trace() : reduce_step(session, reduction);
  reduced.summary.reduced = reduced.summary.reduced || !options.whole;
  if (options.strip) {
    strip(reduced);
  }
  write_trace(reduced, options.target);
  reduced.path = options.target;
  reduction.before = overview_of(session.trace());
  reduction.after = overview_of(reduced);
  reduction.bytes_before = static_cast<int64_t>(std::filesystem::file_size(session.trace().path));
  reduction.bytes_after = static_cast<int64_t>(std::filesystem::file_size(options.target));
  return reduction;
}

}  // namespace nanhunt
