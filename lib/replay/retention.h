// What a replay keeps after its last use. The executor has no view on that: its caller chooses.
#pragma once

#include "graph/trace.h"

namespace nanhunt {

class Replay;

// Each replay makes one of its own, and calls it as run() goes.
class Retention {
 public:
  Retention() = default;
  Retention(const Retention&) = delete;
  Retention& operator=(const Retention&) = delete;
  virtual ~Retention() = default;

  virtual void note_output(const Output& output, const Counts& counts) = 0;
  // The op's operands and results are still held, so that Replay::keep() can take them.
  virtual void after_op(Replay& replay, int op) = 0;
  // If false, results from this op on need never reach memory.
  virtual bool may_keep_from(int op) const = 0;
  // The value will be asked for, but was not kept since it is cheap to compute again.
  virtual bool expects_to_recompute(int value) const = 0;
  // The chance to free values of the base that the what-if is about to replace.
  virtual void before_what_if(Replay& base, const Replay& what_if) const = 0;
};

}  // namespace nanhunt
