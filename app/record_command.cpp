// Runs a command whose Pythons load nanhunt's hooks. They report back through a mailbox file.
#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>
#include <tuple>
#include <utility>

#include "diagnose/bisect.h"
#include "options.h"
#include "report/terminal.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;
using std::chrono::seconds;

// How long a command gets to end by itself once a failure is caught, and then after SIGTERM.
constexpr seconds kGrace{15};
// The same for a launcher whose training process has already gone.
constexpr seconds kLauncherGrace{2};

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

struct RecordOptions {
  std::string path = "nanhunt-traces";
  int64_t from_step = 0;
  std::optional<int64_t> keep_every;
  std::string keep_tensors = "all";
  std::vector<std::string> command;
};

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
  fs::path mailbox() const { return path_ / "mailbox"; }

 private:
  fs::path path_;
};

struct Mail {
  bool saw_step = false;
  std::vector<std::string> traces;  // Of the first failure that was caught: one for each rank.
  std::string headline;
  pid_t catcher = 0;
  std::string why_blind;  // Empty unless a failure could have gone unseen.
};

// nanhunt/launch/mailbox.py describes the events.
Mail read_mail(const HookFolder& folder) {
  Mail mail;
  std::vector<nlohmann::json> blind;
  std::map<pid_t, std::string> trained_with;
  std::ifstream file(folder.mailbox());
  for (std::string line; std::getline(file, line);) {
    const auto letter = nlohmann::json::parse(line, nullptr, false);
    if (!letter.is_object()) {
      continue;  // Still being written.
    }
    const std::string event = letter.value("event", "");
    if (event == "blind") {
      blind.push_back(letter);
    } else if (event == "stepped") {
      mail.saw_step = true;
      if (letter.value("trains", false)) {
        trained_with[letter.value("pid", 0)] = letter.value("framework", "");
      }
    } else if (event == "caught" && mail.traces.empty()) {
      mail.traces = letter.value("traces", std::vector<std::string>());
      mail.headline = letter.value("headline", "");
      mail.catcher = letter.value("pid", 0);
    }
  }
  // Frameworks import each other, and one that a process does not train with hides nothing.
  const auto matters = [&](const nlohmann::json& letter) {
    const auto trained = trained_with.find(letter.value("pid", 0));
    const auto framework = letter.value("framework", nlohmann::json());
    return framework.is_null() || trained == trained_with.end() || framework == trained->second;
  };
  if (const auto first = std::ranges::find_if(blind, matters); first != blind.end()) {
    mail.why_blind = first->value("reason", "");
  }
  return mail;
}

void set_environment(const RecordOptions& options, const HookFolder& folder) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  std::random_device random;
  nlohmann::json settings = {{"path", fs::absolute(options.path).string()},
                             {"from_step", options.from_step},
                             {"keep_tensors", options.keep_tensors},
                             {"run", cat(random(), "-", random())},
                             {"started", now.count()},
                             {"mailbox", folder.mailbox().string()}};
  if (options.keep_every) {
    settings["keep_every"] = *options.keep_every;
  }
  const char* before = std::getenv("PYTHONPATH");
  const std::string rest = before == nullptr || *before == '\0' ? "" : cat(":", before);
  setenv("PYTHONPATH", (folder.path().string() + rest).c_str(), 1);
  setenv("NANHUNT_RECORD", settings.dump().c_str(), 1);
  setenv("NANHUNT_RECORD_PID", std::to_string(getpid()).c_str(), 1);
}

// While it lives, the signals that are meant for the command wait to be passed on.
class HeldSignals {
 public:
  HeldSignals() {
    sigemptyset(&held_);
    for (const int number : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGCHLD}) {
      sigaddset(&held_, number);
    }
    // If it is ignored, the command's status is thrown away.
    std::ignore = std::signal(SIGCHLD, SIG_DFL);
    pthread_sigmask(SIG_BLOCK, &held_, &before_);
  }
  HeldSignals(const HeldSignals&) = delete;
  HeldSignals& operator=(const HeldSignals&) = delete;
  ~HeldSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

  const sigset_t& before() const { return before_; }

  // Waits a moment for one.
  void pass_on(pid_t child) const {
    const timespec moment{.tv_sec = 0, .tv_nsec = 200'000'000};
    siginfo_t info{};
    const int number = sigtimedwait(&held_, &info, &moment);
    // What the terminal sends has reached the command by itself.
    if (number > 0 && number != SIGCHLD && info.si_code != SI_KERNEL) {
      kill(child, number);
    }
  }

 private:
  sigset_t held_{};
  sigset_t before_{};
};

pid_t spawn(std::vector<std::string> command, const sigset_t& mask) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& argument : command) {
    arguments.push_back(argument.data());
  }
  arguments.push_back(nullptr);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &mask);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
  pid_t child = 0;
  const int error =
      posix_spawnp(&child, arguments[0], nullptr, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  require(error == 0, command[0], " cannot be run: ", std::strerror(error));
  return child;
}

// Gives the wait status. The process that catches a failure exits; its launcher may have to be
// told.
int supervise(const RecordOptions& options, const HookFolder& folder) {
  const HeldSignals signals;
  const pid_t child = spawn(options.command, signals.before());
  Clock::time_point deadline = Clock::time_point::max();
  int next_signal = SIGTERM;
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    signals.pass_on(child);
    if (const Mail mail = read_mail(folder); !mail.traces.empty() && next_signal == SIGTERM) {
      const bool is_gone = kill(mail.catcher, 0) != 0;
      deadline = std::min(deadline, Clock::now() + (is_gone ? kLauncherGrace : kGrace));
    }
    if (Clock::now() >= deadline) {
      kill(child, std::exchange(next_signal, SIGKILL));
      deadline = Clock::now() + kGrace;
    }
  }
  return status;
}

void diagnose(const Mail& mail) {
  std::cerr << "nanhunt: " << printable(mail.headline) << '\n';
  try {
    OutputOptions().write(bisect_run(find_traces(mail.traces, false), EngineOptions().settings()));
  } catch (const std::exception& error) {
    std::cerr << "nanhunt: the diagnosis failed: " << printable(error.what()) << '\n';
  }
}

// Whoever started this sees the end that it would have seen of the command.
int end_like(int status) {
  if (!WIFSIGNALED(status)) {
    return WEXITSTATUS(status);
  }
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  std::ignore = std::signal(WTERMSIG(status), SIG_DFL);
  std::ignore = std::raise(WTERMSIG(status));
  return 128 + WTERMSIG(status);
}

// CLI11 takes an argument such as "[a,b]" for a list, and splits it.
void take_verbatim(std::vector<std::string>& command) {
  std::ifstream file("/proc/self/cmdline");
  std::vector<std::string> typed;
  for (std::string argument; std::getline(file, argument, '\0');) {
    typed.push_back(argument);
  }
  const auto mark = std::ranges::find(typed, "--");
  if (typed.end() - mark > 1 && mark[1] == command.front()) {
    command.assign(mark + 1, typed.end());
  }
}

int record(const RecordOptions& options) {
  int status = 0;
  Mail mail;
  {
    const HookFolder folder;
    set_environment(options, folder);
    status = supervise(options, folder);
    mail = read_mail(folder);
  }
  if (!mail.traces.empty()) {
    diagnose(mail);
    return kCaught;
  }
  if (status == 0 && !mail.why_blind.empty()) {
    std::cerr << "nanhunt: a failure could have gone unseen: " << printable(mail.why_blind) << '\n';
    return kInconclusive;
  }
  if (status == 0 && !mail.saw_step) {
    std::cerr << "nanhunt: the command ran no step that nanhunt could see, so none was checked\n";
    return kInconclusive;
  }
  return end_like(status);
}

}  // namespace

Action set_up_record(CLI::App& command) {
  auto options = std::make_shared<RecordOptions>();
  command.add_option("-o,--output", options->path, "A folder, or one file if it ends in .h5")
      ->type_name("PATH")
      ->capture_default_str();
  command.add_option("--from-step", options->from_step, "Leave the steps before N unrecorded")
      ->type_name("N");
  command.add_option("--keep-every", options->keep_every, "Also write every Nth healthy step")
      ->type_name("N");
  command
      .add_option("--keep-tensors", options->keep_tensors,
                  "Which ranks write their tensors: all, or the origin of the failure")
      ->check(CLI::IsMember({"all", "origin"}))
      ->capture_default_str();
  command.add_option("COMMAND", options->command, "The training command, after --")->required();
  command.positionals_at_end();
  command.footer(
      "Exit status: 4 if a failure was caught, 3 if the command succeeds unchecked, else its own.");
  return [options] {
    require(options->from_step >= 0, "--from-step cannot be negative");
    require(options->keep_every.value_or(1) > 0, "--keep-every must be at least 1");
    take_verbatim(options->command);
    return record(*options);
  };
}

}  // namespace nanhunt
