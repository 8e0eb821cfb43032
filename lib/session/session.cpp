#include "session/session.h"

#include "replay/precision.h"
#include "tensor/error.h"
#include "tensor/thread_pool.h"
#include "trace/read.h"

namespace nanhunt {
namespace {

// About a third of a second.
constexpr int64_t kWorkWithoutReplay = 150'000'000;

}  // namespace

Session::Session(const std::string& path, const Settings& settings)
    : Session(read_trace(path), settings) {}

Session::Session(Trace trace, const Settings& settings)
    : settings_(settings),
      backend_(open_backend(settings.device, settings.threads)),
      trace_(std::move(trace)) {
  set_host_threads(settings.threads);
  if (!settings.second_device.empty()) {
    second_backend_ = open_backend(settings.second_device, settings.threads);
  }
  if (settings.replay) {
    verify_tensors(trace_);
  }
  require(!trace_.is_partial() || !(settings.precision || second_backend_), trace_.path,
          " omits tensors to stay within max_trace_bytes, and ",
          settings.precision ? "--precision" : "--compare", " needs them all");
  if (settings.precision) {
    widen(trace_, *settings.precision);
  }
}

Backend* Session::second_backend() {
  if (!second_backend_ && as_device(*backend_) != nullptr) {
    second_backend_ = open_backend("cpu", settings_.threads);
  }
  return second_backend_.get();
}

ReplayOptions Session::replay_options() {
  ReplayOptions options;
  if (!settings_.replay) {
    options.work_limit = kWorkWithoutReplay;
    options.before_stored_use = [this](int tensor) { verify_tensor(trace_, tensor); };
  }
  if (settings_.on_progress) {
    options.on_progress = [this](int done, int total) {
      settings_.on_progress(task_, done, total);
    };
  }
  return options;
}

}  // namespace nanhunt
