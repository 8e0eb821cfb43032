// A trace, opened for work.
#pragma once

#include "replay/replay.h"
#include "session/devices.h"

namespace nanhunt {

struct Settings {
  std::string device = "cpu";
  std::string second_device;  // To compare with; empty for none.
  int threads = 0;
  std::optional<DType> precision;  // Empty for as recorded.
  bool replay = true;              // If false, only the recording and a little work near the birth.
  bool profile = false;            // Whether a report gets what the HTML page plots.
  // Called often during long work.
  std::function<void(const std::string& task, int done, int total)> on_progress;
};

class Session {
 public:
  // Throws Error if the file or the device cannot be used.
  Session(const std::string& path, const Settings& settings);
  Session(Trace trace, const Settings& settings);

  const Trace& trace() const { return trace_; }
  const Settings& settings() const { return settings_; }
  Backend& backend() const { return *backend_; }
  // The device that was named to compare with, else the CPU if the first is a GPU, else null.
  Backend* second_backend();

  ReplayOptions replay_options();
  // Names the work that progress is reported for.
  void set_task(std::string task) { task_ = std::move(task); }

 private:
  Settings settings_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Backend> second_backend_;
  Trace trace_;
  std::string task_ = "replaying";
};

}  // namespace nanhunt
