#include "tensor/denormals.h"

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace nanhunt {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;  // Flush to zero, and denormals are zero.

uint64_t read_control() {
  return _mm_getcsr();
}
void write_control(uint64_t control) {
  _mm_setcsr(control);
}
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = uint64_t{1} << 24;

uint64_t read_control() {
  uint64_t control = 0;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  return control;
}
void write_control(uint64_t control) {
  asm volatile("msr fpcr, %0" : : "r"(control));
}
#else
constexpr uint64_t kFlushBits = 0;

uint64_t read_control() {
  return 0;
}
void write_control(uint64_t /*control*/) {}
#endif

void set_flushing(bool flush) {
  write_control(flush ? read_control() | kFlushBits : read_control() & ~kFlushBits);
}

}  // namespace

bool flushing_denormals() {
  return (read_control() & kFlushBits) != 0;
}

DenormalMode::DenormalMode(bool flush) : before_(flushing_denormals()), flush_(flush) {
  if (flush_ != before_) {
    set_flushing(flush_);
  }
}

DenormalMode::~DenormalMode() {
  if (flush_ != before_) {
    set_flushing(before_);
  }
}

}  // namespace nanhunt
