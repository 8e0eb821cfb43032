// Reading trace files. Every failure is an Error of one sentence that names the file and the cause.
#pragma once

#include <string>

#include "graph/trace.h"
#include "tensor/error.h"

namespace nanhunt {

// The file is intact, but it is not a trace.
class NotATrace : public Error {
 public:
  using Error::Error;
};

// Reads either form, and checks everything but the tensors' contents.
Trace read_trace(const std::string& path);
Summary read_summary(const std::string& path);

// Checks stored data against its hash. Call one of these before a tensor is used.
void verify_tensor(const Trace& trace, int tensor);
void verify_tensors(const Trace& trace);

}  // namespace nanhunt
