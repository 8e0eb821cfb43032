// Turns element primitives of one shape into a Loop.
#pragma once

#include <optional>
#include <span>

#include "cpu/loop.h"
#include "cpu/loop_order.h"

namespace nanhunt::cpu {

// Values are named by the number of their register.
class LoopBuilder {
 public:
  LoopBuilder(Plan& plan, Shape shape, bool flush_denormals = false)
      : plan_(plan), shape_(std::move(shape)), flush_denormals_(flush_denormals) {}

  const Shape& shape() const { return shape_; }
  DType dtype(int value) const { return registers_[value].dtype; }

  // The tensor is broadcast to the loop's shape.
  int load(const TensorRef& ref);
  int apply(const Node& node, std::span<const int> args, DType result);
  int convert(int value, DType to, bool saturate = false);
  // The value widened to its compute type, with denormals flushed if the body asks for that.
  int operand(int value);
  void store(int value, const TensorRef& ref);

  // The memory order of the first store, or else of the first load that is not broadcast.
  Shape natural_order() const;

  // `kept` stays readable after each block.
  Loop build(const LoopOrder& loop_order, std::optional<int> kept = {});
  // Adds the loop, over the axes in about that order, to the plan.
  void emit(const Shape& order);

 private:
  struct Register {
    DType dtype;
    int widened = -1;
    int flushed = -1;
  };
  struct Access {
    int value;
    TensorRef ref;
  };

  int add_register(DType dtype);
  int add_instruction(BlockKernel kernel, std::span<const int> sources, DType result);
  int widened(int value);
  int flushed(int value);
  void assign_scratch(Loop& loop, std::optional<int> kept) const;

  Plan& plan_;
  Shape shape_;
  bool flush_denormals_;
  std::vector<Register> registers_;
  std::vector<Access> loads_;
  std::vector<Loop::Instruction> instructions_;
  std::vector<Access> stores_;
};

}  // namespace nanhunt::cpu
