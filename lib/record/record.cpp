#include "record/record.h"

#include <fcntl.h>
#include <sys/wait.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <random>

#include "record/hook_folder.h"
#include "record/supervisor.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

struct RunIdentity {
  std::string run;
  double started = 0;
};

RunIdentity new_identity() {
  const auto now = std::chrono::system_clock::now();
  const std::time_t seconds = std::chrono::system_clock::to_time_t(now);
  std::tm local{};
  localtime_r(&seconds, &local);
  return {cat(std::put_time(&local, "%Y%m%d-%H%M%S-"), std::hex, std::setfill('0'), std::setw(8),
              std::random_device()()),
          std::chrono::duration<double>(now.time_since_epoch()).count()};
}

// Appends one event, and gives errno or 0. If the last line is unfinished, nothing is added, since
// the two lines would merge.
int append(const fs::path& log, const char* event, const Json& details, int flags = 0) {
  const Descriptor file(open(log.c_str(), O_RDWR | O_APPEND | O_CLOEXEC | flags, 0666));
  if (file < 0) {
    return errno;
  }
  char last = '\n';
  if (pread(file, &last, 1, lseek(file, 0, SEEK_END) - 1) == 1 && last != '\n') {
    return EIO;
  }
  Json json = {{"event", event}, {"process", cat("record-", getpid())}};
  json.update(details);
  const std::string line = json.dump() + '\n';
  const auto on_size_limit = std::signal(SIGXFSZ, SIG_IGN);
  const ssize_t written = write(file, line.data(), line.size());
  const int error = written < 0 ? errno : ENOSPC;
  std::signal(SIGXFSZ, on_size_limit);
  return written == std::ssize(line) ? 0 : error;
}

fs::path start_log(const RecordOptions& options, const RunIdentity& identity,
                   const fs::path& fallback) {
  const Json start = {{"format", kRunLogFormat},
                      {"run", identity.run},
                      {"started", identity.started},
                      {"way", "record"}};
  const std::string name = "run-" + identity.run + ".jsonl";
  const fs::path folder = trace_folder(options.path);
  std::error_code error;
  fs::create_directories(folder, error);
  const int problem = error ? error.value() : append(folder / name, "start", start, O_CREAT);
  if (problem == 0) {
    return (folder / name).lexically_normal();
  }
  fs::remove(folder / name, error);
  options.warn(cat(folder.string(), " cannot be written: ", std::strerror(problem),
                   "; steps are checked all the same, but no trace or run log will be left there"));
  const int next = append(fallback / name, "start", start, O_CREAT);
  require(next == 0, fallback.string(), " cannot be written: ", std::strerror(next));
  return fallback / name;
}

// The JSON for NANHUNT_RECORD, which the hooks read.
std::string settings_of(const RecordOptions& options, const RunIdentity& identity,
                        const fs::path& log) {
  Json settings = {{"path", fs::absolute(options.path).string()},
                   {"log", fs::absolute(log).string()},
                   {"run", identity.run},
                   {"started", identity.started},
                   {"from_step", options.from_step},
                   {"spikes", options.spikes},
                   {"keep_tensors", options.keep_tensors},
                   {"on_failure", options.on_failure == "stop" ? "raise" : options.on_failure},
                   {"ignore", options.ignore}};
  if (options.max_trace_bytes) {
    settings["max_trace_bytes"] = *options.max_trace_bytes;
  }
  if (options.keep_every) {
    settings["keep_every"] = *options.keep_every;
  }
  try {
    return settings.dump(-1, ' ', true);
  } catch (const Json::type_error&) {
    fail("the path ", fs::absolute(options.path).string(), " or a pattern is not UTF-8");
  }
}

}  // namespace

Recorded record(const RecordOptions& options) {
  const HookFolder hooks;
  const RunIdentity identity = new_identity();
  const fs::path log = start_log(options, identity, hooks.path());
  RunLogReader reader(log.string());
  reader.read_new_lines();
  int status = 0;
  try {
    setenv("NANHUNT_RECORD", settings_of(options, identity, log).c_str(), 1);
    hooks.put_first_on_python_path();
    status = supervise(options.command, reader, hooks.path());
  } catch (const Error&) {
    // A command that never ran must not become the folder's last run.
    std::error_code ignored;
    fs::remove(log, ignored);
    throw;
  }
  append(log, "exit",
         WIFSIGNALED(status) ? Json{{"signal", WTERMSIG(status)}}
                             : Json{{"status", WEXITSTATUS(status)}});
  return {status, run_of(reader.finish(), options.path)};
}

}  // namespace nanhunt
