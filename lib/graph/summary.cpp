#include "graph/summary.h"

#include <algorithm>

namespace nanhunt {

bool Collective::is_fault(const std::optional<Counts>& counts) const {
  return counts && (sums ? counts->bad() : counts->nan) > 0;
}

const Collective* Summary::collective_at(int op) const {
  const auto found = std::ranges::find(collectives, op, &Collective::op);
  return found == collectives.end() ? nullptr : &*found;
}

bool Summary::failed_itself() const {
  return symptom && symptom->kind != "peer";
}

bool Summary::received_fault() const {
  return std::ranges::any_of(
      collectives, [](const Collective& entry) { return entry.is_fault(entry.received); });
}

bool Summary::failed_first() const {
  const auto brought_something = [](const Collective& entry) {
    return entry.received && entry.received->bad() > 0;
  };
  const auto arrival = std::ranges::find_if(collectives, brought_something);
  if (arrival == collectives.end() && failed_itself()) {
    return true;
  }
  // A collective may have several ops, of which any one holds what the rank sent.
  const auto end = std::find_if(arrival, collectives.end(),
                                [&](const Collective& entry) { return !entry.is_same(*arrival); });
  return std::any_of(collectives.begin(), end,
                     [](const Collective& entry) { return entry.is_fault(entry.sent); });
}

}  // namespace nanhunt
