// Planning one primitive that is not fused into a loop.
#pragma once

#include <optional>

#include "cpu/plan.h"
#include "graph/body.h"

namespace nanhunt::cpu {

struct Call {
  Plan& plan;
  const Node& node;
  std::vector<Place> args;
  const TensorType& type;
  // The part of a destination that the result is bound for. Writing it there saves a copy.
  std::optional<Place> home;

  // The home, or else a temporary.
  Place result() const;
  // The home if it is row-major and of that type, or else such a temporary.
  Place packed_result(DType dtype) const;
};

// Each adds its steps and gives the place of the result, which may still have a wider type.
Place plan_call(const Call& call);
Place plan_iota(const Call& call);
Place plan_view(const Call& call);
Place plan_fold(const Call& call);
Place plan_bitcast(const Call& call);
Place plan_concat(const Call& call);
Place plan_pad(const Call& call);
Place plan_gather(const Call& call);
Place plan_scatter(const Call& call);
Place plan_nonzero(const Call& call);
Place plan_arg_reduce(const Call& call);
Place plan_scan(const Call& call);
Place plan_argsort(const Call& call);
Place plan_dot(const Call& call);
Place plan_conv(const Call& call);
Place plan_conv_input_grad(const Call& call);
Place plan_conv_weight_grad(const Call& call);
Place plan_matrix(const Call& call);
Place plan_ctc(const Call& call);
Place plan_fft(const Call& call);
Place plan_check(const Call& call);

// Broadcasts and converts as needed.
void copy(Plan& plan, const Place& from, const Place& to);
Place zeros(Plan& plan, DType dtype, const Shape& shape);
// The same values in that type. Keeps the order of the axes in memory, and what is broadcast.
Place converted(Plan& plan, const Place& place, DType dtype);
// The same values in that type, row-major.
Place packed(Plan& plan, const Place& place, DType dtype);
// Writes `from` into `to` after `low` elements on each axis, and the scalar all around it.
void pad_into(Plan& plan, const Place& from, const Place& scalar, const Shape& low,
              const Place& to);

}  // namespace nanhunt::cpu
