// Says what the engine can use, and hands over to the Python package, which tries the frameworks.
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <iostream>

#include "commands.h"
#include "graph/summary.h"
#include "report/terminal.h"
#include "session/devices.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

namespace fs = std::filesystem;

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

// That of the environment in which the command is installed, whether or not it is activated.
std::string default_python(const fs::path& command) {
  const fs::path prefix = command.parent_path().parent_path();
  const bool is_environment =
      fs::exists(prefix / "pyvenv.cfg") || fs::exists(prefix / "conda-meta");
  const fs::path own = command.parent_path() / "python3";
  return is_environment && fs::exists(own) ? own.string() : "python3";
}

}  // namespace

Action set_up_doctor(CLI::App& command) {
  auto chosen = std::make_shared<std::string>();
  command.add_option("--python", *chosen, "The Python, or environment, to try")->type_name("PATH");
  command.footer("Exit status: 0 all work, 1 one fails, 2 no usable Python, 3 no framework.");
  return [chosen]() -> int {
    const fs::path self = fs::read_symlink("/proc/self/exe");
    const CudaStatus cuda = cuda_status();
    std::cout << "nanhunt " << NANHUNT_VERSION << " at " << printable(self.string())
              << ", trace format " << kTraceFormat << "\nCUDA plug-in: " << printable(cuda.plugin)
              << "\nGPU: " << printable(cuda.gpu) << '\n'
              << std::flush;
    fs::path python = chosen->empty() ? default_python(self) : *chosen;
    if (fs::is_directory(python)) {
      python /= "bin/python3";
    }
    execlp(python.c_str(), python.c_str(), "-c", kCheckup, self.c_str(), nullptr);
    fail(python.string(), " cannot be run: ", std::strerror(errno),
         "; choose a Python with --python");
  };
}

}  // namespace nanhunt
