// What the CPU backend promises beyond agreeing with the reference.
#include <doctest/doctest.h>

#include <filesystem>

#include "cpu/buffer_pool.h"
#include "cpu/cpu_backend.h"
#include "harness.h"

namespace nanhunt::testing {
namespace {

using P = Primitive;

}  // namespace

TEST_CASE("a long float32 sum does not drift") {
  constexpr int64_t kTerms = 1 << 20;
  const Node sum{.primitive = P::Reduce, .axes = {0}};
  for (const int64_t columns : {1, 32}) {
    const Tensor terms = tensor(Float32, {}, {0.1}).broadcast_to({kTerms, columns});
    CHECK(evaluate(cpu(3), {sum, {terms}}).at(0) == doctest::Approx(0.1 * kTerms).epsilon(3e-6));
  }
}

TEST_CASE("a product and a sum are not fused into one rounding") {
  Body body({{Float32, {100}}, {Float32, {100}}});
  const int square = body.add({.primitive = P::Mul, .args = {0, 0}});
  body.add_output(body.add({.primitive = P::Sub, .args = {square, 1}}));
  const std::vector<Tensor> operands = {list(Float32, std::vector(100, 2e19)),
                                        list(Float32, std::vector(100, 3e38))};
  const Tensor result = cpu(1).allocate(Float32, {100});
  CHECK(cpu(1).run(body, operands, {&result, 1})[0].posinf == 100);
}

TEST_CASE("inexact products do not depend on the number of threads") {
  const Node conv{.primitive = P::ConvWeightGrad,
                  .shape = {8, 4, 3},
                  .strides = {1},
                  .low = {1},
                  .high = {1},
                  .dilations = {1}};
  const Cases cases = {
      {{.primitive = P::Dot}, {noise(Float32, {600, 90}), noise(Float32, {90, 530})}},
      {{.primitive = P::Dot}, {noise(Float32, {130, 4100}), noise(Float32, {4100, 64})}},
      {conv, {noise(Float32, {9, 8, 999}), noise(Float32, {9, 4, 999})}}};
  for (const Case& each : cases) {
    CHECK(difference(evaluate(cpu(3), each), evaluate(cpu(1), each)) == "");
  }
}

TEST_CASE("zero times Inf is NaN in a product of any shape") {
  for (const int64_t size : {1, 3, 17, 130}) {
    const Tensor zeros = Tensor::zeros(Float32, {size, size});
    const Tensor one_inf = Tensor::zeros(Float32, {size, size});
    one_inf.set(size * size - 1, kInfinity);
    CHECK(count_bad(evaluate(cpu(1), {{.primitive = P::Dot}, {zeros, one_inf}})).nan == size);
    CHECK(count_bad(evaluate(cpu(1), {{.primitive = P::Dot}, {one_inf, zeros}})).nan == size);
  }
}

TEST_CASE("factorisations return on values that overflow inside them") {
  const Tensor huge = noise(Float32, {40, 40});
  for (int64_t i = 0; i < huge.size(); ++i) {
    huge.set(i, huge.at(i) * 3e38);
  }
  for (const P primitive : {P::Cholesky, P::Lu, P::Qr, P::Eigh, P::Svd}) {
    const Tensor result = evaluate(cpu(1), {{.primitive = primitive}, {huge}});
    CHECK(count_bad(result).bad() > 0);
    for (int64_t step = 0; step < 40 && primitive == P::Lu; ++step) {
      const double pivot = result.at(huge.size() + step);
      CHECK((pivot >= static_cast<double>(step) && pivot < 40));
    }
  }
}

TEST_CASE("a destination without memory is only scanned") {
  const TensorType type{Float32, {70, 1000}};
  Body body({type});
  const int root = body.add({.primitive = P::Sqrt, .args = {0}});
  const int sum = body.add({.primitive = P::Reduce, .args = {root}, .axes = {1}});
  const int scaled = body.add({.primitive = P::Div, .args = {0, sum}});
  for (const int slot :
       {0, root, root, sum, scaled, body.add({.primitive = P::Log, .args = {0}})}) {
    body.add_output(slot);
  }
  const Tensor x = spoiled(whole(Float32, type.shape, 0, 3));
  const auto counts_storing = [&](int chosen) {
    std::vector<Tensor> destinations;
    for (const int slot : body.outputs()) {
      const Shape& shape = body.type(slot).shape;
      const bool stores = (chosen >> destinations.size() & 1) != 0;
      destinations.push_back(stores ? cpu(3).allocate(Float32, shape)
                                    : Tensor{Float32, {shape, {0, 0}, 0}, nullptr});
    }
    return cpu(3).run(body, {&x, 1}, destinations);
  };
  const std::vector<Counts> expected = counts_storing(63);
  for (int chosen = 0; chosen < 63; ++chosen) {
    CHECK(counts_storing(chosen) == expected);
  }
}

TEST_CASE("flushing denormals ends with the body") {
  const std::vector<Tensor> tiny = {list(Float32, {1e-38}), list(Float32, {0.5})};
  CHECK(evaluate(cpu(1), {{.primitive = P::Mul}, tiny, {}, true}).at(0) == 0);
  CHECK(evaluate(cpu(1), {{.primitive = P::Mul}, tiny}).at(0) > 0);
}

TEST_CASE("the first bad index is reported, whichever thread meets it") {
  const Tensor indexes = whole(Int64, {200000}, 6, 9);
  for (int64_t i = 0; i < 60000; ++i) {
    indexes.set_integer(i, 0);
  }
  indexes.set_integer(60000, 5);
  CHECK_THROWS_WITH_AS(evaluate(cpu(3), {{.primitive = P::Gather}, {noise(Float32, {5}), indexes}}),
                       "the index 5 is out of range for an axis of size 5", KernelFault);
}

TEST_CASE("copies keep every element, in any layout") {
  using enum Arrangement;
  const Tensor source = spoiled(noise(Complex64, {300, 301}));
  for (const Arrangement arrangement : {Packed, Transposed, ReversedWithGaps}) {
    const GuardedTensor target(source.type(), arrangement);
    cpu(3).copy(source, target.tensor);
    CHECK(difference(target.tensor, source) == "");
    CHECK(target.guards_intact());
  }
}

TEST_CASE("a tensor outlives its backend") {
  const Tensor tensor = make_cpu_backend(1)->allocate(Float32, {100000});
  tensor.set(99999, 3);
  CHECK(tensor.at(99999) == 3);
}

TEST_CASE("the pool merges freed neighbours") {
  constexpr int64_t kBytes = 1 << 20;
  nanhunt::cpu::BufferPool pool;
  std::byte* first = pool.acquire(kBytes);
  std::byte* second = pool.acquire(kBytes);
  std::byte* third = pool.acquire(kBytes);
  CHECK(second >= first + kBytes);
  pool.release(first, kBytes);
  pool.release(second, kBytes);
  CHECK(pool.acquire(2 * kBytes) == first);
  pool.release(first, 2 * kBytes);
  pool.release(third, kBytes);
}

#ifdef __linux__
TEST_CASE("OpenBLAS starts no threads") {
  // This gives the only pool of the tests its two workers.
  evaluate(cpu(3), {{.primitive = P::Dot}, {noise(Float32, {600, 60}), noise(Float32, {60, 600})}});
  const std::filesystem::directory_iterator threads("/proc/self/task");
  CHECK(std::distance(begin(threads), end(threads)) == 3);
}
#endif

}  // namespace nanhunt::testing
