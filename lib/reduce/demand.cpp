#include "reduce/demand.h"

#include <algorithm>

namespace nanhunt {
namespace {

// Goes from the last op to the first, so that all the readers of a value come before its op.
class DemandWalk {
 public:
  DemandWalk(Replay& replay, const CutPlan& plan)
      : replay_(replay), trace_(replay.trace()), plan_(plan) {}

  Demand run() {
    for (const auto& [output, box] : plan_.ending.outputs) {
      read(output.view, box);
    }
    for (const int op : std::vector(plan_.ops.rbegin(), plan_.ops.rend())) {
      KeptOp kept{{}, {}, needed_results(op)};
      const bool raises = plan_.ending.raised && plan_.ending.raised->op == op;
      if (raises ||
          std::ranges::any_of(kept.results, [](const auto& box) { return box.has_value(); })) {
        add(op, raises, std::move(kept));
      }
    }
    return std::move(demand_);
  }

 private:
  struct Part {
    Shape of;
    Box box;
  };

  void read(const View& view, const Box& box) {
    demand_.reads[view.value].push_back(part_of(trace_.layout(view), box));
  }

  std::vector<std::optional<Box>> needed_results(int op) {
    std::vector<std::optional<Box>> boxes;
    bool any_read = false;
    for (const Result& result : trace_.results(op)) {
      std::optional<Box>& box = boxes.emplace_back();
      const Layout layout = trace_.layout(result.view);
      if (const auto reads = demand_.reads.find(result.view.value); reads != demand_.reads.end()) {
        any_read = true;
        for (const Layout& read : reads->second) {
          include(box, result.base == kNone ? box_around(read, layout) : Box::whole(layout.shape));
        }
      }
    }
    // Causes look at the forward op of a gradient op, and expect the same elements there.
    if (!any_read && !boxes.empty() && in_gradients_.contains(op)) {
      const Result& result = trace_.results(op).front();
      const Shape& shape = trace_.type(result.view).shape;
      boxes.front() = result.base == kNone
                          ? part_like(in_gradients_[op], shape).value_or(Box::element(shape, 0))
                          : Box::whole(shape);
    }
    return boxes;
  }

  static std::optional<Box> part_like(const std::vector<Part>& parts, const Shape& shape) {
    std::optional<Box> box;
    for (const Part& part : parts) {
      if (element_count(part.of) == element_count(shape)) {
        include(box, box_around(part_of(Layout::row_major(part.of), part.box),
                                Layout::row_major(shape)));
      }
    }
    return box;
  }

  void add(int op, bool raises, KeptOp kept) {
    const Body* body = trace_.body(op);
    std::vector<std::pair<int, Box>> wanted;
    std::vector<Part> parts;
    for (size_t i = 0; i < kept.results.size(); ++i) {
      const Result& result = trace_.results(op)[i];
      if (const std::optional<Box>& box = kept.results[i]) {
        parts.push_back({trace_.type(result.view).shape, *box});
        wanted.emplace_back(body == nullptr ? kNone : body->outputs()[i], *box);
        if (result.base != kNone) {
          demand_.reads[result.base].push_back(
              Layout::row_major({trace_.values[result.base].size}));
        }
      }
    }
    if (body != nullptr) {
      BodyValues values(replay_, op);
      const auto indexes = [&](int slot) { return values.at(slot); };
      kept.body.emplace(*replay_.body(op), raises ? plan_.ending.raising_slots : wanted,
                        CutOptions{plan_.window, indexes});
    }
    const std::vector<Part> results = parts;
    for (const View& operand : trace_.operands(op)) {
      const Shape& shape = trace_.type(operand).shape;
      // An opaque op is taken to work by element where its shapes allow that.
      const std::optional<Box> box = kept.body
                                         ? kept.body->part(static_cast<int>(kept.operands.size()))
                                         : part_like(results, shape).value_or(Box::whole(shape));
      kept.operands.push_back(box);
      if (box) {
        read(operand, *box);
        parts.push_back({shape, *box});
      }
    }
    if (const int forward = trace_.ops[op].forward; forward != kNone) {
      in_gradients_[forward].insert(in_gradients_[forward].end(), parts.begin(), parts.end());
    }
    demand_.ops.emplace(op, std::move(kept));
  }

  Replay& replay_;
  const Trace& trace_;
  const CutPlan& plan_;
  Demand demand_;
  std::map<int, std::vector<Part>> in_gradients_;  // By forward op.
};

}  // namespace

Demand demand_of(Replay& replay, const CutPlan& plan) {
  return DemandWalk(replay, plan).run();
}

}  // namespace nanhunt
