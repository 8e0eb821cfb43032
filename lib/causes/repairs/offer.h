// What the repairs share.
#pragma once

#include "causes/repairs.h"
#include "patch/rewrite.h"

namespace nanhunt {

// Makes a repair's change in the source, and gives the expression that shows it best.
using Writer = std::function<Syntax(Rewrite&)>;

// Adds the repair, with its patch and with the new code in its summary. If `write` throws
// NoSafePatch, the repair has no patch and its summary shows `sketch`.
void offer(Repairs& repairs, const Trace& trace, Repair repair, const Writer& write,
           const std::string& sketch = "");

// Calls `write` for one op of each call among `runs`, and gives the first of those calls.
Syntax for_each_call(Rewrite& rewrite, const std::vector<int>& runs,
                     const std::function<void(int op, const Syntax& call)>& write);

// Every run of the calls of these ops, in order.
std::vector<int> runs_of_calls(const Trace& trace, const std::vector<int>& ops);
std::vector<int> with_gradient_ops(const Trace& trace, const std::vector<int>& ops);
// As in "aten.log (train.py:31)", once for each call.
std::vector<std::string> calls_named(const Trace& trace, const std::vector<int>& ops);
DType operand_dtype(const Trace& trace, int op, int operand);
// The ops that read a result of the op, other than gradient ops.
std::vector<int> forward_readers(const Trace& trace, int op);

}  // namespace nanhunt
