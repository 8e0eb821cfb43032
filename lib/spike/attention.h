// Recognises attention by its primitives: a product, a softmax of it, and a product with that.
#pragma once

#include "blame/structure.h"

namespace nanhunt {

struct Attention {
  int op = kNone;            // The op with the softmax's exp.
  int scores_op = kNone;     // The op with the product of queries and keys.
  double largest_score = 0;  // Scaled, and before any mask.
  double saturated = 0;      // The share of the rows that give one key nearly all their weight.
  std::vector<const Input*> projections{};  // The matrices that make the queries and the keys.
};

// The layer with the largest scores. Throws Unavailable.
std::optional<Attention> find_sharpest_attention(Replay& replay);

}  // namespace nanhunt
