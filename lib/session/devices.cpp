#include "session/devices.h"

#include <charconv>
#include <filesystem>

#include "cpu/cpu_backend.h"
#include "finding/wording.h"
#include "kernels/plugin.h"

namespace nanhunt {
namespace {

// Beside the command in a build folder, and under lib/ in an installation. Empty if in neither.
std::string installed_plugin() {
  namespace fs = std::filesystem;
  std::error_code error;
  const fs::path folder = fs::read_symlink("/proc/self/exe", error).parent_path();
  for (const fs::path& place : {folder, folder.parent_path() / "lib" / "nanhunt"}) {
    const fs::path path = place / "libnanhunt_cuda.so";
    if (path.is_absolute() && fs::exists(path, error)) {
      return path;
    }
  }
  return "";
}

std::string chosen_plugin() {
  const char* chosen = std::getenv("NANHUNT_CUDA_PLUGIN");
  return chosen != nullptr && *chosen != '\0' ? chosen : installed_plugin();
}

std::optional<int> cuda_number(std::string_view device) {
  constexpr std::string_view kPrefix = "cuda:";
  if (device == "cuda") {
    return 0;
  }
  if (!device.starts_with(kPrefix)) {
    return std::nullopt;
  }
  int number = 0;
  const char* end = device.data() + device.size();
  const std::from_chars_result parsed =
      std::from_chars(device.data() + kPrefix.size(), end, number);
  const bool valid = parsed.ec == std::errc() && parsed.ptr == end && number >= 0;
  return valid ? std::optional(number) : std::nullopt;
}

}  // namespace

std::string installed_backends() {
  return installed_plugin().empty() ? "cpu" : "cpu, cuda";
}

std::unique_ptr<Backend> open_backend(const std::string& device, int threads) {
  if (device == "cpu") {
    return make_cpu_backend(threads);
  }
  const std::optional<int> number = cuda_number(device);
  require(number.has_value(), "there is no device '", device,
          "'; the devices are cpu and cuda[:N]");
  const std::string path = chosen_plugin();
  require(!path.empty(),
          "this nanhunt was built without CUDA; install it again where the CUDA toolkit is, or use "
          "--device cpu");
  return load_plugin(path).open(*number, make_cpu_backend(threads));
}

CudaStatus cuda_status() {
  const std::string path = chosen_plugin();
  CudaStatus status{.plugin = "not installed", .gpu = "not tried, for lack of the plug-in"};
  if (path.empty()) {
    return status;
  }
  std::string* failing = &status.plugin;
  try {
    const Plugin& plugin = load_plugin(path);
    status.plugin = cat("usable, at ", path);
    failing = &status.gpu;
    status.gpu = cat("usable, as ", plugin.open(0, make_cpu_backend(1))->name());
  } catch (const std::exception& error) {
    *failing = cat("not usable: ", error.what());
  }
  return status;
}

void note_host_runs(Backend& backend, std::vector<std::string>& notes) {
  const Device* device = as_device(backend);
  if (device == nullptr || device->host_runs().empty()) {
    return;
  }
  int total = 0;
  std::vector<std::string> lacks;
  for (const auto& [lack, count] : device->host_runs()) {
    total += count;
    lacks.push_back(lack);
  }
  notes.push_back(cat(counted(total, "op"), " ran on the CPU, since nanhunt has no GPU kernel for ",
                      listed(lacks)));
}

}  // namespace nanhunt
