// The readers of traces and run logs: any input is read, or refused with an Error.
#include <sys/mman.h>

#include <sstream>

#include "history/history.h"
#include "report/json.h"
#include "report/text.h"
#include "trace/readers.h"

namespace {

void show_history(std::string_view text) {
  const nanhunt::Descriptor file(memfd_create("log", 0));
  nanhunt::require(write(file, text.data(), text.size()) == std::ssize(text), "no room");
  const nanhunt::RunLog log = nanhunt::read_run_log(nanhunt::cat("/proc/self/fd/", int{file}));
  const nanhunt::HistoryReport report{{nanhunt::history_of({log})}, {}};
  std::ostringstream out;
  nanhunt::Terminal terminal(out, false);
  nanhunt::write_text(terminal, report, 80);
  nanhunt::write_json(out, report);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  try {
    if (text.starts_with(R"({"event")")) {
      show_history(text);
      return 0;
    }
    nanhunt::Trace trace = nanhunt::read_text_form(text);
    nanhunt::validate(trace);
  } catch (const nanhunt::Error&) {
    return 0;
  }
  return 0;
}
