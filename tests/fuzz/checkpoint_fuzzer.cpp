// The parsers of a checkpoint's header and index: any input is refused with an Error, or gives only
// bytes within the file and files within the folder.
#include <cstdlib>
#include <filesystem>

#include "checkpoint/header.h"
#include "tensor/error.h"

namespace {

void expect(bool condition) {
  if (!condition) {
    std::abort();
  }
}

void check_header(std::string_view text, int64_t data_bytes) {
  int64_t end = 0;
  for (const nanhunt::HeaderEntry& entry : nanhunt::parse_header(text, data_bytes)) {
    expect(entry.begin == end);
    end += nanhunt::element_count(entry.shape) * entry.type->bits / 8;
    expect(entry.end == end);
  }
  expect(end == data_bytes);
}

void as_file(std::string_view bytes) {
  const int64_t size = nanhunt::header_size(bytes, std::ssize(bytes));
  bytes.remove_prefix(nanhunt::kSizeFieldBytes);
  expect(size <= std::ssize(bytes));
  check_header(bytes.substr(0, size), std::ssize(bytes) - size);
}

// Here a mutation may change the header's length. The data is what follows its last brace.
void as_bare_header(std::string_view bytes) {
  const std::string_view text = bytes.substr(0, bytes.rfind('}') + 1);
  check_header(text, std::ssize(bytes) - std::ssize(text));
}

void as_index(std::string_view text) {
  const std::filesystem::path folder = "/folder";
  for (const auto& [tensor, shard] : nanhunt::parse_index(text)) {
    const std::string path = (folder / shard).lexically_normal();
    expect(path.starts_with("/folder/") && path.find('\0') == std::string::npos);
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  for (const auto parse : {as_file, as_bare_header, as_index}) {
    try {
      parse({reinterpret_cast<const char*>(data), size});
    } catch (const nanhunt::Error&) {
      continue;
    }
  }
  return 0;
}
