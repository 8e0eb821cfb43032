// A body with large inner values, cut into blocks that are computed one after another.
//
// A block computes a part of some results from the operands alone, and never splits a sum. So no
// arithmetic is added or reordered, and NaN and Inf arise exactly where they do in the whole body.
//
// Attention, for example, is cut by samples, then heads, then query rows. The gradients of its keys
// and values sum over all queries, so they need a second pass, which is cut by key rows.
#pragma once

#include <memory>
#include <mutex>

#include "graph/body_cut.h"

namespace nanhunt {

// How many elements a value in a block should have at most. Throws Error for a bad setting.
int64_t block_elements(bool on_gpu = false);

class Blocks {
 public:
  // Null if the body needs no cutting or cannot be cut. The choice depends on shapes alone, so the
  // float64 version of a body gets the same blocks.
  static std::shared_ptr<const Blocks> of(const Body& body, int64_t elements = block_elements());

  int count() const { return count_; }
  // The most elements that a value in a block has.
  int64_t largest() const { return largest_; }

  // Empty for a block that makes no part of this output.
  std::optional<Box> output_part(int block, size_t output) const;
  // Empty for an element that no result needs.
  std::optional<int> block_holding(int slot, const Shape& coordinates) const;

  // The cut's outputs are the block's parts of the body's outputs, in order, followed by its parts
  // of the nodes that can raise.
  BodyCut cut(int block) const;
  // The body that `cut` builds. It is cached, so blocks that differ only in their operands share a
  // body, and with it the backend's plan.
  const Body& body_to_run(const BodyCut& cut) const;

  // The nodes that reduce a whole tensor to one bool, such as `any`. Each is computed once and
  // passed to every block as an extra input.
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

  // A grid of blocks over the first target. The other targets are cut along the matching axes.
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
