#include "record/checkup.h"

#include <unistd.h>

#include <cstring>

#include "tensor/error.h"

namespace nanhunt {
namespace {

// The working directory leaves the path, since a file there may have a framework's name.
constexpr const char* kCheckup = R"(import sys
sys.path[:] = filter(None, sys.path)
try:
    from nanhunt.doctor.checkup import main
except (ImportError, SyntaxError) as error:
    sys.stderr.write(
        "nanhunt: %s cannot import the nanhunt package (%s); install it there, or choose another "
        "Python with --python\n" % (sys.executable, error)
    )
    sys.exit(2)
sys.exit(main(sys.argv[1]))
)";

// The Python of the environment in which the command is installed, whether or not it is activated.
std::string default_python(const std::filesystem::path& command) {
  const std::filesystem::path prefix = command.parent_path().parent_path();
  const bool is_environment = std::filesystem::exists(prefix / "pyvenv.cfg") ||
                              std::filesystem::exists(prefix / "conda-meta");
  const std::filesystem::path own = command.parent_path() / "python3";
  return is_environment && std::filesystem::exists(own) ? own.string() : "python3";
}

}  // namespace

void exec_checkup(const std::filesystem::path& command, const std::string& chosen) {
  std::filesystem::path python = chosen.empty() ? default_python(command) : chosen;
  if (std::filesystem::is_directory(python)) {
    python /= "bin/python3";
  }
  execlp(python.c_str(), python.c_str(), "-c", kCheckup, command.c_str(), nullptr);
  fail(python.string(), " cannot be run: ", std::strerror(errno),
       "; choose a Python with --python");
}

}  // namespace nanhunt
