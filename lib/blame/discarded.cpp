#include "blame/discarded.h"

#include <algorithm>

namespace nanhunt {
namespace {

// Follows everything that the selections keep, back as far as the readers.
class KeptWalk : public ElementWalk {
 public:
  KeptWalk(Replay& replay, const std::vector<int>& selections, const std::vector<int>& readers)
      : ElementWalk(replay), selections_(selections), readers_(readers) {}

  std::map<int, Mask> kept;

 private:
  bool enter(int op, std::vector<Mask>& /*marks*/) override { return op >= readers_.front(); }

  void visit_node(BodyValues& values, int slot, Mask marks) override {
    const Node& node = values.body().node(slot);
    const bool masks =
        node.primitive == Primitive::Mul && std::ranges::binary_search(selections_, values.op());
    for (size_t arg = 0; arg < node.args.size(); ++arg) {
      if (!is_inexact(values.body().type(node.args[arg]).dtype)) {
        continue;
      }
      Mask passed = marks;
      if (masks && values.throughout(node.args[1 - arg], holds_only_zero_and_one)) {
        const Mask zeros = zero_elements(values.aligned_arg(slot, 1 - arg));
        std::ranges::transform(marks, zeros, passed.begin(), std::greater<>());
      }
      follow(node.args[arg], Dependence(values, slot, arg).backward(std::move(passed)));
    }
  }

  void visit_stored(int op, const std::vector<Mask>& /*marks*/) override {
    for (const View& operand : trace().operands(op)) {
      const Layout layout = without_repeats(trace().layout(operand));
      visit_operand(op, operand.value, layout, Mask(layout.size(), 1));
    }
  }

  void visit_operand(int op, int value, const Layout& layout, const Mask& marks) override {
    if (!std::ranges::binary_search(readers_, op)) {
      mark(value, layout, marks);
      return;
    }
    Mask& buffer = kept[value];
    buffer.resize(trace().values[value].size);
    merge_through(layout, marks, buffer);
  }

  const std::vector<int>& selections_;
  const std::vector<int>& readers_;
};

}  // namespace

std::map<int, Mask> discarded_elements(Replay& replay, const std::vector<int>& selections,
                                       const std::vector<int>& readers, int operand) {
  const Trace& trace = replay.trace();
  KeptWalk walk(replay, selections, readers);
  for (const int selection : selections) {
    for (const Result& result : trace.results(selection)) {
      walk.mark_whole(result.view.value);
    }
  }
  walk.run();

  std::map<int, Mask> discarded;
  for (const int reader : readers) {
    const View& view = trace.operands(reader)[operand];
    const Mask& kept = walk.kept[view.value];
    Mask& buffer = discarded[view.value];
    buffer.resize(trace.values[view.value].size);
    for_each_position(trace.layout(view),
                      [&](int64_t at) { buffer[at] = kept.empty() || kept[at] == 0 ? 1 : 0; });
  }
  return discarded;
}

}  // namespace nanhunt
