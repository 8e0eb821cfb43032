#include "options.h"

#include <unistd.h>

#include <map>

#include "progress.h"
#include "tensor/error.h"
#include "tensor/paging.h"

namespace nanhunt {

namespace {

void limit_memory(double bytes) {
  require(bytes >= 64e6 && bytes < 0x1p63, "--max-memory must be at least 64MB, and below 8 EiB");
  limit_resident_memory(static_cast<int64_t>(bytes));
}

}  // namespace

// CLI11's own AsSizeValue takes only whole numbers.
CLI::Validator as_size() {
  std::map<std::string, double> units = {{"b", 1}};
  double decimal = 1;
  double binary = 1;
  for (const std::string prefix : {"k", "m", "g", "t", "p"}) {
    units[prefix] = units[prefix + "b"] = decimal *= 1000;
    units[prefix + "i"] = units[prefix + "ib"] = binary *= 1024;
  }
  return CLI::AsNumberWithUnit(units).description("");
}

void EngineOptions::add_to(CLI::App& command) {
  command.add_option("--device", device_, "Where to replay (default: cpu)")
      ->type_name("cpu|cuda[:N]");
  command.add_option("--precision", precision_, "Replay narrower floats in this type")
      ->check(CLI::IsMember({"recorded", "float32", "float64"}));
  add_limits_to(command);
}

void EngineOptions::add_limits_to(CLI::App& command) {
  command.add_option("--threads", threads_, "Threads to use (default: one for each core)")
      ->check(CLI::Range(1, 1024));
  command
      .add_option_function<double>("--max-memory", limit_memory,
                                   "Stay within this much memory, as in 1.5GB, by spilling to disk")
      ->transform(as_size())
      ->type_name("SIZE");
}

Settings EngineOptions::settings() const {
  Settings settings;
  settings.device = device_;
  settings.threads = threads_;
  if (precision_ != "recorded") {
    settings.precision = parse_dtype(precision_);
  }
  if (isatty(STDERR_FILENO) != 0) {
    settings.on_progress = show_progress;
  }
  return settings;
}

}  // namespace nanhunt
