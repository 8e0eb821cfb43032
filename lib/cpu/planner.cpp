#include "cpu/planner.h"

#include <map>
#include <utility>

#include "cpu/kernel_call.h"
#include "cpu/reduction.h"

namespace nanhunt::cpu {
namespace {

bool is_cheap(Primitive primitive) {
  return primitive == Primitive::Add || primitive == Primitive::Sub ||
         primitive == Primitive::Mul || primitive == Primitive::Convert;
}

// For a view that only reshapes or permutes: where its argument must be written so that the view
// lands at `target`. Empty if no strides can express that.
std::optional<TensorRef> target_behind_view(const Node& node, const Shape& source,
                                            const TensorRef& target) {
  const Layout view{node.shape, node.strides, node.offset};
  if (view.size() != element_count(source) || view.size() == 0 || !view.is_dense()) {
    return std::nullopt;
  }
  const auto layout =
      permuted(target.layout, memory_order(view)).compose(Layout::row_major(source));
  return layout ? std::optional(target.with_layout(*layout)) : std::nullopt;
}

// Element nodes are not computed at once, but collected in chains: connected nodes of one shape
// that read only each other and stored values. A chain becomes one fused loop when another kind of
// node needs one of its values. A value that is needed again later is stored, unless it is cheaper
// to recompute.
//
// Softmax becomes three loops:
//   m = max(x)                      a reduction over x
//   e = exp(x - m), s = sum(e)      one loop, which stores e and reduces it
//   y = e / s                       one loop, which writes and counts the destination
class Planner {
 public:
  Planner(const Body& body, Plan& plan) : body_(body), plan_(plan), slots_(body.slot_count()) {}

  void run() {
    find_readers();
    for (int slot = 0; slot < body_.slot_count(); ++slot) {
      if (body_.is_input(slot)) {
        slots_[slot].ref = plan_.operand(slot);
      } else if (slots_[slot].needed) {
        add_node(slot);
      }
    }
    for (size_t number = 0; number < plan_.destinations().size(); ++number) {
      const TensorRef& destination = plan_.destinations()[number];
      if (plan_.is_only_scanned(destination)) {
        continue;
      }
      const TensorRef ref = stored(body_.outputs()[number]);
      // If the buffers are the same, the value was written straight to its target.
      if (ref.buffer != destination.buffer) {
        copy(plan_, ref, destination);
      }
    }
    for (const int output : body_.outputs()) {
      scan_if_not_yet(output);
    }
    plan_.finish();
  }

 private:
  static constexpr int kNone = -1;
  static constexpr int kMostRepeated = 3;
  using Registers = std::map<int, int>;  // By slot.

  struct Slot {
    bool needed = false;
    bool must_store = false;
    std::vector<int> readers;
    std::optional<TensorRef> target;
    std::optional<TensorRef> ref;
    std::vector<TensorRef> scans;  // Destinations without memory, not yet counted.
    int chain = kNone;             // Until it is computed.
  };

  void find_readers() {
    for (size_t number = 0; number < plan_.destinations().size(); ++number) {
      Slot& output = slots_[body_.outputs()[number]];
      output.needed = true;
      const TensorRef& destination = plan_.destinations()[number];
      if (plan_.is_only_scanned(destination)) {
        output.scans.push_back(destination);
      } else {
        output.must_store = true;
        output.target = destination;
      }
    }
    for (int slot = body_.slot_count() - 1; slot >= body_.input_count(); --slot) {
      const Node& node = body_.node(slot);
      Slot& self = slots_[slot];
      self.needed = self.needed || can_raise(node);
      if (!self.needed) {
        continue;
      }
      for (const int arg : node.args) {
        slots_[arg].needed = true;
        slots_[arg].readers.push_back(slot);
      }
      if (node.primitive == Primitive::View && self.target && !slots_[node.args[0]].target) {
        const int source = node.args[0];
        slots_[source].target = target_behind_view(node, body_.type(source).shape, *self.target);
      }
    }
  }

  void add_node(int slot) {
    const Node& node = body_.node(slot);
    const TensorType& type = body_.type(slot);
    if (element_count(type.shape) == 0 && !can_raise(node)) {
      slots_[slot].ref = plan_.temporary(type.dtype, type.shape);
    } else if (info(node.primitive).family == Family::Element || is_identity_view_of_chain(node)) {
      add_to_chain(slot);
    } else if (node.primitive == Primitive::Reduce) {
      add_reduction(slot);
    } else {
      KernelCall call{plan_, node, {}, type, slots_[slot].target};
      for (const int arg : node.args) {
        call.args.push_back(stored(arg));
      }
      set_result(slot, plan_call(call));
    }
  }

  bool is_identity_view_of_chain(const Node& node) const {
    return node.primitive == Primitive::View && slots_[node.args[0]].chain != kNone &&
           node.shape == body_.type(node.args[0]).shape &&
           Layout{node.shape, node.strides}.is_row_major();
  }

  // Rounds or wraps a result that was computed in a wider type.
  void set_result(int slot, const TensorRef& ref) {
    Slot& self = slots_[slot];
    const DType dtype = body_.type(slot).dtype;
    if (ref.dtype != dtype && self.target) {
      copy(plan_, ref, *self.target);
      self.ref = *self.target;
    } else {
      self.ref = converted(plan_, ref, dtype);
    }
  }

  void add_to_chain(int slot) {
    const std::vector<int>& args = body_.node(slot).args;
    for (const int arg : args) {
      if (body_.type(arg).shape != body_.type(slot).shape) {
        stored(arg);
      }
    }
    std::vector<int> chain;
    for (const int arg : args) {
      const auto other = chains_.find(slots_[arg].chain);
      if (other != chains_.end()) {
        chain.insert(chain.end(), other->second.begin(), other->second.end());
        chains_.erase(other);
      }
    }
    chain.push_back(slot);
    for (const int member : chain) {
      slots_[member].chain = slot;
    }
    chains_[slot] = std::move(chain);
  }

  void add_reduction(int slot) {
    const int arg = body_.node(slot).args[0];
    LoopBuilder loop(plan_, body_.type(arg).shape, body_.flush_denormals);
    Registers registers;
    const int value = compute(arg, loop, registers);
    end_chain(slots_[arg].chain, slot, loop, registers);
    set_result(slot, emit_reduction(plan_, loop, value, body_.node(slot)));
  }

  TensorRef stored(int slot) {
    if (!slots_[slot].ref) {
      slots_[slot].must_store = true;
      LoopBuilder loop(plan_, body_.type(slot).shape, body_.flush_denormals);
      Registers registers;
      if (slots_[slot].chain == kNone) {
        store({slot}, loop, registers);
      } else {
        end_chain(slots_[slot].chain, kNone, loop, registers);
      }
      loop.emit(loop.natural_order());
    }
    return slots_[slot].ref.value();
  }

  void scan_if_not_yet(int slot) {
    if (!slots_[slot].scans.empty()) {
      LoopBuilder loop(plan_, body_.type(slot).shape, body_.flush_denormals);
      Registers registers;
      end_chain(slots_[slot].chain, kNone, loop, registers);
      scan(slot, loop, registers);
      loop.emit(loop.natural_order());
    }
  }

  void scan(int slot, LoopBuilder& loop, Registers& registers) {
    for (const TensorRef& destination : std::exchange(slots_[slot].scans, {})) {
      loop.store(compute(slot, loop, registers), destination);
    }
  }

  // Gives the slot's register.
  int compute(int slot, LoopBuilder& loop, Registers& registers) {
    // A chain can be too long for recursion.
    std::vector<int> pending = {slot};
    while (!pending.empty()) {
      const int next = pending.back();
      if (const auto& ref = slots_[next].ref; ref && !registers.contains(next)) {
        registers[next] = loop.load(*ref);
      }
      if (registers.contains(next)) {
        pending.pop_back();
        continue;
      }
      const Node& node = body_.node(next);
      std::vector<int> args;
      for (const int arg : node.args) {
        if (registers.contains(arg)) {
          args.push_back(registers[arg]);
        } else {
          pending.push_back(arg);
        }
      }
      if (args.size() == node.args.size()) {
        const bool is_identity_view = node.primitive == Primitive::View;
        registers[next] =
            is_identity_view ? args[0] : loop.apply(node, args, body_.type(next).dtype);
      }
    }
    return registers[slot];
  }

  // Emits a chain into the loop. Stores the values that later nodes read; `reduction`, which is
  // fused onto the end of the loop, needs none stored.
  void end_chain(int name, int reduction, LoopBuilder& loop, Registers& registers) {
    if (name == kNone) {
      return;
    }
    const std::vector<int> chain = std::move(chains_.extract(name).mapped());
    const auto is_outside = [&](int reader) {
      return reader != reduction && slots_[reader].chain != name;
    };
    std::vector<int> kept;
    for (const int slot : chain) {
      const Slot& self = slots_[slot];
      const bool read_later = std::ranges::any_of(self.readers, is_outside);
      if (self.must_store || (read_later && !is_worth_repeating(slot))) {
        kept.push_back(slot);
      }
    }
    for (const int slot : chain) {
      slots_[slot].chain = kNone;
      scan(slot, loop, registers);
    }
    store(kept, loop, registers);
  }

  // Whether to recompute the slot instead of storing it, as for `x - mean`: only loops read it, and
  // a few cheap nodes compute it from one stored value of its own size.
  bool is_worth_repeating(int slot) const {
    const auto is_loop = [&](int reader) {
      const Primitive primitive = body_.node(reader).primitive;
      return primitive == Primitive::Reduce || info(primitive).family == Family::Element;
    };
    if (!std::ranges::all_of(slots_[slot].readers, is_loop)) {
      return false;
    }
    const auto is_full = [&](int arg) { return body_.type(arg).shape == body_.type(slot).shape; };
    for (int depth = 0; depth < kMostRepeated && !slots_[slot].ref; ++depth) {
      const Node& node = body_.node(slot);
      if (!is_cheap(node.primitive) || std::ranges::count_if(node.args, is_full) != 1) {
        return false;
      }
      slot = *std::ranges::find_if(node.args, is_full);
    }
    return slots_[slot].ref.has_value();
  }

  void store(const std::vector<int>& slots, LoopBuilder& loop, Registers& registers) {
    for (const int slot : slots) {
      const int value = compute(slot, loop, registers);
      if (const auto& target = slots_[slot].target) {
        loop.store(value, *target);
      }
    }
    const Layout layout = dense_layout(loop.shape(), loop.natural_order());
    for (const int slot : slots) {
      Slot& self = slots_[slot];
      self.ref = self.target;
      if (!self.ref) {
        self.ref = plan_.temporary(body_.type(slot).dtype, layout);
        loop.store(registers[slot], *self.ref);
      }
    }
  }

  const Body& body_;
  Plan& plan_;
  std::vector<Slot> slots_;
  std::map<int, std::vector<int>> chains_;  // Each is named after its last member.
};

}  // namespace

Plan make_plan(const Body& body, std::span<const Tensor> operands,
               std::span<const Tensor> destinations) {
  Plan plan(operands, destinations);
  Planner(body, plan).run();
  return plan;
}

}  // namespace nanhunt::cpu
