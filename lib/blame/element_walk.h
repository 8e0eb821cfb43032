// Walks back through a step by element, from the last op to the first.
//
// The walk holds marks for the elements that it has reached, and carries them across views,
// in-place writes and blocks. A subclass says what the marks mean, and how they cross one node.
#pragma once

#include <map>

#include "blame/dependence.h"
#include "blame/masks.h"
#include "blame/packed_mask.h"

namespace nanhunt {

class ElementWalk {
 public:
  explicit ElementWalk(Replay& replay) : replay_(replay), trace_(replay.trace()) {}
  virtual ~ElementWalk() = default;

  // Mark the elements to start from with these, and then call run().
  void mark(const View& view, const Mask& marks);
  void mark(const Place& place, const Mask& marks) { mark(place, PackedMask(marks)); }
  void mark(const Place& place, PackedMask marks);
  void mark_whole(int value);

  // Visits each marked op once, the latest first, and then the leaves. Throws Unavailable.
  void run();

 protected:
  // Gets the marks on a node's result, and calls follow() for the arguments to go on with. A large
  // op is visited block by block.
  virtual void visit_node(BodyValues& values, int slot, Mask marks) = 0;
  // The same for an op without a body. Gets marks for each result, and calls mark() to go on.
  virtual void visit_stored(int /*op*/, const std::vector<Mask>& /*marks*/) {}
  // Gets the marks that reached an operand, which lies at `layout` in the buffer of `value`.
  virtual void visit_operand(int /*op*/, int value, const Layout& layout, const Mask& marks) {
    mark(value, layout, marks);
  }
  // Gets marks for the leaf's whole buffer.
  virtual void visit_leaf(int /*value*/, const Mask& /*marks*/) {}
  // Called before an op's nodes, and may change the marks. Gives false to go no further back here.
  virtual bool enter(int /*op*/, std::vector<Mask>& /*result_marks*/) { return true; }

  void mark(int value, const Layout& layout, const Mask& marks);
  // Marks a slot of the op being visited.
  void follow(int slot, Mask marks);

  Replay& replay() const { return replay_; }
  const Trace& trace() const { return trace_; }
  // The earliest op whose visit marked a result of `op`, or kNone.
  int reached_from(int op) const;

 private:
  std::vector<Mask> take_result_marks(int op);
  void visit_body(int op, std::vector<Mask> result_marks);
  void visit_block(BodyValues& values);
  void note_reached(int value);

  Replay& replay_;
  const Trace& trace_;
  std::map<int, Mask> value_marks_;
  // The ops still to visit. For each, by block: the slots that were marked directly, and how.
  std::map<int, std::multimap<int, std::pair<int, PackedMask>>> pending_;
  std::vector<Mask> slot_marks_;
  std::unordered_map<int, int> reached_from_;
  int current_ = kNone;
};

}  // namespace nanhunt
