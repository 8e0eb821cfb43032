// A body with large inner values, cut into blocks that are computed one after another.
//
// A block makes a part of some results from the operands alone, with every sum in it whole. So no
// arithmetic is added or moved, and NaN and Inf arise just where they do in the whole body.
// Attention is cut by samples, heads and then query rows. The gradients of its keys and values sum
// over the queries, so they get a second pass, by key rows.
#pragma once

#include <memory>
#include <mutex>

#include "graph/body_cut.h"

namespace nanhunt {

// How many elements a value in a block should have at most. Throws Error for a bad setting.
int64_t block_elements(bool on_gpu = false);

class Blocks {
 public:
  // Null for a body that needs no cutting, or allows none. It goes by shapes and not by float
  // types, so a widened body has the same blocks.
  static std::shared_ptr<const Blocks> of(const Body& body, int64_t elements = block_elements());

  int count() const { return count_; }
  // The most elements that a value in a block has.
  int64_t largest() const { return largest_; }

  // Empty for a block that makes no part of this output.
  std::optional<Box> output_part(int block, size_t output) const;
  // Empty for an element that no result needs.
  std::optional<int> block_holding(int slot, const Shape& coordinates) const;

  // It wants the block's parts of the outputs, in order, and then of the nodes that can raise.
  BodyCut cut(int block) const;
  // What `cut` builds. Blocks that differ only in their operands share one, and so its plan.
  const Body& body_to_run(const BodyCut& cut) const;

  // Nodes that sum a whole tensor up in one bool. They are computed once, and given to the blocks.
  const std::vector<int>& flags() const { return flags_; }
  BodyCut cut_for_flag(int slot) const { return {body_, {{slot, Box::whole(shape(slot))}}}; }

 private:
  // A slot that must be computed whole: an output, or a node that can raise.
  struct Target {
    int slot;
    int output;  // Negative for none.
    // For each axis of the pass, the slot's axis that is cut with it; negative where none is cut.
    std::vector<int> axes{};
  };

  // Blocks that tile the first target, and the others along with it.
  struct Pass {
    std::vector<Target> targets;
    Shape extents;
    Shape counts{};
    int64_t first_block = 0;
  };

  explicit Blocks(const Body& body);
  bool plan(int64_t elements);
  Pass new_pass(Target leader, int64_t elements) const;
  bool try_to_join(Pass& pass, Target target) const;
  bool is_worthwhile();

  const Shape& shape(int slot) const { return body_.type(slot).shape; }
  const Pass& pass_of(int block) const;
  Box part(const Pass& pass, const Target& target, int64_t number) const;
  BodyCut cut(const Pass& pass, int64_t number) const;
  int64_t largest_in(const BodyCut& cut) const;

  Body body_;
  std::vector<int> flags_;
  std::vector<Pass> passes_;
  int count_ = 0;
  int64_t largest_ = 0;
  mutable std::mutex mutex_;
  mutable std::map<Shape, Body> bodies_;
};

}  // namespace nanhunt
