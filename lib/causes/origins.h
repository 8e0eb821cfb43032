// What to say of an origin, and what to do about it.
#pragma once

#include "blame/origin.h"
#include "causes/context.h"

namespace nanhunt {

// Walks back from the explanation's wrong element, and adds its origin if one stands out. Marks the
// repairs of a value that is far outside its domain as stopgaps.
void add_origin(Replay& replay, const Event& birth, ProofPlan& plan, Description& description);

OriginExplanation explain_origin(Elements& elements, const OriginPath& path, const Event& birth);

// An origin that has only its place. The op may be kNone.
Origin origin_at(const Trace& trace, OriginKind kind, int op);
OriginExplanation origin_in_unwritten_memory(Replay& replay, int value);

// As in "-0.5, which is not above 0".
std::string describe_outside(const WrongElement& wrong, double value);
bool on_same_line(const Trace& trace, int op, int other);
// The optimizer's setting that has this value; null if none has, or several have.
const Setting* setting_with(const Trace& trace, double value);

}  // namespace nanhunt
