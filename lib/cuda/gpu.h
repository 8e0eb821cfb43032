// One GPU: its memory and its queue of work. All work runs in order, on the default stream.
#pragma once

#include <memory>
#include <string>

#include "tensor/tensor.h"

struct cublasContext;

namespace nanhunt::cuda {

// Matrices whose rows, or else whose columns, are contiguous.
struct Matrices {
  const void* data;
  bool by_columns;
  int leading;  // From one row or column to the next.
  int64_t batch_stride;
};

// Packed [batch, rows, columns] products, in float64 for float64 and otherwise in float32.
struct MatrixProduct {
  DType dtype;
  bool tf32;
  Matrices left;
  Matrices right;
  void* result;
  int batch;
  int rows;
  int columns;
  int depth;
};

// Every method throws Error, with a sentence for the user.
class Gpu : public std::enable_shared_from_this<Gpu> {
 public:
  explicit Gpu(int number);
  ~Gpu();
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;

  // As in "cuda:0".
  const std::string& name() const { return name_; }
  int64_t memory() const { return memory_; }
  int multiprocessors() const { return multiprocessors_; }
  bool multiplies_bfloat16() const { return capability_ >= 80; }

  // Row-major, with undefined contents. A tensor may be freed while queued kernels still use it.
  Tensor allocate(DType dtype, const Shape& shape);
  bool holds(const Tensor& tensor) const;

  void zero(void* data, int64_t bytes);
  // The host's memory is free to change as soon as this returns.
  void upload(void* to, const void* from, int64_t bytes);
  // Waits for all work.
  void download(void* to, const void* from, int64_t bytes);
  void multiply(const MatrixProduct& product);

  // Makes this the GPU that CUDA calls go to.
  void select() const;
  // Takes a cudaError_t.
  void check(int status) const;

 private:
  struct Release;

  int number_;
  std::string name_;
  std::string model_;
  int64_t memory_ = 0;
  int multiprocessors_ = 0;
  int capability_ = 0;
  bool pooled_ = false;
  cublasContext* blas_ = nullptr;
};

}  // namespace nanhunt::cuda
