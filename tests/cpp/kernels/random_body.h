// Seeded random bodies, which mix chains, views, broadcasts and reductions in ways that no
// hand-written case does.
#pragma once

#include <random>

#include "harness.h"

namespace nanhunt::testing {

class RandomBody {
 public:
  RandomBody(uint64_t seed, const Shape& shape) : random_(seed) {
    const DType dtype = one_of({Float32, Float32, Float16, Float64, Int32});
    operands = {spoiled(whole(dtype, shape)), whole(dtype, shape), whole(dtype, {shape.back()})};
    body = Body({operands[0].type(), operands[1].type(), operands[2].type()});
    body.flush_denormals = below(4) == 0;
    for (int64_t steps = 3 + below(12); steps > 0; --steps) {
      grow(recent_slot());
    }
    body.add_output(body.slot_count() - 1);
    for (int64_t more = below(3); more > 0; --more) {
      body.add_output(static_cast<int>(below(body.slot_count())));
    }
  }

  Body body;
  std::vector<Tensor> operands;

 private:
  using P = Primitive;

  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }

  template <typename T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[below(std::ssize(choices))];
  }

  int recent_slot() {
    return body.slot_count() - 1 - static_cast<int>(below(1 + below(body.slot_count())));
  }

  int convert(int slot, DType dtype) {
    return body.add({.primitive = P::Convert, .args = {slot}, .dtype = dtype});
  }

  // A value of the same type whose shape broadcasts to that of `slot`.
  int partner(int slot) {
    const TensorType type = body.type(slot);
    const int other = static_cast<int>(below(body.slot_count()));
    const Shape& shape = body.type(other).shape;
    const auto fits = [](int64_t part, int64_t full) { return part == full || part == 1; };
    if (shape.size() > type.shape.size() ||
        !std::equal(shape.rbegin(), shape.rend(), type.shape.rbegin(), fits)) {
      return body.add({.primitive = P::Constant, .dtype = type.dtype, .value = 2});
    }
    return body.type(other).dtype == type.dtype ? other : convert(other, type.dtype);
  }

  // Keeps finite values small and whole, so that every order of summing gives the same result.
  int small(int slot) {
    const DType dtype = body.type(slot).dtype;
    const int limit = body.add({.primitive = P::Constant, .dtype = dtype, .value = 7});
    return body.add({.primitive = P::Rem, .args = {slot, limit}});
  }

  void add_view(int slot) {
    Layout view = Layout::row_major(body.type(slot).shape);
    const int64_t rank = std::ssize(view.shape);
    const int64_t axis = below(rank);
    const int64_t kind = below(6);
    if (kind <= 1) {
      const int64_t other = below(rank);
      std::swap(view.shape[axis], view.shape[other]);
      std::swap(view.strides[axis], view.strides[other]);
    } else if (kind == 2) {
      view = Layout::row_major({view.shape.rbegin(), view.shape.rend()});
    } else if (kind == 3) {
      view.offset = (view.shape[axis] - 1) * view.strides[axis];
      view.strides[axis] *= -1;
    } else if (kind == 4) {
      view.shape[axis] = (view.shape[axis] + 1) / 2;
      view.strides[axis] *= 2;
    }
    body.add({.primitive = P::View,
              .args = {slot},
              .shape = view.shape,
              .strides = view.strides,
              .offset = view.offset});
  }

  void grow(int slot) {
    if (body.type(slot).dtype == Bool || body.type(slot).shape.empty()) {
      slot = 0;
    }
    const int64_t axis = below(std::ssize(body.type(slot).shape));
    switch (below(9)) {
      case 0:
      case 1:
        body.add(
            {.primitive = one_of({P::Add, P::Sub, P::Mul, P::Max}), .args = {slot, partner(slot)}});
        break;
      case 2:
        body.add({.primitive = one_of({P::Neg, P::Abs, P::Sign}), .args = {slot}});
        break;
      case 3:
        convert(slot, one_of({Float32, Float64, Float16, BFloat16, Int16}));
        break;
      case 4: {
        const int flags = body.add({.primitive = P::Lt, .args = {slot, partner(slot)}});
        body.add({.primitive = P::Select, .args = {flags, partner(slot), slot}});
        break;
      }
      case 5: {
        const Combine combine = one_of({Combine::Sum, Combine::Max});
        const int terms = combine == Combine::Sum ? small(slot) : slot;
        body.add({.primitive = P::Reduce, .args = {terms}, .axes = {axis}, .combine = combine});
        break;
      }
      case 6:
        body.add({.primitive = P::Concat, .args = {slot, slot}, .axes = {axis}});
        break;
      default:
        add_view(slot);
    }
  }

  std::mt19937_64 random_;
};

}  // namespace nanhunt::testing
