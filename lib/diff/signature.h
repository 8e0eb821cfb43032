// Hashes that are equal where two ops compute the same from the same.
#pragma once

#include <span>
#include <unordered_map>

#include "graph/body.h"

namespace nanhunt {

inline uint64_t mixed(uint64_t hash, uint64_t more) {
  hash = (hash ^ (hash >> 31)) * 0x9e3779b97f4a7c15 + more + 0x632be59bd9b4e019;
  hash = (hash ^ (hash >> 29)) * 0xbf58476d1ce4e5b9;
  return hash ^ (hash >> 32);
}

// The strides of axes of size 1 mean nothing, and are left out.
uint64_t signature_of(const Layout& layout);

class BodySignatures {
 public:
  // One for each output, from one for each input. An output that is an input, or a conversion of
  // one to its own type, has that input's.
  std::vector<uint64_t> of_outputs(const Body& body, std::span<const uint64_t> inputs);

 private:
  std::unordered_map<uint64_t, std::vector<uint64_t>> attributes_;  // By body, then by node.
};

}  // namespace nanhunt
