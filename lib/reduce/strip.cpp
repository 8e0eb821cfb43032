#include "reduce/reduce.h"
#include "tensor/error.h"

namespace nanhunt {

void strip(Trace& trace) {
  // Line numbers stay, and files keep apart, so that the owner can still find the place.
  std::map<std::string, size_t> files;
  for (Frame& frame : trace.frames) {
    const size_t number = files.emplace(frame.file, files.size() + 1).first->second;
    frame = {cat("file", number), frame.line, "", "", 0, 0, frame.user};
  }
  for (Site& site : trace.sites) {
    site.arguments.clear();
    site.label.clear();
  }
  for (size_t number = 0; number < trace.regions.size(); ++number) {
    trace.regions[number].name = cat("region", number + 1);
  }
  if (trace.raised) {
    trace.raised->message.clear();
  }
  Summary& summary = trace.summary;
  summary.run.clear();
  summary.host.clear();
  summary.started = 0;
  summary.notes.clear();
}

}  // namespace nanhunt
