#include "record/record.h"

#include <fcntl.h>
#include <sys/wait.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <random>

#include "record/supervisor.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

// Every Python of the command runs this, also one that is old or lacks the package.
constexpr const char* kSiteCustomize = R"(import os
import sys


def _start():
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)
        _load_hooks()


def _load_hooks():
    if "NANHUNT_RECORD" not in os.environ:
        return
    try:
        from nanhunt.launch.boot import boot
    except (ImportError, SyntaxError) as error:
        sys.stderr.write(
            "nanhunt: %s cannot import the nanhunt package (%s), so nothing that it runs is "
            "recorded; install the package there\n" % (sys.executable, error)
        )
        if os.environ.get("NANHUNT_RECORD_PID") == str(os.getppid()):
            sys.stderr.flush()
            os._exit(2)
    else:
        boot()


_start()
)";

class HookFolder {
 public:
  HookFolder() {
    std::error_code error;
    std::string name = (fs::temp_directory_path(error) / "nanhunt-XXXXXX").string();
    require(!error, "there is no temporary folder; check TMPDIR: ", error.message());
    if (mkdtemp(name.data()) == nullptr) {
      fail("a temporary folder cannot be made: ", std::strerror(errno));
    }
    path_ = fs::absolute(name);
    std::ofstream file(path_ / "sitecustomize.py");
    file << kSiteCustomize;
    require(file.flush().good(), path_.string(), " cannot be written");
  }
  HookFolder(const HookFolder&) = delete;
  HookFolder& operator=(const HookFolder&) = delete;
  ~HookFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

struct Identity {
  std::string run;
  double started = 0;
};

Identity new_identity() {
  const auto now = std::chrono::system_clock::now();
  const std::time_t seconds = std::chrono::system_clock::to_time_t(now);
  std::tm local{};
  localtime_r(&seconds, &local);
  return {cat(std::put_time(&local, "%Y%m%d-%H%M%S-"), std::hex, std::setfill('0'), std::setw(8),
              std::random_device()()),
          std::chrono::duration<double>(now.time_since_epoch()).count()};
}

// Gives errno, or 0. After a torn line nothing is added, since that would join the two.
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

fs::path start_log(const RecordOptions& options, const Identity& identity, const fs::path& spare) {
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
  const int next = append(spare / name, "start", start, O_CREAT);
  require(next == 0, spare.string(), " cannot be written: ", std::strerror(next));
  return spare / name;
}

// JSON holds only UTF-8.
std::string settings_of(const RecordOptions& options, const Identity& identity,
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

void put_first_on_python_path(const fs::path& folder) {
  const char* before = std::getenv("PYTHONPATH");
  const std::string rest = before == nullptr || *before == '\0' ? "" : cat(":", before);
  setenv("PYTHONPATH", (folder.string() + rest).c_str(), 1);
}

}  // namespace

Recorded record(const RecordOptions& options) {
  const HookFolder hooks;
  const Identity identity = new_identity();
  const fs::path log = start_log(options, identity, hooks.path());
  RunLogReader reader(log.string());
  reader.read_on();
  int status = 0;
  try {
    setenv("NANHUNT_RECORD", settings_of(options, identity, log).c_str(), 1);
    put_first_on_python_path(hooks.path());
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
