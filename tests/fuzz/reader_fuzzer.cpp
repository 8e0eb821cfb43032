// The graph's parser and validator: any input is read, or refused with an Error.
#include "trace/forms.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    nanhunt::Trace trace = nanhunt::read_text_form({reinterpret_cast<const char*>(data), size});
    nanhunt::validate(trace);
  } catch (const nanhunt::Error&) {
    return 0;
  }
  return 0;
}
