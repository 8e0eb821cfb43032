// Whatever passes validation can be replayed, blamed, repaired and reported.
#include <sstream>

#include "bisect/bisect.h"
#include "graph/limits.h"
#include "report/json.h"
#include "report/text.h"
#include "trace/readers.h"

namespace {

constexpr int64_t kSmallBytes = 1 << 15;

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace nanhunt;
  try {
    Trace trace = read_text_form({reinterpret_cast<const char*>(data), size});
    validate(trace);
    require_tensors_fit(trace, kSmallBytes);
    Settings settings;
    settings.threads = 1;
    settings.replay = size % 8 != 0;
    Session session(std::move(trace), settings);
    const Report report = bisect_step(session);
    std::ostringstream out;
    Terminal terminal(out, false);
    write_text(terminal, report, Verbosity::Verbose);
    write_json(out, report);
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
