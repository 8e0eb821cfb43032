#include "blame/trail.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "blame/combine_masks.h"
#include "blame/event_blocks.h"
#include "blame/masked_products.h"
#include "blame/recreated_inf.h"

namespace nanhunt {
namespace {

using namespace trail_mark;

// Such a node changes no value, so marks pass through it without a look at its arguments.
bool only_copies(const Node& node) {
  using enum Primitive;
  return node.primitive == View || node.primitive == Concat || node.primitive == Pad ||
         node.primitive == Select;
}

// The mark that a bad element passes on to its sources, which hold the classes `seen`:
//
//   sources hold       the element is NaN         the element is infinite
//   NaN                follow only the NaN        follow their infinities, if they have any
//   only infinities    follow them (InfToNan)     follow them
//   nothing bad        0 (Birth)                  0 (Birth)
//
// An infinity follows those of its own sign, and the classes in `also`. Inline, to be vectorised.
inline uint8_t onward_mark(uint8_t mark, uint8_t seen, uint8_t also) {
  const uint8_t own = classes(mark);
  const uint8_t wanted_by_nan = (seen & kNan) != 0 ? kNan : kInf;
  const uint8_t wanted = (own & kNan) != 0 ? wanted_by_nan : own | also;
  return make_mark(seen & wanted, routes(mark));
}

// What becomes of the marks on a node's result. Each mask has the shape of the result.
struct MarkSplit {
  Mask to_gradient;  // To pass to the arguments that carry the incoming gradient.
  Mask to_others;    // To pass to the other arguments.
  Mask inf_to_nan;   // NaN whose sources hold infinities and no NaN.
  Mask born;         // Elements whose sources are finite.
};

// For each element of the result, `seen` has the classes in its sources, and `seen_in_gradient`
// those in the sources that carry the incoming gradient.
MarkSplit split_marks(const Node& node, Mask marks, Mask seen, Mask seen_in_gradient) {
  // The +Inf of a maximum owes nothing to a -Inf beside it, but that of a product may.
  const uint8_t also = picks_one(node) ? kFinite : kInf;
  const Mask onward = combined(std::move(seen), marks, [also](uint8_t bad, uint8_t mark) {
    return onward_mark(mark, bad, also);
  });
  MarkSplit split;
  // Where the incoming gradient is bad already, a bad factor beside it is not to blame.
  split.to_gradient = combined(
      std::move(seen_in_gradient), onward,
      [](uint8_t bad, uint8_t mark) -> uint8_t { return (bad & classes(mark)) != 0 ? mark : 0; });
  split.to_others = combined(onward, split.to_gradient, std::bit_xor<>());
  split.inf_to_nan = combined(marks, onward, [](uint8_t mark, uint8_t next) -> uint8_t {
    return classes(mark) == kNan && (classes(next) & kInf) != 0 ? mark : 0;
  });
  split.born = combined(std::move(marks), onward,
                        [](uint8_t mark, uint8_t next) -> uint8_t { return next == 0 ? mark : 0; });
  return split;
}

NANHUNT_SIMD uint8_t marks_without_nan(const uint8_t* marks, const uint8_t* seen, int64_t count) {
  uint8_t found = 0;
  for (int64_t i = 0; i < count; ++i) {
    found |= marks[i] & ~make_mark(seen[i] & kNan, kBothRoutes);
  }
  return found;
}

// Whether every marked element is a NaN whose sources, with the classes `seen`, hold a NaN too.
bool only_passes_nan_on(const Mask& marks, const Mask& seen) {
  std::atomic<bool> all = true;
  host_threads().split(std::ssize(marks), 1, [&](int64_t begin, int64_t end) {
    if (all && marks_without_nan(marks.data() + begin, seen.data() + begin, end - begin) != 0) {
      all = false;
    }
  });
  return all;
}

// Drops the part of each mark that names another class than the element has.
void keep_classes(Mask& marks, const Mask& badness) {
  marks = combined(std::move(marks), badness, [](uint8_t mark, uint8_t kept) -> uint8_t {
    return mark & make_mark(kept, kBothRoutes);
  });
}

// The classes of an op's output as its body computes it. Blocks without marks are left at 0.
Mask computed_classes(BodyValues& values, size_t output, const Mask& marks) {
  const int slot = values.whole_body().outputs()[output];
  const Layout whole = Layout::row_major(values.whole_body().type(slot).shape);
  Mask classes(marks.size());
  for (const int block : values.blocks()) {
    const std::optional<Box> part = values.output_part(block, output);
    if (part && any(read_through(part_of(whole, *part), marks))) {
      values.open(block);
      merge_through(part_of(whole, *part), classify(values.at(slot)), classes);
    }
  }
  return classes;
}

class TrailWalk : public ElementWalk {
 public:
  explicit TrailWalk(Replay& replay) : ElementWalk(replay), flow_(replay.trace()) {}

  Trail finish() {
    std::ranges::reverse(trail_.events);
    std::ranges::reverse(trail_.masked_products);
    return std::move(trail_);
  }

 private:
  // An argument of the node being visited that holds NaN or Inf.
  struct BadArg {
    size_t index;
    Dependence dependence;
    Mask badness;      // The class of each of its elements.
    bool is_gradient;  // It is computed from the incoming gradient.
  };

  bool enter(int op, std::vector<Mask>& marks) override {
    trail_.next[op] = reached_from(op);
    trace().for_each_read(op, [&](int value) {
      if (trace().is_leaf(value)) {
        trail_.first_reader[value] = op;
      }
    });
    if (trace().body(op) != nullptr) {
      flows_ = flow_.slots(op, *replay().body(op));
      reconcile_pins(op, marks);
    }
    return true;
  }

  // A pin holds the framework's own result, which may differ from what the body computes. Marks
  // take the class that the body gives. Where that is finite, the body cannot explain them.
  void reconcile_pins(int op, std::vector<Mask>& marks) {
    for (size_t i = 0; i < marks.size(); ++i) {
      const int value = trace().results(op)[i].view.value;
      if (marks[i].empty() || !replay().is_pinned(value)) {
        continue;
      }
      BodyValues values(replay(), op);
      const Mask computed = computed_classes(values, i, marks[i]);
      Mask unexplained(computed.size());
      for (size_t at = 0; at < computed.size(); ++at) {
        unexplained[at] = computed[at] == kFinite ? marks[i][at] : 0;
        marks[i][at] = make_mark(computed[at], routes(marks[i][at]));
      }
      cross_without_body(op, value, std::move(unexplained));
    }
  }

  void visit_stored(int op, const std::vector<Mask>& marks) override {
    for (size_t i = 0; i < marks.size(); ++i) {
      cross_without_body(op, trace().results(op)[i].view.value, marks[i]);
    }
  }

  // Without a body there is no dependence by element, so any bad operand element may be the source.
  void cross_without_body(int op, int value, Mask marks) {
    const uint8_t all = union_of(marks);
    if (all == 0) {
      return;
    }
    std::vector<Mask> badness;
    std::vector<Layout> layouts;
    uint8_t seen = 0;
    for (const View& operand : trace().operands(op)) {
      // A mask may be broadcast over all heads and queries.
      layouts.push_back(without_repeats(trace().layout(operand)));
      badness.push_back(classify(replay().buffer(operand.value).with_layout(layouts.back())));
      seen |= union_of(badness.back());
    }
    // A write from outside the framework: what was bad before goes on, and the rest is born here.
    const bool overwrites = trace().site(op).kind == OpKind::External && badness.size() == 1 &&
                            badness[0].size() == marks.size();
    if (overwrites) {
      Mask older = marks;
      keep_classes(older, badness[0]);
      mark(trace().operands(op)[0].value, layouts[0], older);
      std::ranges::transform(marks, older, marks.begin(), std::bit_xor<>());
      add_event(Event::Kind::Birth, {op, kNone}, value, std::move(marks));
      return;
    }
    const uint8_t wanted = (seen & kNan) != 0 ? uint8_t{kNan} : seen;
    for (size_t i = 0; i < badness.size(); ++i) {
      for (uint8_t& element : badness[i]) {
        element = make_mark(element & wanted, routes(all));
      }
      mark(trace().operands(op)[i].value, layouts[i], badness[i]);
    }
    if (wanted != kNan) {
      add_event(seen == 0 ? Event::Kind::Birth : Event::Kind::InfToNan, {op, kNone}, value,
                std::move(marks));
    }
  }

  void visit_leaf(int value, const Mask& marks) override {
    add_event(Event::Kind::Leaf, {}, value, marks);
  }

  void visit_node(BodyValues& values, int slot, Mask marks) override {
    const Node& node = values.body().node(slot);
    if (only_copies(node)) {
      follow_copies(values, slot, marks);
      return;
    }
    if (node.primitive == Primitive::Constant && follow_fetched(values.op(), node, marks)) {
      return;
    }
    if (follow_nan_gradient(values, slot, marks)) {
      return;
    }
    note_masked(find_masked_product(values, slot, marks, flow_), marks);
    follow_bad_args(values, slot, std::move(marks));
  }

  void follow_copies(BodyValues& values, int slot, const Mask& marks) {
    const Node& node = values.body().node(slot);
    const bool selects = node.primitive == Primitive::Select;
    // The first argument of a select is its condition.
    for (size_t arg = selects ? 1 : 0; arg < node.args.size(); ++arg) {
      const Dependence dependence(values, slot, arg);
      Mask arg_marks = dependence.backward(marks);
      if (selects && any(arg_marks) && is_constant(replay(), {values.op(), node.args[arg]})) {
        Mask filled = combined(dependence.forward(arg_marks), marks, std::bit_and<>());
        add_entry(replay(), trail_.fills,
                  Event{Event::Kind::Birth, values.place(slot), kNone, std::move(filled)});
      }
      follow(node.args[arg], std::move(arg_marks));
    }
  }

  // Notes the product, if there is one, and gives its elements the discarded route in `marks`.
  void note_masked(std::optional<MaskedProduct> masked, Mask& marks) {
    if (masked) {
      marks = combined(std::move(marks), masked->elements, [](uint8_t mark, uint8_t is_masked) {
        return is_masked != 0 ? make_mark(classes(mark), kDiscarded) : mark;
      });
      add_entry(replay(), trail_.masked_products, std::move(*masked));
    }
  }

  // A shortcut. Most nodes of the backward pass only pass on a NaN of the incoming gradient, so
  // their other arguments need not be computed. Gives false if this node does more.
  bool follow_nan_gradient(BodyValues& values, int slot, Mask& marks) {
    const Node& node = values.body().node(slot);
    std::vector<BadArg> args;
    const auto gradients = std::ranges::count_if(node.args, [&](int arg) { return flows_[arg]; });
    // Of two gradients in a product, one may be the zero that discards the other.
    const bool may_be_masked = node.primitive == Primitive::Mul || node.primitive == Primitive::Div;
    if (gradients == 0 || (gradients > 1 && may_be_masked)) {
      return false;
    }
    for (size_t arg = 0; arg < node.args.size(); ++arg) {
      if (flows_[node.args[arg]]) {
        args.push_back({arg, Dependence(values, slot, arg), classify(values.arg(slot, arg)), true});
      }
    }
    return follow_nan(values, slot, args, marks);
  }

  // If every marked element is NaN because one of these arguments is, passes the marks to them.
  // Else gives false, and leaves the marks as they are.
  bool follow_nan(BodyValues& values, int slot, const std::vector<BadArg>& args, Mask& marks) {
    const bool is_plain = args.size() == 1 && args[0].dependence.is_identity();
    Mask seen;
    for (size_t i = 0; i < args.size() && !is_plain; ++i) {
      merge(args[i].dependence.forward(args[i].badness), seen);
    }
    if (args.empty() || !only_passes_nan_on(marks, is_plain ? args[0].badness : seen)) {
      return false;
    }
    for (const BadArg& arg : args) {
      Mask own = &arg == &args.back() ? std::exchange(marks, {}) : marks;
      follow_arg(values, slot, arg, std::move(own));
    }
    return true;
  }

  // Passes marks from the result to the bad elements of one argument.
  void follow_arg(BodyValues& values, int slot, const BadArg& arg, Mask marks) {
    Mask arg_marks = arg.dependence.backward(std::move(marks));
    keep_classes(arg_marks, arg.badness);
    note_masked(find_masked_terms(values, slot, arg.index, arg_marks, flow_), arg_marks);
    follow(values.body().node(slot).args[arg.index], std::move(arg_marks));
  }

  std::vector<BadArg> bad_args(BodyValues& values, int slot) {
    const Node& node = values.body().node(slot);
    std::vector<BadArg> found;
    for (size_t arg = 0; arg < node.args.size(); ++arg) {
      if (is_inexact(values.body().type(node.args[arg]).dtype) &&
          replay().backend().scan(values.arg(slot, arg)).bad() > 0) {
        found.push_back({arg, Dependence(values, slot, arg), classify(values.arg(slot, arg)),
                         flows_[node.args[arg]]});
      }
    }
    return found;
  }

  // The general case, which the example in trail.h goes through.
  void follow_bad_args(BodyValues& values, int slot, Mask marks) {
    const Node& node = values.body().node(slot);
    const std::vector<BadArg> args = bad_args(values, slot);
    if (std::ranges::none_of(args, &BadArg::is_gradient) && follow_nan(values, slot, args, marks)) {
      return;
    }
    Mask seen;
    Mask seen_in_gradient;
    for (const BadArg& arg : args) {
      Mask arriving = arg.dependence.forward(arg.badness);
      if (arg.is_gradient) {
        merge(arriving, seen_in_gradient);
      }
      merge(std::move(arriving), seen);
    }
    seen.resize(marks.size());
    seen_in_gradient.resize(marks.size());

    MarkSplit split =
        split_marks(node, std::move(marks), std::move(seen), std::move(seen_in_gradient));
    for (const BadArg& arg : args) {
      follow_arg(values, slot, arg, arg.is_gradient ? split.to_gradient : split.to_others);
    }
    add_event(Event::Kind::InfToNan, values.place(slot), kNone, std::move(split.inf_to_nan));
    if (any(split.born)) {
      follow_recreated_inf(values, slot, split.born);
      add_event(Event::Kind::Birth, values.place(slot), kNone, std::move(split.born));
    }
  }

  // In log(sum(exp(-Inf))), the log gets a finite 0, but the op as a whole only passes -Inf on.
  // Takes such elements out of `born`, and follows them to the op's operand.
  void follow_recreated_inf(BodyValues& values, int slot, Mask& born) {
    for (int input = 0; input < trace().ops[values.op()].operand_count; ++input) {
      std::optional<RecreatedInf> recreated = find_recreated_inf(values, slot, input, born);
      if (!recreated) {
        continue;
      }
      std::ranges::transform(born, recreated->results, born.begin(), std::bit_xor<>());
      const bool makes_nan = (classes(union_of(recreated->results)) & kNan) != 0;
      add_event(makes_nan ? Event::Kind::InfToNan : Event::Kind::InfRecreated, values.place(slot),
                kNone, std::move(recreated->results));
      for (uint8_t& source : recreated->sources) {
        source = make_mark(kNegInf, routes(source));
      }
      follow(input, std::move(recreated->sources));
    }
  }

  // A program may fetch a NaN as a Python number and use it again, where it shows as a constant.
  // Follows the last fetch of a bad value, and gives false if there is none.
  bool follow_fetched(int op, const Node& constant, const Mask& marks) {
    if (classify(constant.value) != kNan) {
      return false;
    }
    const uint8_t onward = routes(union_of(marks));
    for (int earlier = op; earlier-- > 0;) {
      if (trace().site(earlier).kind != OpKind::Fetch) {
        continue;
      }
      for (const View& operand : trace().operands(earlier)) {
        Mask fetched = classify(replay().read(operand));
        for (uint8_t& element : fetched) {
          element = make_mark(element, onward);
        }
        if (any(fetched)) {
          mark(operand, fetched);
          return true;
        }
      }
    }
    return false;
  }

  void add_event(Event::Kind kind, const Place& place, int value, Mask marks) {
    if (any(marks)) {
      add_entry(replay(), trail_.events, Event{kind, place, value, std::move(marks)});
    }
  }

  GradientFlow flow_;
  std::vector<bool>
      flows_;  // By slot of the current op: is it computed from the incoming gradient?
  Trail trail_;
};

}  // namespace

Trail follow_trail(Replay& replay, const std::vector<TrailStart>& starts) {
  TrailWalk walk(replay);
  for (const TrailStart& start : starts) {
    walk.mark(start.view, combined(Mask(start.classes.size()), start.classes,
                                   [](uint8_t, uint8_t own) { return make_mark(own, kDirect); }));
  }
  walk.run();
  Trail trail = walk.finish();
  mark_log_probabilities(replay, trail);
  return trail;
}

}  // namespace nanhunt
