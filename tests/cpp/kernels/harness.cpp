#include "harness.h"

#include <doctest/doctest.h>

#include <cstring>
#include <iomanip>
#include <numeric>
#include <optional>

#include "cpu/cpu_backend.h"
#include "emulator.h"
#include "kernels/plugin.h"
#include "reference/backend.h"
#include "tensor/error.h"

extern "C" const nanhunt::Plugin nanhunt_plugin;

namespace nanhunt::testing {
namespace {

struct Outcome {
  std::vector<Tensor> outputs;
  std::optional<KernelFault::Kind> fault;
};

std::vector<Tensor> arranged(const std::vector<Tensor>& tensors, Arrangement arrangement) {
  std::vector<Tensor> copies;
  for (const Tensor& tensor : tensors) {
    copies.push_back(GuardedTensor(tensor.type(), arrangement).tensor);
    reference().copy(tensor, copies.back());
  }
  return copies;
}

Outcome run_whole(Backend& backend, const Body& body, const std::vector<Tensor>& operands,
                  Arrangement arrangement) {
  Outcome outcome;
  std::vector<GuardedTensor> destinations;
  for (const int slot : body.outputs()) {
    const Tensor& output = destinations.emplace_back(body.type(slot), arrangement).tensor;
    // An element that is never written must not pass as zero.
    reference().copy(tensor(output.dtype, {}, {77}).broadcast_to(output.shape()), output);
    outcome.outputs.push_back(output);
  }
  try {
    const std::vector<Counts> counts = backend.run(body, operands, outcome.outputs);
    for (size_t i = 0; i < destinations.size(); ++i) {
      CHECK(counts.at(i) == count_bad(outcome.outputs[i]));
      CHECK(backend.scan(outcome.outputs[i]) == counts.at(i));
      CHECK(destinations[i].guards_intact());
    }
  } catch (const KernelFault& fault) {
    return {{}, fault.kind};
  }
  return outcome;
}

Outcome run_by_node(Backend& backend, const Body& body, std::vector<Tensor> values) {
  try {
    for (int slot = body.input_count(); slot < body.slot_count(); ++slot) {
      std::vector<Tensor> args;
      for (const int arg : body.node(slot).args) {
        args.push_back(values[arg]);
      }
      values.push_back(backend.evaluate(body, slot, args));
    }
  } catch (const KernelFault& fault) {
    return {{}, fault.kind};
  }
  Outcome outcome;
  for (const int slot : body.outputs()) {
    outcome.outputs.push_back(values[slot]);
  }
  return outcome;
}

void check_same(const char* way, const Outcome& actual, const Outcome& expected,
                Tolerance tolerance = {}) {
  INFO("run: ", std::string(way));
  CHECK(actual.fault == expected.fault);
  for (size_t i = 0; i < std::min(actual.outputs.size(), expected.outputs.size()); ++i) {
    CHECK(difference(actual.outputs[i], expected.outputs[i], tolerance) == "");
  }
}

bool is_close(double actual, double expected, double allowed) {
  return classify(actual) == classify(expected) &&
         (!std::isfinite(expected) || std::fabs(actual - expected) <= allowed);
}

std::string describe(const Body& body) {
  std::string text;
  for (int slot = 0; slot < body.slot_count(); ++slot) {
    text += cat("\n  ", slot, ": ", to_string(body.type(slot)));
    if (!body.is_input(slot)) {
      const Node& node = body.node(slot);
      text += cat(" = ", info(node.primitive).name, to_string({node.args.begin(), node.args.end()}),
                  " axes ", to_string(node.axes), " strides ", to_string(node.strides), " combine ",
                  static_cast<int>(node.combine));
    }
  }
  return text;
}

const char* real_plugin() {
  return std::getenv("NANHUNT_CUDA_PLUGIN");
}

int host_run_count(const Device& device) {
  int count = 0;
  for (const auto& [lack, runs] : device.host_runs()) {
    count += runs;
  }
  return count;
}

bool may_run_on_host(const Body& body) {
  for (int slot = 0; slot < body.slot_count(); ++slot) {
    const Family family =
        body.is_input(slot) ? Family::Source : info(body.node(slot).primitive).family;
    if (is_complex(body.type(slot).dtype) || family == Family::Matrix ||
        family == Family::Sequence) {
      return true;
    }
  }
  return false;
}

// CUDA's manual allows its functions a few more units in the last place than glibc's have, and
// lgamma many more near its zeros.
Tolerance on_real_gpu(const Body& body, Tolerance tolerance) {
  const bool has_lgamma = std::ranges::count(body.nodes(), Primitive::Lgamma, &Node::primitive) > 0;
  return {2 * tolerance.epsilons, std::max(tolerance.floor, has_lgamma ? 1.0 : 0.0)};
}

void check_on_cuda(const Body& body, const std::vector<Tensor>& operands, const Outcome& expected,
                   Tolerance tolerance) {
  using enum Arrangement;
  const int host_runs = host_run_count(cuda());
  const Outcome plain = run_whole(cuda(), body, operands, Packed);
  CHECK((host_run_count(cuda()) == host_runs || may_run_on_host(body)));
  check_same("CUDA against the reference", plain, expected,
             real_plugin() == nullptr ? tolerance : on_real_gpu(body, tolerance));
  check_same("CUDA with threads reversed", run_whole(cuda(true), body, operands, Packed), plain);
  check_same("CUDA node by node", run_by_node(cuda(), body, operands), plain);
  check_same("CUDA transposed to gaps",
             run_whole(cuda(true), body, arranged(operands, Transposed), ReversedWithGaps), plain);
  check_same("CUDA from gaps to transposed",
             run_whole(cuda(), body, arranged(operands, ReversedWithGaps), Transposed), plain);
  if (expected.fault) {
    CHECK_THROWS_AS(cuda().run(body, operands, {}), KernelFault);
  }
}

}  // namespace

std::unique_ptr<Device> emulated(int number) {
  return nanhunt_plugin.open(number, make_cpu_backend(1));
}

// Never destroyed: at exit, CUDA may have shut down first.
Device& cuda(bool reversed) {
  if (const char* path = real_plugin()) {
    static Device* const gpu = load_plugin(path).open(0, make_cpu_backend(1)).release();
    return *gpu;
  }
  static Device* const forward = emulated(emulator::kPlain).release();
  static Device* const backward = emulated(emulator::kReversed).release();
  return reversed ? *backward : *forward;
}

Backend& reference() {
  static const auto backend = make_reference_backend();
  return *backend;
}

Backend& cpu(int threads) {
  static const auto single = make_cpu_backend(1);
  static const auto several = make_cpu_backend(3);
  return threads == 1 ? *single : *several;
}

Body body_of(const Case& each) {
  std::vector<TensorType> types;
  types.reserve(each.args.size());
  for (const Tensor& arg : each.args) {
    types.push_back(arg.type());
  }
  Body body(types);
  body.flush_denormals = each.flush_denormals;
  Node node = each.node;
  node.args.resize(types.size());
  std::iota(node.args.begin(), node.args.end(), 0);
  body.add_output(body.add(node));
  return body;
}

Tensor evaluate(Backend& backend, const Case& each) {
  const Body body = body_of(each);
  return backend.evaluate(body, body.outputs()[0], each.args);
}

std::string difference(const Tensor& actual, const Tensor& expected, Tolerance tolerance) {
  if (actual.type() != expected.type()) {
    return cat(to_string(actual.type()), " should be ", to_string(expected.type()));
  }
  const DTypeInfo& type = info(expected.dtype);
  for (int64_t i = 0, size = expected.size(); i < size; ++i) {
    const std::complex<double> got = actual.complex_at(i);
    const std::complex<double> wanted = expected.complex_at(i);
    const double magnitude = std::isfinite(std::abs(wanted)) ? std::abs(wanted) : 0;
    // Denormals have few digits, so they are judged as the smallest normal value is.
    const double scale = std::max({magnitude, tolerance.floor, 4 * type.smallest / type.epsilon});
    // Narrow floats are rounded once, from a result that is far more precise.
    const double epsilons =
        is_narrow_float(expected.dtype) ? std::min(tolerance.epsilons, 1.0) : tolerance.epsilons;
    const double allowed = epsilons * type.epsilon * scale;
    const bool same = is_inexact(expected.dtype) ? is_close(got.real(), wanted.real(), allowed) &&
                                                       is_close(got.imag(), wanted.imag(), allowed)
                                                 : actual.integer_at(i) == expected.integer_at(i);
    // One NaN part makes a complex element NaN, whatever the other holds.
    if (!same && (classify(got) != kNan || classify(wanted) != kNan)) {
      return cat(std::setprecision(17), "element ", i, " is ", got, " and should be ", wanted);
    }
  }
  return "";
}

void check_body(const Body& body, const std::vector<Tensor>& operands, Tolerance tolerance) {
  using enum Arrangement;
  INFO(describe(body));
  const Outcome expected = run_whole(reference(), body, operands, Packed);
  const Outcome plain = run_whole(cpu(1), body, operands, Packed);
  check_same("against the reference", plain, expected, tolerance);
  check_same("from the cached plan", run_whole(cpu(1), body, operands, Packed), plain);
  check_same("on three threads", run_whole(cpu(3), body, operands, Packed), plain);
  check_same("node by node", run_by_node(cpu(3), body, operands), plain);
  const std::vector<Tensor> transposed = arranged(operands, Transposed);
  check_same("transposed", run_whole(cpu(3), body, transposed, Transposed), plain);
  check_same("transposed to gaps", run_whole(cpu(3), body, transposed, ReversedWithGaps), plain);
  check_same("from gaps", run_whole(cpu(3), body, arranged(operands, ReversedWithGaps), Packed),
             plain);
  if (expected.fault) {
    CHECK_THROWS_AS(cpu(1).run(body, operands, {}), KernelFault);
  }
  check_on_cuda(body, operands, expected, tolerance);
}

void check_cases(const Cases& cases) {
  for (const Case& each : cases) {
    check_body(body_of(each), each.args, each.tolerance);
  }
}

}  // namespace nanhunt::testing
