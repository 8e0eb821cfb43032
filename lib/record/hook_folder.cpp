#include "record/hook_folder.h"

#include <cstdlib>
#include <cstring>
#include <fstream>

#include "tensor/error.h"
#include "tensor/exit_status.h"

namespace nanhunt {
namespace {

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
            os._exit(UNUSABLE)
    else:
        boot()


_start()
)";

}  // namespace

HookFolder::HookFolder() {
  std::error_code error;
  std::string name = (std::filesystem::temp_directory_path(error) / "nanhunt-XXXXXX").string();
  require(!error, "there is no temporary folder; check TMPDIR: ", error.message());
  if (mkdtemp(name.data()) == nullptr) {
    fail("a temporary folder cannot be made: ", std::strerror(errno));
  }
  path_ = std::filesystem::absolute(name);
  std::ofstream file(path_ / "sitecustomize.py");
  file << "UNUSABLE = " << kUnusable << '\n' << kSiteCustomize;
  require(file.flush().good(), path_.string(), " cannot be written");
}

HookFolder::~HookFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

void HookFolder::put_first_on_python_path() const {
  const char* before = std::getenv("PYTHONPATH");
  const std::string rest = before == nullptr || *before == '\0' ? "" : cat(":", before);
  setenv("PYTHONPATH", (path_.string() + rest).c_str(), 1);
}

}  // namespace nanhunt
