// What the CUDA backend promises beyond agreeing with the reference.
#include <doctest/doctest.h>

#include <random>

#include "cuda/device_view.h"
#include "emulator.h"
#include "harness.h"
#include "tensor/error.h"

namespace nanhunt::testing {
namespace {

using P = Primitive;

// What the emulator does for one run of the body, on operands that are there already.
emulator::Counters cost_of(const Body& body, std::vector<Tensor> operands) {
  const auto device = emulated(emulator::kPlain);
  for (Tensor& operand : operands) {
    operand = device->to_device(operand);
  }
  const TensorType& type = body.type(body.outputs()[0]);
  const Tensor result = device->allocate(type.dtype, type.shape);
  emulator::counters() = {};
  device->run(body, operands, {&result, 1});
  return emulator::counters();
}

}  // namespace

TEST_CASE("a device under a GPU's name is no emulator") {
  const int64_t launches = emulator::counters().launches;
  CHECK(evaluate(cuda(), {{.primitive = P::Neg}, {list(Float32, {2})}}).at(0) == -2);
  CHECK((emulator::counters().launches > launches) == cuda().name().starts_with("emulated"));
}

TEST_CASE("CUDA's long float32 sum does not drift") {
  constexpr int64_t kTerms = 1 << 18;
  for (const int64_t columns : {1, 8}) {
    const Tensor terms = tensor(Float32, {}, {0.1}).broadcast_to({kTerms, columns});
    const Tensor sum = evaluate(cuda(), {{.primitive = P::Reduce, .axes = {0}}, {terms}});
    CHECK(sum.at(0) == doctest::Approx(0.1 * kTerms).epsilon(3e-6));
  }
}

TEST_CASE("long lines along axes are scanned in chunks, to the same totals") {
  for (const Shape& shape : {Shape{257, 2}, Shape{512, 1}, Shape{1000, 3}, Shape{66000, 1}}) {
    for (const DType dtype : {Float32, Int64}) {
      const Tensor terms = whole(dtype, shape);
      if (is_float(dtype)) {
        terms.set(terms.size() / 2, kInfinity);
        terms.set(terms.size() * 7 / 8, kNaN);
      }
      for (const Combine combine : {Combine::Sum, Combine::Min}) {
        const Case each{{.primitive = P::Scan, .axes = {0}, .combine = combine}, {terms}};
        CHECK(difference(evaluate(cuda(), each), evaluate(cpu(1), each)) == "");
        CHECK(cost_of(body_of(each), each.args).launches >= 4);
      }
    }
  }
}

TEST_CASE("CUDA does not fuse a product and a sum into one rounding") {
  Body body({{Float32, {}}, {Float32, {}}});
  const int square = body.add({.primitive = P::Mul, .args = {0, 0}});
  body.add_output(body.add({.primitive = P::Sub, .args = {square, 1}}));
  const std::vector<Tensor> operands = {tensor(Float32, {}, {2e19}), tensor(Float32, {}, {3e38})};
  const Tensor result = cuda().allocate(Float32, {});
  CHECK(cuda().run(body, operands, {&result, 1})[0].posinf == 1);
}

TEST_CASE("zero times Inf is NaN in CUDA's products") {
  for (const DType dtype : {Float16, BFloat16, Float32, Float64}) {
    for (const int64_t size : {1, 17, 64}) {
      const Tensor zeros = Tensor::zeros(dtype, {size, size});
      const Tensor one_inf = Tensor::zeros(dtype, {size, size});
      one_inf.set(size * size - 1, kInfinity);
      CHECK(count_bad(evaluate(cuda(), {{.primitive = P::Dot}, {zeros, one_inf}})).nan == size);
    }
  }
}

TEST_CASE("products use TF32 only where they are allowed to") {
  const Tensor fine = tensor(Float32, {}, {1 + 0x1p-14}).broadcast_to({64, 64});
  const Tensor ones = tensor(Float32, {}, {1}).broadcast_to({64, 64});
  CHECK(evaluate(cuda(), {{.primitive = P::Dot}, {fine, ones}}).at(0) == 64 + 0x1p-8);
  // A real cuBLAS need not take the offer.
  const Case allowed{{.primitive = P::Dot, .tf32 = true}, {fine, ones}};
  CHECK(evaluate(*emulated(emulator::kPlain), allowed).at(0) == 64);
  CHECK(evaluate(cuda(), allowed).at(0) == doctest::Approx(64).epsilon(1e-3));
}

TEST_CASE("widened 16-bit factors go to the tensor cores as they are") {
  for (const DType dtype : {Float16, BFloat16}) {
    const std::vector<Tensor> operands = {whole(dtype, {5, 6}), whole(dtype, {7, 6})};
    Body body({operands[0].type(), operands[1].type()});
    const int left = body.add({.primitive = P::Convert, .args = {0}, .dtype = Float32});
    const int wide = body.add({.primitive = P::Convert, .args = {1}, .dtype = Float32});
    const int right =
        body.add({.primitive = P::View, .args = {wide}, .shape = {6, 7}, .strides = {1, 6}});
    body.add_output(body.add({.primitive = P::Dot, .args = {left, right}}));
    check_body(body, operands, {});
    const emulator::Counters cost = cost_of(body, operands);
    CHECK(cost.products_of_16_bits == 1);
    CHECK(cost.launches == 1);
  }
}

TEST_CASE("a chain of element primitives is one launch, and a long one still runs") {
  for (const int length : {20, 90}) {
    const std::vector<Tensor> operands(length / 5, whole(Float32, {9}));
    Body body(std::vector<TensorType>(operands.size(), operands[0].type()));
    int total = 0;
    for (int i = 0; i < length; ++i) {
      total = body.add({.primitive = i % 2 == 0 ? P::Add : P::Max, .args = {total, i / 5}});
    }
    body.add_output(total);
    check_body(body, operands, {});
    CHECK((cost_of(body, operands).launches == 1) == (length == 20));
  }
}

TEST_CASE("started bodies share one wait, and a bad index harms none of the others") {
  const auto own = emulated(emulator::kPlain);
  for (Device* device : {own.get(), &cuda()}) {
    const Tensor table = device->to_device(list(Float32, {1, kNaN, -kInfinity}));
    const Body body = body_of({{.primitive = P::Gather}, {table, list(Int64, {0, 0, 0})}});
    const Tensor result = device->allocate(Float32, {3});
    emulator::counters() = {};
    for (int i = 0; i < 50; ++i) {
      const Tensor indexes = i == 20 ? list(Int64, {0, 4e15, -9}) : list(Int64, {0, 1, 2});
      device->start(body, std::vector{table, indexes}, {&result, 1});
    }
    const std::vector<Completion> completions = device->finish();
    CHECK(emulator::counters().waits <= 1);
    REQUIRE(completions.size() == 50);
    for (int i = 0; i < 50; ++i) {
      const std::optional<KernelFault>& fault = completions[i].fault;
      CHECK(std::string(fault ? fault->what() : "") ==
            (i == 20 ? "the index 4000000000000000 is out of range for an axis of size 3" : ""));
      CHECK((i == 20 || completions[i].counts[0] == Counts{1, 0, 1, 1}));
    }
  }
}

TEST_CASE("a small, old GPU convolves in parts, and multiplies bfloat16 as float32") {
  const auto device = emulated(emulator::kSmallAndOld);
  const Tensor input = whole(BFloat16, {5, 2, 20, 20});
  const Tensor weight = whole(BFloat16, {2, 2, 3, 3});
  const auto node = [](P primitive, const Shape& shape) {
    return Node{.primitive = primitive,
                .shape = shape,
                .strides = {1, 1},
                .low = {1, 1},
                .high = {1, 1},
                .dilations = {1, 1}};
  };
  for (const Case& each : Cases{{node(P::Conv, {}), {input, weight}},
                                {node(P::ConvInputGrad, input.shape()), {input, weight}},
                                {node(P::ConvWeightGrad, weight.shape()), {input, input}}}) {
    CHECK(difference(evaluate(*device, each), evaluate(cpu(1), each)) == "");
  }
}

TEST_CASE("running out of device memory is an error that leaves the device usable") {
  const auto small = emulated(emulator::kSmallAndOld);
  for (Device* device : {small.get(), &cuda()}) {
    CHECK_THROWS_WITH_AS(device->allocate(Float64, {int64_t{1} << 39}),
                         doctest::Contains("too little free memory"), Error);
    CHECK(evaluate(*device, {{.primitive = P::Neg}, {list(Float32, {2})}}).at(0) == -2);
  }
}

TEST_CASE("what has too many axes for a kernel runs on the host, and is counted") {
  const auto device = emulated(emulator::kPlain);
  const GuardedTensor twisted({Float32, Shape(10, 2)}, Arrangement::Transposed);
  reference().copy(spoiled(noise(Float32, Shape(10, 2))), twisted.tensor);
  const Case each{{.primitive = P::Neg}, {twisted.tensor}};
  const Tensor result = device->allocate(Float32, Shape(10, 2));
  CHECK(device->run(body_of(each), each.args, {&result, 1})[0].nan == 1);
  CHECK(difference(device->to_host(result), evaluate(reference(), each)) == "");
  CHECK(device->host_runs() == std::map<std::string, int>{{"more than 8 strided axes", 1}});
  device->copy(twisted.tensor, result);
  CHECK(difference(device->to_host(result), twisted.tensor) == "");
  CHECK(device->scan(device->to_device(twisted.tensor)) == count_bad(twisted.tensor));
}

TEST_CASE("kernels locate elements on both sides of 2^31") {
  std::mt19937_64 random(1);
  for (int round = 0; round < 2000; ++round) {
    const auto length = [&] {
      return static_cast<int64_t>(1 + random() % (1 << (1 + round % 13)));
    };
    Layout layout{{length(), length(), length()}, {-7, 1000003, 3}, 5};
    if (round == 0) {
      layout.shape = {2, 1, (1 << 30) - 1};
    }
    const nanhunt::cuda::DeviceView device_view =
        nanhunt::cuda::device_view({Float32, layout, nullptr});
    for (const auto position :
         {layout.size() - 1, static_cast<int64_t>(random() % layout.size())}) {
      CHECK(device_view.locate(position) == layout.locate(position));
    }
  }
}

}  // namespace nanhunt::testing
