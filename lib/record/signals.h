// The signals that `nanhunt record` gets in its command's stead.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <optional>

#include "trace/descriptor.h"

namespace nanhunt {

// While it lives, the signals that are meant for the command wait to be taken.
class BlockedSignals {
 public:
  BlockedSignals();
  ~BlockedSignals();
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;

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
class GroupSignalListener {
 public:
  // `unwanted` is a descriptor that it must not keep open.
  explicit GroupSignalListener(int unwanted);
  ~GroupSignalListener();
  GroupSignalListener(const GroupSignalListener&) = delete;
  GroupSignalListener& operator=(const GroupSignalListener&) = delete;

  // Whether it got the signal that we have just taken.
  bool also_received(int number) const;

 private:
  pid_t process_ = 0;
  Descriptor socket_;
};

}  // namespace nanhunt
