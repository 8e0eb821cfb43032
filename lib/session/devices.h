// From a device's name to its backend.
#pragma once

#include <memory>

#include "kernels/backend.h"

namespace nanhunt {

// As in "cpu, cuda".
std::string installed_backends();

// In words, whether the plug-in loads and whether it opens the first GPU.
struct CudaStatus {
  std::string plugin;
  std::string gpu;
};
CudaStatus cuda_status();

// Throws Error, and never gives another device than the one named.
std::unique_ptr<Backend> open_backend(const std::string& device, int threads);

// Adds a sentence on what a GPU has left to the CPU so far, if anything.
void note_host_runs(Backend& backend, std::vector<std::string>& notes);

}  // namespace nanhunt
