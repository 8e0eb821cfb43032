#include "kernels/plugin.h"

#include <dlfcn.h>

#include "tensor/error.h"

namespace nanhunt {

const Plugin& load_plugin(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    fail("the CUDA plug-in cannot be loaded: ", dlerror());
  }
  const auto* plugin = static_cast<const Plugin*>(dlsym(library, kPluginSymbol));
  require(plugin != nullptr && plugin->interface == kPluginInterface, path,
          " is not the CUDA plug-in of this nanhunt; install nanhunt again");
  return *plugin;
}

}  // namespace nanhunt
