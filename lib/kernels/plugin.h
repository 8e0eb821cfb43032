// The boundary between the command and a device's plug-in.
#pragma once

#include <memory>

#include "kernels/device.h"

namespace nanhunt {

// C++ types cross the boundary, so both sides must come from one build. The first number counts
// the changes to Device and Plugin.
inline constexpr uint64_t kPluginInterface = uint64_t{1} << 48 | sizeof(Node) << 32 |
                                             sizeof(Body) << 20 | sizeof(Tensor) << 10 |
                                             kPrimitiveCount;

struct Plugin {
  uint64_t interface;
  // `host` runs what the device cannot. Throws Error.
  std::unique_ptr<Device> (*open)(int number, std::unique_ptr<Backend> host);
};

// The name under which a plug-in exports its Plugin.
inline constexpr const char* kPluginSymbol = "nanhunt_plugin";

// Loads the plug-in for the rest of the process. If the system has no cuBLAS, one that pip
// installed is used. Throws Error.
const Plugin& load_plugin(const std::string& path);

}  // namespace nanhunt
