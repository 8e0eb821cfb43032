// A body that is run or opened in blocks has the values of the whole.
#include <doctest/doctest.h>

#include "graph/chunks.h"
#include "kernels/run_in_blocks.h"
#include "random_body.h"

namespace nanhunt::testing {
namespace {

std::vector<Tensor> values_of_all_slots(const Body& body, std::vector<Tensor> values) {
  for (int slot = body.input_count(); slot < body.slot_count(); ++slot) {
    std::vector<Tensor> args;
    for (const int arg : body.node(slot).args) {
      args.push_back(values[arg]);
    }
    values.push_back(reference().evaluate(body, slot, args));
  }
  return values;
}

void check_opened(const Body& body, const Blocks& blocks, const std::vector<Tensor>& whole) {
  for (int block = 0; block < blocks.count(); ++block) {
    const BodyCut cut = blocks.cut(block);
    std::vector<Tensor> operands;
    for (int input = 0; input < body.input_count(); ++input) {
      const std::optional<Box> box = cut.part(input);
      operands.push_back(box ? part_of(whole[input], *box)
                             : Tensor::zeros(whole[input].dtype, {0}));
    }
    const std::vector<Tensor> parts = values_of_all_slots(cut.build_in_place(), operands);
    for (int slot = 0; slot < body.slot_count(); ++slot) {
      // Row numbers count from the block's first row.
      if (const std::optional<Box> box = cut.part(slot); box && body.type(slot).dtype != Int64) {
        REQUIRE(difference(parts[slot], part_of(whole[slot], *box)) == "");
      }
    }
  }
}

void check_run(Backend& backend, const Body& body, const std::vector<Tensor>& whole,
               const Blocks& blocks) {
  Device* device = as_device(backend);
  std::vector<Tensor> results;
  for (const int slot : body.outputs()) {
    const Tensor result = GuardedTensor(body.type(slot), Arrangement::Transposed).tensor;
    results.push_back(device == nullptr ? result : device->to_device(result));
  }
  const std::span operands = std::span(whole).first(body.input_count());
  std::vector<Counts> counts;
  if (device == nullptr) {
    counts = run_in_blocks(backend, body, &blocks, operands, results);
  } else {
    const StartedBlocks started = start_in_blocks(*device, body, &blocks, operands, results);
    std::vector<Completion> completions = device->finish();
    REQUIRE(completions.size() == started.count());
    counts = started.joined(completions).counts;
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const Tensor& expected = whole[body.outputs()[i]];
    REQUIRE(difference(device == nullptr ? results[i] : device->to_host(results[i]), expected) ==
            "");
    REQUIRE(counts[i] == count_bad(expected));
  }
}

void check_blocks(const Body& body, const std::vector<Tensor>& operands, int64_t elements) {
  const std::vector<Tensor> whole = values_of_all_slots(body, operands);
  const auto blocks = Blocks::of(body, elements);
  check_opened(body, *blocks, whole);
  for (Backend* backend : {&cpu(1), &cpu(3), static_cast<Backend*>(&cuda())}) {
    check_run(*backend, body, whole, *blocks);
  }
}

int add_strided(Body& body, int slot, Shape shape, Shape strides) {
  return body.add({.primitive = Primitive::View,
                   .args = {slot},
                   .shape = std::move(shape),
                   .strides = std::move(strides)});
}

// The products of a causal attention and of its gradient, with two query heads for each key head.
// Without the softmax, whole numbers keep every sum exact.
Body products_of_attention(int64_t heads, int64_t length, int64_t features) {
  using enum Primitive;
  const Shape query = {heads, length, features};
  const int64_t head = length * features;
  Body body({{Float32, query}, {Float32, {heads / 2, length, features}}});
  const auto dot = [&](int a, int b) { return body.add({.primitive = Dot, .args = {a, b}}); };
  const int repeated = add_strided(body, 1, {heads / 2, 2, head}, {head, 0, 1});
  const int keys = add_strided(body, repeated, query, {head, features, 1});
  const int scores =
      dot(0, add_strided(body, keys, {heads, features, length}, {head, 1, features}));
  const int numbers = body.add({.primitive = Iota, .dtype = Int32, .shape = {length}});
  const int visible = body.add({.primitive = Le,
                                .args = {add_strided(body, numbers, {1, length}, {0, 1}),
                                         add_strided(body, numbers, {length, 1}, {1, 0})}});
  const int zero = body.add({.primitive = Constant, .dtype = Float32});
  const int weights = body.add({.primitive = Select, .args = {visible, scores, zero}});
  body.add_output(dot(weights, keys));
  const int peaks =
      body.add({.primitive = Reduce, .args = {weights}, .axes = {2}, .combine = Combine::Max});
  body.add_output(
      body.add({.primitive = Pad, .args = {peaks, zero}, .low = {0, 0, 0}, .high = {0, 3, 0}}));
  const int turned =
      add_strided(body, weights, {heads, length, length}, {length * length, 1, length});
  const int by_group = add_strided(body, dot(turned, 0), {heads / 2, 2, length, features},
                                   {2 * head, head, features, 1});
  body.add_output(body.add({.primitive = Reduce, .args = {by_group}, .axes = {1}}));
  return body;
}

// The logit of each row's label, less the row's largest.
Body picked_logits(int64_t rows, int64_t classes) {
  using enum Primitive;
  Body body({{Float32, {rows, classes}}, {Int64, {rows, 1}}});
  const int peaks =
      body.add({.primitive = Reduce, .args = {0}, .axes = {1}, .combine = Combine::Max});
  const int shifted = body.add({.primitive = Sub, .args = {0, peaks}});
  const int numbers = body.add({.primitive = Iota, .dtype = Int64, .shape = {rows}});
  const int row = add_strided(body, numbers, {rows, 1}, {1, 1});
  body.add_output(body.add({.primitive = Gather, .args = {shifted, row, 1}}));
  return body;
}

}  // namespace

TEST_CASE("random bodies give the same in blocks") {
  const std::vector<Shape> shapes = {{37}, {6, 7}, {5, 1, 9}, {3, 4, 5}, {35, 2}};
  int cut = 0;
  for (uint64_t seed = 0; seed < 600; ++seed) {
    INFO("seed ", seed);
    const RandomBody random(seed, shapes[seed % shapes.size()]);
    if (const auto elements = static_cast<int64_t>(4 + seed % 7);
        Blocks::of(random.body, elements)) {
      ++cut;
      check_blocks(random.body, random.operands, elements);
    }
  }
  CHECK(cut > 100);
}

TEST_CASE("attention gives the same in blocks of heads and of rows") {
  const Body body = products_of_attention(6, 19, 2);
  for (const int64_t elements : {50, 130, 400}) {
    INFO("blocks of ", elements);
    REQUIRE(Blocks::of(body, elements));
    check_blocks(body, {spoiled(whole(Float32, {6, 19, 2})), spoiled(whole(Float32, {3, 19, 2}))},
                 elements);
  }
}

TEST_CASE("a block of attention grows with the length at most") {
  for (const int64_t length : {4096, 32768}) {
    const auto blocks = Blocks::of(products_of_attention(2, length, 64), 1 << 20);
    REQUIRE(blocks);
    CHECK(blocks->largest() <= std::max<int64_t>(1 << 20, length * 2 * 64));
  }
}

TEST_CASE("labels pick the same logits in blocks, and a bad one still raises") {
  const Body body = picked_logits(11, 7);
  const std::vector operands = {spoiled(whole(Float32, {11, 7})), whole(Int64, {11, 1}, 0, 6)};
  const auto blocks = Blocks::of(body, 14);
  REQUIRE(blocks);
  check_blocks(body, operands, 14);

  operands[1].set(9, 7);
  CHECK_THROWS_AS(run_in_blocks(cpu(1), body, blocks.get(), operands, {}), KernelFault);
  const std::vector results = {cuda().allocate(Float32, {11, 1})};
  const StartedBlocks started = start_in_blocks(cuda(), body, blocks.get(), operands, results);
  std::vector<Completion> completions = cuda().finish();
  CHECK(started.joined(completions).fault.has_value());
}

TEST_CASE("the chunks of a tensor give its elements in order") {
  for (const Shape& shape : std::vector<Shape>{{}, {0, 3}, {70001}, {2, 3, 300, 90}, {2, 66000}}) {
    const Tensor tensor = noise(Float32, shape);
    std::vector<double> seen;
    for_each_value(tensor, [&](double value) { seen.push_back(value); });
    CHECK(seen == tensor.values());
  }
}

TEST_CASE("a product with a bias is left whole") {
  Body body({{Float32, {64, 8}}, {Float32, {8, 64}}, {Float32, {64}}});
  const int product = body.add({.primitive = Primitive::Dot, .args = {0, 1}});
  body.add_output(body.add({.primitive = Primitive::Add, .args = {product, 2}}));
  CHECK_FALSE(Blocks::of(body, 64));
}

}  // namespace nanhunt::testing
