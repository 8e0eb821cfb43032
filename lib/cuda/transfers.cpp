#include "cuda/transfers.h"

namespace nanhunt::cuda {
namespace {

constexpr int64_t kAlignment = 256;

// The part of a buffer that holds a tensor, in elements.
struct BufferRange {
  int64_t begin = 0;
  int64_t size = 0;
  int64_t element_bytes;

  explicit BufferRange(const Tensor& tensor) : element_bytes(info(tensor.dtype).bytes) {
    if (tensor.size() == 0) {
      return;
    }
    const Layout& layout = tensor.layout;
    int64_t last = begin = layout.offset;
    for (size_t axis = 0; axis < layout.shape.size(); ++axis) {
      (layout.strides[axis] < 0 ? begin : last) += (layout.shape[axis] - 1) * layout.strides[axis];
    }
    begin -= begin % (kAlignment / element_bytes);
    size = last + 1 - begin;
  }

  int64_t bytes() const { return size * element_bytes; }
  std::byte* in(const Tensor& tensor) const { return tensor.memory.get() + begin * element_bytes; }

  // The tensor, in a buffer that holds only this part.
  Tensor moved(const Tensor& tensor, const Tensor& buffer) const {
    return buffer.with_layout(
        {tensor.shape(), tensor.layout.strides, size == 0 ? 0 : tensor.layout.offset - begin});
  }
};

}  // namespace

Tensor uploaded(Gpu& gpu, const Tensor& tensor) {
  const BufferRange range(tensor);
  const Tensor buffer = gpu.allocate(tensor.dtype, {range.size});
  gpu.upload(buffer.memory.get(), range.in(tensor), range.bytes());
  return range.moved(tensor, buffer);
}

Tensor downloaded(Gpu& gpu, const Tensor& tensor, Backend& host) {
  const BufferRange range(tensor);
  const Tensor buffer = host.allocate(tensor.dtype, {range.size});
  gpu.download(buffer.memory.get(), range.in(tensor), range.bytes());
  return range.moved(tensor, buffer);
}

void upload_into(Gpu& gpu, const Tensor& copy, const Tensor& tensor) {
  const BufferRange range(tensor);
  gpu.upload(range.in(tensor), copy.memory.get(), range.bytes());
}

void download_into(Gpu& gpu, const Tensor& copy, const Tensor& tensor) {
  const BufferRange range(tensor);
  gpu.download(range.in(tensor), copy.memory.get(), range.bytes());
}

}  // namespace nanhunt::cuda
