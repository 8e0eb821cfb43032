// The options of the subcommands that replay.
#pragma once

#include "commands.h"
#include "output.h"
#include "session/paths.h"
#include "session/session.h"
#include "trace/runs.h"

namespace nanhunt {

// Turns a size such as 1.5GB into its number of bytes.
CLI::Validator as_size();

class EngineOptions {
 public:
  void add_to(CLI::App& command);
  // Only the threads and the memory.
  void add_limits_to(CLI::App& command);
  Settings settings() const;

 private:
  std::string device_ = "cpu";
  std::string precision_ = "recorded";
  int threads_ = 0;
};

}  // namespace nanhunt
