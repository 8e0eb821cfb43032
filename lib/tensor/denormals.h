// The processor's flush-to-zero mode.
#pragma once

namespace nanhunt {

#if defined(__x86_64__) || defined(__aarch64__)
inline constexpr bool kHardwareFlushes = true;
#else
inline constexpr bool kHardwareFlushes = false;
#endif

bool flushing_denormals();

// Sets the mode of the calling thread, and restores it on destruction.
class DenormalMode {
 public:
  explicit DenormalMode(bool flush);
  ~DenormalMode();
  DenormalMode(const DenormalMode&) = delete;
  DenormalMode& operator=(const DenormalMode&) = delete;

 private:
  bool before_;
  bool flush_;
};

}  // namespace nanhunt
