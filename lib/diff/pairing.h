// Which leaf and which output of one trace stands for which of the other.
#pragma once

#include "finding/run_diff.h"
#include "graph/trace.h"

namespace nanhunt {

using Traces = Both<const Trace*>;

// A view of a leaf or of a result, without its axes of size 1.
struct ValueRef {
  int value = kNone;
  Layout layout{};
  const Input* input = nullptr;  // Null unless an input names it.

  InputRole role() const { return input == nullptr ? InputRole::Constant : input->role; }
};

struct OutputPair {
  std::string name;  // A's, if it has one.
  OutputRole role = OutputRole::Loss;
  // Where only one run updates some state, the other has the input that it leaves as it is.
  Both<ValueRef> ends;
};

struct Pairing {
  std::vector<Both<ValueRef>> leaves;
  Both<std::vector<ValueRef>> unpaired;
  std::vector<OutputPair> outputs;  // By role, then in A's order.
  bool has_update = false;          // A next version of a parameter is among them.
};

// B's name for each of A's inputs, from the earlier steps.
using KnownNames = std::unordered_map<std::string, std::string>;

// Reads no tensor's elements, unless the trace has no hash of them.
Pairing pair_up(const Traces& traces, KnownNames& known);

// Why the traces are not of one model; empty if they may be.
std::string why_unrelated(const Traces& traces, const Pairing& pairing);

// By value: whether an output, or the op that raised, is computed from it.
std::vector<bool> values_that_matter(const Trace& trace);

// Equal for leaves with the same type and bits.
uint64_t content_hash(const Trace& trace, int value);
// The elements of a leaf. Empty if the trace does not hold them all.
Tensor contents_of(const Trace& trace, const ValueRef& leaf);

}  // namespace nanhunt
