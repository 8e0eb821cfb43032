// The JSON of a checkpoint: the header of a safetensors file, and the index of its shards. Error
// messages lack the file's name, which the caller puts in front.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "checkpoint/element_type.h"
#include "tensor/layout.h"

namespace nanhunt {

// A file starts with the size of its header, in this many bytes.
inline constexpr int64_t kSizeFieldBytes = 8;
// The format's own limit. An index gets the same.
inline constexpr int64_t kMaxHeaderBytes = 100'000'000;

struct HeaderEntry {
  std::string name;
  const ElementType* type = nullptr;
  Shape shape;
  // Bytes from the end of the header.
  int64_t begin = 0;
  int64_t end = 0;
};

// `start` is the first kSizeFieldBytes of the file, or all of a shorter one.
int64_t header_size(std::string_view start, int64_t file_bytes);

// The entries are in the order of their data, and cover the `data_bytes` exactly.
std::vector<HeaderEntry> parse_header(std::string_view text, int64_t data_bytes);

// The shard of each tensor, as a path below the index's folder.
using WeightMap = std::map<std::string, std::string>;
WeightMap parse_index(std::string_view text);

// Text from a file, short enough for a message.
std::string in_quotes(std::string_view text);

}  // namespace nanhunt
