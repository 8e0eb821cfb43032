// Says what the engine can use, and hands over to the Python package, which tries the frameworks.

#include <filesystem>
#include <iostream>

#include "commands.h"
#include "graph/summary.h"
#include "record/checkup.h"
#include "report/terminal.h"
#include "session/devices.h"

namespace nanhunt {

Action set_up_doctor(CLI::App& command) {
  auto chosen = std::make_shared<std::string>();
  command.add_option("--python", *chosen, "The Python, or environment, to try")->type_name("PATH");
  command.footer("Exit status: 0 all work, 1 one fails, 2 no usable Python, 3 no framework.");
  return [chosen]() -> int {
    const std::filesystem::path self = std::filesystem::read_symlink("/proc/self/exe");
    const CudaStatus cuda = cuda_status();
    std::cout << "nanhunt " << NANHUNT_VERSION << " at " << printable(self.string())
              << ", trace format " << kTraceFormat << "\nCUDA plug-in: " << printable(cuda.plugin)
              << "\nGPU: " << printable(cuda.gpu) << '\n'
              << std::flush;
    exec_checkup(self, *chosen);
  };
}

}  // namespace nanhunt
