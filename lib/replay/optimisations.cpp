// Finds the places at which each optimisation applies.
#include "replay/optimisations.h"

#include <algorithm>

#include "replay/optimised_body.h"

namespace nanhunt {
namespace {

using Optimisations = std::vector<Optimisation>;

bool works_in_any_float(const Node& node) {
  const Family family = info(node.primitive).family;
  return (family == Family::Element || family == Family::Move || family == Family::Axes ||
          family == Family::Product) &&
         node.primitive != Primitive::Bitcast && node.primitive != Primitive::Nextafter;
}

bool has_product(const Body& body) {
  return std::ranges::any_of(body.nodes(), [](const Node& node) {
    return info(node.primitive).family == Family::Product;
  });
}

class OptimisationFinder {
 public:
  OptimisationFinder(Replay& base, const std::vector<int>& ops)
      : base_(base), trace_(base.trace()), ops_(ops) {
    for (const Input& input : trace_.inputs) {
      if (input.role != InputRole::Constant) {
        variables_.insert(input.view.value);
      }
    }
    for (const int op : ops) {
      const Body& body = *trace_.body(op);
      for (int slot = body.input_count(); slot < body.slot_count(); ++slot) {
        look_at({op, slot});
      }
    }
  }

  // Dropping every rounding can be harmless where dropping some is not, so there are several sets.
  std::vector<Optimisations> sets() {
    std::vector<Optimisations> all = {
        unrounded_if([](const Optimisation& each) {
          return each.kind == OptimisationKind::RecomputeUnrounded;
        }),
        unrounded_if([&](const Optimisation& each) { return stays_in_registers(each); }),
        unrounded_,
        fused_[0],
        fused_[1],
        fused_for_later_readers(),
        regrouped_,
        inverted_,
        rounded_};
    const auto is_same = [](const Optimisation& first, const Optimisation& second) {
      return std::tie(first.kind, first.reader.op, first.reader.slot, first.arg) ==
             std::tie(second.kind, second.reader.op, second.reader.slot, second.arg);
    };
    std::vector<Optimisations> distinct;
    for (Optimisations& set : all) {
      if (!set.empty() &&
          (distinct.empty() || !std::ranges::equal(set, distinct.back(), is_same))) {
        distinct.push_back(std::move(set));
      }
    }
    return distinct;
  }

 private:
  const Node& node(OpSlot at) const { return trace_.body(at.op)->node(at.slot); }
  DType dtype(OpSlot at) const { return trace_.body(at.op)->type(at.slot).dtype; }
  bool is_input(OpSlot at) const { return trace_.body(at.op)->is_input(at.slot); }
  OpSlot argument(OpSlot at, int arg) const { return {at.op, node(at).args[arg]}; }
  bool computes(OpSlot at, Primitive primitive) const {
    return !is_input(at) && node(at).primitive == primitive;
  }
  bool is_sum(OpSlot at) const {
    return computes(at, Primitive::Add) || computes(at, Primitive::Sub);
  }

  OpSlot source_of(OpSlot at) const {
    while (const std::optional<OpSlot> earlier = moved_from(trace_, at)) {
      at = *earlier;
    }
    return at;
  }

  bool is_constant(OpSlot at) const {
    at = source_of(at);
    if (computes(at, Primitive::Convert)) {
      return is_constant(argument(at, 0));
    }
    if (!is_input(at)) {
      return computes(at, Primitive::Constant);
    }
    const int value = trace_.operands(at.op)[at.slot].value;
    return trace_.is_leaf(value) && !variables_.contains(value);
  }

  void look_at(OpSlot at) {
    const Primitive primitive = node(at).primitive;
    if (primitive == Primitive::View || !works_in_any_float(node(at))) {
      return;
    }
    find_roundings(at);
    if (is_sum(at) && dtype(at) == DType::Float32) {
      find_products(at);
    }
    if (is_float(dtype(at))) {
      find_regroupings(at);
    }
    if (primitive == Primitive::Div && is_float(dtype(at)) &&
        (is_constant(argument(at, 1)) || computes(source_of(argument(at, 1)), Primitive::Sqrt))) {
      inverted_.push_back({OptimisationKind::Reciprocal, at, 1, at});
    }
  }

  void find_roundings(OpSlot at) {
    for (int arg = 0; arg < std::ssize(node(at).args); ++arg) {
      if (!is_narrow_float(dtype(argument(at, arg)))) {
        continue;
      }
      const OpSlot source = source_of(argument(at, arg));
      if (!is_input(source) && works_in_any_float(node(source))) {
        const bool is_later = trace_.site(at.op).phase == Phase::Backward &&
                              trace_.site(source.op).phase == Phase::Forward &&
                              is_one_pass(trace_.body(source.op));
        unrounded_.push_back(
            {is_later ? OptimisationKind::RecomputeUnrounded : OptimisationKind::DropRounding, at,
             arg, source});
      }
    }
    if (dtype(at) == DType::Float32 && !computes(at, Primitive::Convert) &&
        is_narrow_float(trace_.type(trace_.results(at.op).front().view).dtype)) {
      rounded_.push_back({OptimisationKind::KeepRounding, at, 0, at});
    }
  }

  // Of two products only one is fused, and which is the compiler's choice.
  void find_products(OpSlot sum) {
    Optimisations found;
    for (const int arg : {0, 1}) {
      if (const OpSlot source = source_of(argument(sum, arg)); computes(source, Primitive::Mul)) {
        found.push_back({OptimisationKind::FuseMultiplyAdd, sum, arg, source});
      }
    }
    if (!found.empty()) {
      fused_[0].push_back(found.front());
      fused_[1].push_back(found.back());
    }
  }

  // The node behind a slot, if its elements have not moved on the way.
  std::optional<OpSlot> unmoved_source(OpSlot at) const {
    if (!is_input(at)) {
      return at;
    }
    const View& view = trace_.operands(at.op)[at.slot];
    const std::optional<OpSlot> source = moved_from(trace_, at);
    const bool is_unmoved =
        source && trace_.layout(view) == trace_.layout(trace_.result_of(view.value).view);
    return is_unmoved ? source : std::nullopt;
  }

  // Two divisions, or else two sums or two products that each take a constant.
  void find_regroupings(OpSlot outer) {
    const bool divides = computes(outer, Primitive::Div);
    if (!divides && !is_sum(outer) && !computes(outer, Primitive::Mul)) {
      return;
    }
    for (const int arg : {0, 1}) {
      const std::optional<OpSlot> inner = unmoved_source(argument(outer, arg));
      if (!inner || !(is_sum(outer) ? is_sum(*inner) : computes(*inner, node(outer).primitive))) {
        continue;
      }
      for (const int moved : {1, 0}) {
        if (divides ||
            (is_constant(argument(outer, 1 - arg)) && is_constant(argument(*inner, moved)))) {
          regrouped_.push_back({OptimisationKind::Regroup, outer, arg, *inner, moved});
          return;
        }
      }
    }
  }

  // The results of reductions and products are stored, and products read what is stored.
  bool stays_in_registers(const Optimisation& each) const {
    return !has_product(*trace_.body(each.reader.op)) &&
           (each.source.op == each.reader.op || is_one_pass(trace_.body(each.source.op)));
  }

  Optimisations unrounded_if(const std::function<bool(const Optimisation&)>& test) const {
    Optimisations chosen;
    std::ranges::copy_if(unrounded_, std::back_inserter(chosen), test);
    return chosen;
  }

  Optimisations fused_for_later_readers() {
    std::unordered_map<int, OpSlot> sums;
    for (const Optimisation& each : fused_[0]) {
      if (is_one_pass(trace_.body(each.reader.op))) {
        sums[each.reader.op] = each.reader;
      }
    }
    Replay fused(base_, optimised(trace_, fused_[0]));
    std::unordered_map<int, int> first_readers;
    Optimisations found;
    for (const int op : ops_) {
      for (int operand = 0; operand < trace_.ops[op].operand_count; ++operand) {
        const View& view = trace_.operands(op)[operand];
        const auto sum = sums.find(trace_.producer(view.value));
        if (sum == sums.end() || first_readers.emplace(view.value, op).first->second == op) {
          continue;
        }
        try {
          if (Tensor data = fused.read(view); data.dtype == trace_.type(view).dtype) {
            found.push_back({OptimisationKind::RecomputeFused,
                             {op, operand},
                             0,
                             sum->second,
                             0,
                             std::move(data)});
          }
        } catch (const Unavailable&) {
          return found;  // With the products fused, an earlier op raises.
        }
      }
    }
    return found;
  }

  Replay& base_;
  const Trace& trace_;
  const std::vector<int>& ops_;
  std::unordered_set<int> variables_;  // The leaves that are no constants.
  Optimisations unrounded_;
  std::array<Optimisations, 2> fused_;
  Optimisations regrouped_;
  Optimisations inverted_;
  Optimisations rounded_;
};

}  // namespace

std::vector<std::vector<Optimisation>> optimisations_of(Replay& base, const std::vector<int>& ops) {
  return OptimisationFinder(base, ops).sets();
}

}  // namespace nanhunt
