// Catching the signals that are sent to `nanhunt record` but meant for its command.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <optional>

#include "trace/descriptor.h"

namespace nanhunt {

// Blocks those signals while it exists, so that they can be read with take().
class BlockedSignals {
 public:
  BlockedSignals();
  ~BlockedSignals();
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;

  const sigset_t& before() const { return before_; }
  // Readable while a signal is pending.
  int descriptor() const { return descriptor_; }
  std::optional<int> take() const;

 private:
  sigset_t before_{};
  Descriptor descriptor_;
};

// A signal does not say whether it went to this process alone or to its whole group, as from a
// terminal, killpg or a job scheduler. In the second case the command has it already, and must not
// get it twice. This idle process in the same group tells the two apart. `ps` shows it as
// "witness".
class GroupSignalListener {
 public:
  // `unwanted` is a descriptor that it must not keep open.
  explicit GroupSignalListener(int unwanted);
  ~GroupSignalListener();
  GroupSignalListener(const GroupSignalListener&) = delete;
  GroupSignalListener& operator=(const GroupSignalListener&) = delete;

  // Whether the listener also received the signal that was just taken.
  bool also_received(int number) const;

 private:
  pid_t process_ = 0;
  Descriptor socket_;
};

}  // namespace nanhunt
