// Moving strided tensors between the host and the device.
//
// All memory from a tensor's first element to its last is moved. So the strides stay, and so does
// the alignment, by which cuBLAS chooses its order of summing.
#pragma once

#include "cuda/gpu.h"
#include "kernels/backend.h"

namespace nanhunt::cuda {

Tensor uploaded(Gpu& gpu, const Tensor& tensor);
// Waits for all work. The memory is that of `host`, which knows of any limit on it.
Tensor downloaded(Gpu& gpu, const Tensor& tensor, Backend& host);
// Each writes `copy`, which downloaded() or uploaded() made of `tensor`, back into `tensor`.
void upload_into(Gpu& gpu, const Tensor& copy, const Tensor& tensor);
void download_into(Gpu& gpu, const Tensor& copy, const Tensor& tensor);

}  // namespace nanhunt::cuda
