// Writing tensors for NumPy.
#pragma once

#include <string>

#include "tensor/tensor.h"

namespace nanhunt {

// Types that NumPy lacks are widened to float32. Throws Error.
void write_npy(const Tensor& tensor, const std::string& path);

// `name` and ".npy", with what a file name cannot hold percent-encoded.
std::string npy_file_name(const std::string& name);

}  // namespace nanhunt
