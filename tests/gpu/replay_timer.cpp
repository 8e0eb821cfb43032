// Prints how many seconds the step takes once its inputs are on the device, as they are in
// training. The command's own time also holds starting CUDA, and reading and sending the trace.
#include <algorithm>
#include <chrono>
#include <iostream>

#include "replay/replay.h"
#include "session/devices.h"
#include "trace/read.h"

namespace nanhunt {
namespace {

double median_seconds(const std::string& path, const std::string& device_name, int repeats) {
  const std::unique_ptr<Backend> backend = open_backend(device_name, 0);
  Trace trace = read_trace(path);
  if (Device* device = as_device(*backend)) {
    for (StoredTensor& stored : trace.tensors) {
      stored.tensor = device->to_device(stored.tensor);
    }
  }
  // The first run fills the pool and loads the kernels.
  Replay(trace, *backend, {}).run();
  std::vector<double> seconds;
  while (std::ssize(seconds) < std::max(repeats, 1)) {
    const auto start = std::chrono::steady_clock::now();
    Replay(trace, *backend, {}).run();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    seconds.push_back(taken.count());
  }
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2];
}

}  // namespace
}  // namespace nanhunt

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: replay_timer TRACE DEVICE REPEATS\n";
    return 2;
  }
  try {
    std::cout << nanhunt::median_seconds(argv[1], argv[2], std::stoi(argv[3])) << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
