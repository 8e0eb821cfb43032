#include "kernels/plugin.h"

#include <dlfcn.h>

#include <filesystem>
#include <sstream>

#include "tensor/error.h"

namespace nanhunt {
namespace {

namespace fs = std::filesystem;

// None if the folder cannot be read.
std::vector<fs::path> entries_named(const fs::path& folder, std::string_view prefix) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (const fs::path& path : fs::directory_iterator(folder, error)) {
    if (path.filename().string().starts_with(prefix)) {
      paths.push_back(path);
    }
  }
  return paths;
}

// The bin folders of the command itself, of the PATH, and of `pip install --user`.
std::vector<fs::path> bin_folders() {
  std::error_code error;
  std::vector<fs::path> folders = {fs::read_symlink("/proc/self/exe", error).parent_path()};
  if (const char* path = std::getenv("PATH")) {
    std::istringstream list(path);
    for (std::string folder; std::getline(list, folder, ':');) {
      folders.emplace_back(folder);
    }
  }
  if (const char* home = std::getenv("HOME")) {
    folders.push_back(fs::path(home) / ".local" / "bin");
  }
  // Code is never loaded from wherever the command happens to be run.
  std::erase_if(folders, [](const fs::path& folder) { return folder.is_relative(); });
  return folders;
}

// PyTorch and JAX install cuBLAS, in nvidia/cublas for CUDA 12 and in nvidia/cu13 for 13.
std::vector<fs::path> cublas_from_pip() {
  std::vector<fs::path> found;
  for (const fs::path& bin : bin_folders()) {
    for (const fs::path& python : entries_named((bin / "../lib").lexically_normal(), "python3")) {
      for (const char* packages : {"site-packages", "dist-packages"}) {
        for (const fs::path& package : entries_named(python / packages / "nvidia", "cu")) {
          std::ranges::copy(entries_named(package / "lib", "libcublas.so."),
                            std::back_inserter(found));
        }
      }
    }
  }
  return found;
}

void* open_library(const fs::path& path) {
  return dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
}

void* open_with_cublas(const std::string& path) {
  if (void* library = open_library(path)) {
    return library;
  }
  const std::string reason = dlerror();
  // The dynamic loader reuses a cuBLAS that is loaded already, if it has the right version.
  for (const fs::path& cublas : cublas_from_pip()) {
    if (void* library = open_library(cublas) == nullptr ? nullptr : open_library(path)) {
      return library;
    }
  }
  fail("the CUDA plug-in cannot be loaded: ", reason);
}

}  // namespace

const Plugin& load_plugin(const std::string& path) {
  void* library = open_with_cublas(path);
  const auto* plugin = static_cast<const Plugin*>(dlsym(library, kPluginSymbol));
  require(plugin != nullptr && plugin->interface == kPluginInterface, path,
          " is not the CUDA plug-in of this nanhunt; install nanhunt again");
  return *plugin;
}

}  // namespace nanhunt
