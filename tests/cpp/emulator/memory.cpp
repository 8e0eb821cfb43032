#include <array>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <vector>

#include "emulator.h"

namespace emulator {
namespace {

// An address is this tag, which no pointer of the host has, a buffer's number, and an offset.
constexpr uint64_t kTag = uint64_t{1} << 62;
constexpr int kOffsetBits = 40;
// Offsets start in the middle, so that one before a buffer still belongs to it.
constexpr uint64_t kStart = uint64_t{1} << (kOffsetBits - 1);
// Numbers come round slowly, so that a freed buffer's address stays invalid for long.
constexpr size_t kBufferNumbers = size_t{1} << 18;

struct Buffer {
  std::unique_ptr<std::byte[]> memory;
  size_t bytes = 0;
  int device = 0;
};

// Never destroyed, since the tests' tensors may be static too.
std::vector<Buffer>& buffers = *new std::vector<Buffer>(kBufferNumbers);
std::array<size_t, kDeviceCount> used_bytes{};
size_t next_number = 0;

Buffer& buffer_at(const void* address) {
  if (!is_device_address(address)) {
    throw std::logic_error("the device was given the host's memory");
  }
  Buffer& buffer = buffers[(reinterpret_cast<uint64_t>(address) >> kOffsetBits) % kBufferNumbers];
  if (!buffer.memory) {
    throw std::logic_error("the device was given a freed buffer");
  }
  if (buffer.device != current_device()) {
    throw std::logic_error("the device was given another device's memory");
  }
  return buffer;
}

}  // namespace

bool is_device_address(const void* address) {
  return (reinterpret_cast<uint64_t>(address) & kTag) != 0;
}

int64_t memory_of(int device) {
  return int64_t{1} << (device == kSmallAndOld ? 21 : 33);
}

void* allocate(size_t bytes) {
  const int device = current_device();
  if (used_bytes[device] + bytes > static_cast<size_t>(memory_of(device))) {
    return nullptr;
  }
  for (size_t tries = 0; tries < kBufferNumbers; ++tries) {
    const size_t number = next_number++ % kBufferNumbers;
    if (Buffer& buffer = buffers[number]; !buffer.memory) {
      buffer = {std::make_unique_for_overwrite<std::byte[]>(bytes), bytes, device};
      // NaN in every float type, so that what was never written cannot pass for a result.
      std::memset(buffer.memory.get(), 0xff, bytes);
      used_bytes[device] += bytes;
      counters().live_bytes += static_cast<int64_t>(bytes);
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      return reinterpret_cast<void*>(kTag | number << kOffsetBits | kStart);
    }
  }
  return nullptr;
}

void release(void* address) {
  Buffer& buffer = buffer_at(address);
  used_bytes[buffer.device] -= buffer.bytes;
  counters().live_bytes -= static_cast<int64_t>(buffer.bytes);
  buffer = {};
}

void* host_address(const void* address, size_t bytes, size_t alignment) {
  const Buffer& buffer = buffer_at(address);
  const uint64_t offset = reinterpret_cast<uint64_t>(address) % (2 * kStart) - kStart;
  if (offset > buffer.bytes || bytes > buffer.bytes - offset) {
    throw std::logic_error("the device reached outside a buffer");
  }
  if ((offset & (alignment - 1)) != 0) {
    throw std::logic_error("the device was given a misaligned address");
  }
  return buffer.memory.get() + offset;
}

}  // namespace emulator
