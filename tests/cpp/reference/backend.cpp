#include "reference/backend.h"
#include "reference/evaluation.h"

namespace nanhunt {
namespace reference {
namespace {

void run_check(const Evaluation& eval) {
  for (int64_t i = 0; i < eval.result.size(); ++i) {
    if (eval.args[0].integer_at(i) == 0) {
      throw KernelFault(KernelFault::Kind::FailedCheck, eval.node.message);
    }
    eval.result.set_integer(i, 1);
  }
}

class ReferenceBackend final : public Backend {
 public:
  std::string_view name() const override { return "reference"; }

  Tensor allocate(DType dtype, const Shape& shape) override { return Tensor::zeros(dtype, shape); }

  void copy(const Tensor& from, const Tensor& to) override {
    for (int64_t i = 0; i < from.size(); ++i) {
      copy_element(from, i, to, i);
    }
  }

  Counts scan(const Tensor& tensor) override { return count_bad(tensor); }

  Tensor evaluate(const Body& body, int slot, std::span<const Tensor> args) override {
    const TensorType& type = body.type(slot);
    const Evaluation eval{body.node(slot), args, allocate(type.dtype, type.shape),
                          body.flush_denormals};
    switch (info(eval.node.primitive).family) {
      case Family::Source:
        run_source(eval);
        break;
      case Family::Element:
        run_element(eval);
        break;
      case Family::Move:
        run_move(eval);
        break;
      case Family::Axes:
        run_axes(eval);
        break;
      case Family::Product:
        run_product(eval);
        break;
      case Family::Matrix:
        run_matrix(eval);
        break;
      case Family::Sequence:
        run_sequence(eval);
        break;
      case Family::Check:
        run_check(eval);
        break;
    }
    return eval.result;
  }

  std::vector<Counts> run(const Body& body, std::span<const Tensor> operands,
                          std::span<const Tensor> destinations) override {
    std::vector<Tensor> values(operands.begin(), operands.end());
    for (int slot = body.input_count(); slot < body.slot_count(); ++slot) {
      std::vector<Tensor> args;
      for (const int arg : body.node(slot).args) {
        args.push_back(values[arg]);
      }
      values.push_back(evaluate(body, slot, args));
    }
    std::vector<Counts> counts;
    for (size_t i = 0; i < destinations.size(); ++i) {
      const Tensor& output = values[body.outputs()[i]];
      if (destinations[i]) {
        copy(output, destinations[i]);
      }
      counts.push_back(scan(destinations[i] ? destinations[i] : output));
    }
    return counts;
  }
};

}  // namespace
}  // namespace reference

std::unique_ptr<Backend> make_reference_backend() {
  return std::make_unique<reference::ReferenceBackend>();
}

}  // namespace nanhunt
