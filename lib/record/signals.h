// The signals that `nanhunt record` gets in its command's stead.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <optional>

#include "trace/descriptor.h"

namespace nanhunt {

// While it lives, the signals that are meant for the command wait to be taken.
class HeldSignals {
 public:
  HeldSignals();
  ~HeldSignals();
  HeldSignals(const HeldSignals&) = delete;
  HeldSignals& operator=(const HeldSignals&) = delete;

  const sigset_t& before() const { return before_; }
  // Readable while one waits.
  int descriptor() const { return descriptor_; }
  std::optional<int> take() const;

 private:
  sigset_t before_{};
  Descriptor descriptor_;
};

// Nothing in a signal says whether it was sent to us alone. This idle member of our process group
// tells: it also gets what a terminal, killpg or a job scheduler sends to all.
class Witness {
 public:
  // `unwanted` is a descriptor that it must not keep open.
  explicit Witness(int unwanted);
  ~Witness();
  Witness(const Witness&) = delete;
  Witness& operator=(const Witness&) = delete;

  // Whether it got the signal that we have just taken.
  bool also_got(int number) const;

 private:
  pid_t process_ = 0;
  Descriptor socket_;
};

}  // namespace nanhunt
