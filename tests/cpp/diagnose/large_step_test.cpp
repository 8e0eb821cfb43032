// Fusing ops, and computing activations again, change no count.
#include <doctest/doctest.h>

#include <nlohmann/json.hpp>
#include <random>

#include "cpu/cpu_backend.h"
#include "replay/replay.h"
#include "tensor/error.h"
#include "trace/readers.h"

namespace nanhunt {
namespace {

class MeasuringBackend : public Backend {
 public:
  int64_t peak_bytes = 0;
  int runs = 0;

  std::string_view name() const override { return cpu_->name(); }
  Tensor allocate(DType dtype, const Shape& shape) override {
    Tensor tensor = cpu_->allocate(dtype, shape);
    peak_bytes = std::max(peak_bytes, bytes_ += tensor.bytes());
    tensor.memory = {tensor.memory.get(), [this, tensor](std::byte*) { bytes_ -= tensor.bytes(); }};
    return tensor;
  }
  void copy(const Tensor& from, const Tensor& to) override { cpu_->copy(from, to); }
  Counts scan(const Tensor& tensor) override { return cpu_->scan(tensor); }
  Tensor evaluate(const Body& body, int slot, std::span<const Tensor> args) override {
    return cpu_->evaluate(body, slot, args);
  }
  std::vector<Counts> run(const Body& body, std::span<const Tensor> operands,
                          std::span<const Tensor> destinations) override {
    ++runs;
    return cpu_->run(body, operands, destinations);
  }

 private:
  std::unique_ptr<Backend> cpu_ = make_cpu_backend(1);
  int64_t bytes_ = 0;
};

// Layers of a normalization and random element ops, and a backward pass that reads some of their
// values.
Trace random_step(unsigned seed) {
  using Json = nlohmann::json;
  constexpr int kLayers = 24;
  constexpr int kOpsInLayer = 8;
  constexpr int64_t kSize = 3 * kLargeElements + 5;
  const Json type = {{"dtype", "float32"}, {"shape", {kSize}}};
  Json trace = {{"summary", {{"format", 1}}}};
  for (const char* phase : {"forward", "backward"}) {
    trace["sites"].push_back({{"name", "op"}, {"phase", phase}});
  }
  const auto add_body = [&](int inputs, const std::string& nodes) {
    const Json parsed = Json::parse(nodes);
    trace["bodies"].push_back({{"inputs", std::vector(inputs, type)},
                               {"nodes", parsed},
                               {"outputs", {inputs + parsed.size() - 1}}});
  };
  add_body(0, cat(R"([{"op": "iota", "dtype": "float32", "size": )", kSize,
                  R"(}, {"op": "sqrt", "args": [0]}, {"op": "sin", "args": [1]}])"));
  add_body(2, R"([{"op": "abs", "args": [1]},
                  {"op": "reduce", "args": [2], "axes": [0], "combine": "max"},
                  {"op": "div", "args": [1, 3]}, {"op": "add", "args": [4, 0]}])");
  for (const std::string name : {"add", "mul", "max"}) {
    add_body(2, R"([{"op": ")" + name + R"(", "args": [0, 1]}])");
  }
  int count = 0;
  const auto add_op = [&](int site, int body, const std::vector<int>& operands) {
    Json views = Json::array();
    for (const int value : operands) {
      views.push_back({{"value", value}, {"shape", {kSize}}});
    }
    trace["ops"].push_back(
        {{"site", site}, {"body", body}, {"operands", views}, {"results", Json::array({type})}});
    return count++;
  };

  std::mt19937 random(seed);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  std::vector<int> starts;
  add_op(0, 0, {});
  for (int layer = 0; layer < kLayers; ++layer) {
    const int start = starts.emplace_back(add_op(0, 1, {0, count - 1}));
    for (int made = 1; made < kOpsInLayer; ++made) {
      add_op(0, 2 + below(3), {start + below(made), start + below(made)});
    }
  }
  for (int layer = kLayers; layer-- > 0;) {
    for (int made = 1; made < kOpsInLayer; ++made) {
      add_op(1, 2 + below(2), {count - 1, starts[layer] + below(kOpsInLayer)});
    }
    add_op(1, 1, {starts[layer], count - 1});
  }
  Trace whole = read_text_form(trace.dump());
  validate(whole);
  return whole;
}

TEST_CASE("a large step takes fewer passes and less memory, and has the same counts") {
  const Trace trace = random_step(1);
  MeasuringBackend quick_backend;
  MeasuringBackend plain_backend;
  Replay quick(trace, quick_backend, {});
  // Whoever listens to each op gets them one by one.
  Replay plain(trace, plain_backend, {.on_op = [](int) {}});
  quick.run();
  plain.run();
  for (int value = 0; value < std::ssize(trace.values); ++value) {
    CHECK(quick.counts(value) == plain.counts(value));
  }
  CHECK(plain.counts(trace.op_count() - 1).value().max_abs > 0);
  CHECK(quick_backend.runs < plain_backend.runs);
  CHECK(quick_backend.peak_bytes < plain_backend.peak_bytes / 2);
}

}  // namespace
}  // namespace nanhunt
