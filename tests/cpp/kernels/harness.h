// Runs a body on the reference, the CPU and CUDA in every way, and compares the results.
#pragma once

#include <string>
#include <vector>

#include "kernels/device.h"
#include "tensors.h"

namespace nanhunt::testing {

using enum DType;
using enum Combine;
using enum OutOfRange;

// A finite value may differ from the reference by this many epsilons of its size or of `floor`.
struct Tolerance {
  double epsilons = 0;
  double floor = 0;
};

// One primitive and its arguments.
struct Case {
  Node node;
  std::vector<Tensor> args{};
  Tolerance tolerance{};
  bool flush_denormals = false;
};

using Cases = std::vector<Case>;

inline bool has_functor(const PrimitiveInfo& row) {
  return row.family == Family::Element && row.primitive != Primitive::Select &&
         row.primitive != Primitive::Convert;
}

// These come from the table of primitives, so a new element primitive is among them.
Cases element_cases();
Cases move_cases();
Cases axes_cases();
Cases product_cases();
Cases matrix_cases();
Cases sequence_cases();

Backend& reference();
Backend& cpu(int threads);
// The GPU of the plug-in that NANHUNT_CUDA_PLUGIN names. Without that, the emulator, in one of its
// two orders of threads.
Device& cuda(bool reversed = false);
// One of the emulator's devices, whatever the environment says.
std::unique_ptr<Device> emulated(int number);

Body body_of(const Case& each);
// The result of one node.
Tensor evaluate(Backend& backend, const Case& each);

// Describes the first element that differs in class, or else in value. Empty if none does.
std::string difference(const Tensor& actual, const Tensor& expected, Tolerance tolerance = {});

void check_body(const Body& body, const std::vector<Tensor>& operands, Tolerance tolerance);
void check_cases(const Cases& cases);

}  // namespace nanhunt::testing
