#include "blame/trail.h"

#include <algorithm>
#include <atomic>
#include <climits>
#include <utility>

#include "blame/combine_masks.h"
#include "blame/masked_products.h"
#include "blame/recreated_inf.h"

namespace nanhunt {
namespace {

using namespace trail_mark;

// Copies elements without looking at them, so their classes need no check.
bool only_copies(const Node& node) {
  using enum Primitive;
  return node.primitive == View || node.primitive == Concat || node.primitive == Pad ||
         node.primitive == Select;
}

// Gives one of its arguments' elements, so an infinity of the other sign played no part.
bool picks_one(const Node& node) {
  using enum Primitive;
  const bool combines =
      node.primitive == Reduce || node.primitive == Scan || node.primitive == Scatter;
  return node.primitive == Max || node.primitive == Min ||
         (combines && (node.combine == Combine::Max || node.combine == Combine::Min));
}

// The marks to pass on from an element, given the classes `seen` in its sources. Those in
// `any_sign` count for an infinity whatever its own sign. Inline, so that it is vectorised.
inline uint8_t onward_mark(uint8_t mark, uint8_t seen, uint8_t any_sign) {
  const uint8_t own = classes(mark);
  const uint8_t wanted_by_nan = (seen & kNan) != 0 ? kNan : kInf;
  const uint8_t wanted = (own & kNan) != 0 ? wanted_by_nan : own | any_sign;
  return make_mark(seen & wanted, routes(mark));
}

NANHUNT_SIMD uint8_t marks_without_nan(const uint8_t* marks, const uint8_t* seen, int64_t count) {
  uint8_t found = 0;
  for (int64_t i = 0; i < count; ++i) {
    found |= marks[i] & ~make_mark(seen[i] & kNan, kDirect | kDiscarded);
  }
  return found;
}

// Whether each mark is on a NaN that has a NaN among the classes `seen` in its sources.
bool only_passes_nan_on(const Mask& marks, const Mask& seen) {
  std::atomic<bool> all = true;
  host_threads().split(std::ssize(marks), 1, [&](int64_t begin, int64_t end) {
    if (all && marks_without_nan(marks.data() + begin, seen.data() + begin, end - begin) != 0) {
      all = false;
    }
  });
  return all;
}

void keep_classes(Mask& marks, const Mask& badness) {
  marks = combined(std::move(marks), badness, [](uint8_t mark, uint8_t kept) -> uint8_t {
    return mark & make_mark(kept, kDirect | kDiscarded);
  });
}

void mark_discarded(Mask& marks, const Mask& elements) {
  marks = combined(std::move(marks), elements, [](uint8_t mark, uint8_t times_zero) {
    return times_zero != 0 ? make_mark(classes(mark), kDiscarded) : mark;
  });
}

// The classes of an output as its body computes it, at least where it has marks.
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

// The marks in scores of attention could take memory by the square of the length. They serve to
// find the rows of the batch, for which one in each row of the block is enough.
PackedMask packed_for_rows(Replay& replay, const Place& place, const Mask& marks) {
  const Body& body = *replay.body(place.op);
  const bool is_inner_only = std::ranges::all_of(body.outputs(), [&](int output) {
    return element_count(body.type(output).shape) < element_count(body.type(place.slot).shape);
  });
  return is_inner_only ? PackedMask::thinned(marks, part_at(replay, place).shape)
                       : PackedMask(marks);
}

Mask& marks_of(Event& event) {
  return event.marks;
}
Mask& marks_of(MaskedProduct& masked) {
  return masked.elements;
}
// Entries of one slot are the same if these are, and they are found in this order.
int rank_of(const Event& event) {
  return event.kind == Event::Kind::Birth ? INT_MAX : static_cast<int>(event.kind);
}
int rank_of(const MaskedProduct& masked) {
  return masked.selection;
}

// Adds to a list that runs from the latest to the earliest, as if the op's body were visited whole.
template <typename Entry>
void add_entry(Replay& replay, std::vector<Entry>& list, Entry entry) {
  const auto order = [](const Entry& one) { return std::pair(-one.place.slot, rank_of(one)); };
  auto at = list.end();
  while (entry.place.block != kNone && at != list.begin() && at[-1].place.op == entry.place.op &&
         at[-1].place.block != kNone && order(at[-1]) >= order(entry)) {
    --at;
  }
  if (at == list.end() || order(*at) != order(entry)) {
    list.insert(at, std::move(entry));
    return;
  }
  const auto first = [&](Entry& one) {
    return whole_position(replay, one.place, first_marked(marks_of(one)));
  };
  if (first(entry) < first(*at)) {
    std::swap(entry.place, at->place);
    std::swap(marks_of(entry), marks_of(*at));
  }
  at->other_blocks.emplace_back(entry.place.block,
                                packed_for_rows(replay, entry.place, marks_of(entry)));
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
  // One argument that holds bad elements.
  struct BadArg {
    size_t index;
    Dependence dependence;
    Mask badness;
    bool is_gradient;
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

  // A pinned result may be bad where the body computes otherwise.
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

  // With no body to consult, any bad operand element may be the source.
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
      for (size_t arg = node.primitive == Primitive::Select ? 1 : 0; arg < node.args.size();
           ++arg) {
        const Dependence dependence(values, slot, arg);
        Mask arg_marks = dependence.backward(marks);
        if (node.primitive == Primitive::Select && any(arg_marks) &&
            is_constant(replay(), {values.op(), node.args[arg]})) {
          Mask taken = dependence.forward(arg_marks);
          std::ranges::transform(taken, marks, taken.begin(), std::bit_and<>());
          add_entry(replay(), trail_.fills,
                    Event{Event::Kind::Birth, values.place(slot), kNone, std::move(taken)});
        }
        follow(node.args[arg], std::move(arg_marks));
      }
      return;
    }
    if (node.primitive == Primitive::Constant && follow_fetched(values.op(), node, marks)) {
      return;
    }
    if (follow_nan_gradient(values, slot, marks)) {
      return;
    }
    if (auto masked = find_masked_product(values, slot, marks, flow_)) {
      mark_discarded(marks, masked->elements);
      add_entry(replay(), trail_.masked_products, std::move(*masked));
    }
    follow_bad_args(values, slot, std::move(marks));
  }

  // Most of a trail through the backward pass is NaN that comes with the gradient. It meets no zero
  // and nothing is born of it, so the other arguments need not even be computed.
  bool follow_nan_gradient(BodyValues& values, int slot, Mask& marks) {
    const Node& node = values.body().node(slot);
    std::vector<BadArg> args;
    const auto gradients = std::ranges::count_if(node.args, [&](int arg) { return flows_[arg]; });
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

  // Gives false, and leaves the marks, unless each is NaN because one of these arguments is.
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

  void follow_arg(BodyValues& values, int slot, const BadArg& arg, Mask marks) {
    Mask arg_marks = arg.dependence.backward(std::move(marks));
    keep_classes(arg_marks, arg.badness);
    if (auto masked = find_masked_terms(values, slot, arg.index, arg_marks, flow_)) {
      mark_discarded(arg_marks, masked->elements);
      add_entry(replay(), trail_.masked_products, std::move(*masked));
    }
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

    const uint8_t any_sign = picks_one(node) ? kFinite : kInf;
    const Mask onward = combined(std::move(seen), marks, [any_sign](uint8_t bad, uint8_t mark) {
      return onward_mark(mark, bad, any_sign);
    });
    // Where the incoming gradient is bad already, the factor that it meets is beside the point.
    const Mask to_gradient = combined(
        std::move(seen_in_gradient), onward,
        [](uint8_t bad, uint8_t mark) -> uint8_t { return (bad & classes(mark)) != 0 ? mark : 0; });
    const Mask to_others = combined(onward, to_gradient, std::bit_xor<>());
    Mask turned = combined(marks, onward, [](uint8_t mark, uint8_t next) -> uint8_t {
      return classes(mark) == kNan && (classes(next) & kInf) != 0 ? mark : 0;
    });
    marks = combined(std::move(marks), onward,
                     [](uint8_t mark, uint8_t next) -> uint8_t { return next == 0 ? mark : 0; });
    for (const BadArg& arg : args) {
      follow_arg(values, slot, arg, arg.is_gradient ? to_gradient : to_others);
    }
    add_event(Event::Kind::InfToNan, values.place(slot), kNone, std::move(turned));
    if (any(marks)) {
      follow_swallowed(values, slot, marks);
      add_event(Event::Kind::Birth, values.place(slot), kNone, std::move(marks));
    }
  }

  // Takes the elements that an infinite operand explains out of `born`.
  void follow_swallowed(BodyValues& values, int slot, Mask& born) {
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

  // A NaN that the program fetched as a number may have come back as a constant.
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
  std::vector<bool> flows_;
  Trail trail_;
};

}  // namespace

uint8_t Event::all_marks() const {
  uint8_t all = union_of(marks);
  for (const auto& [block, packed] : other_blocks) {
    all |= packed.all_marks();
  }
  return all;
}

int64_t whole_size(const Replay& replay, const Event& event) {
  return event.place.block == kNone
             ? std::ssize(event.marks)
             : element_count(replay.body(event.place.op)->type(event.place.slot).shape);
}

Mask whole_marks(Replay& replay, const Event& event) {
  if (event.place.block == kNone) {
    return event.marks;
  }
  const auto& [op, slot, first_block] = event.place;
  const Layout whole = Layout::row_major(replay.body(op)->type(slot).shape);
  Mask marks(whole.size());
  merge_through(part_of(whole, part_at(replay, event.place)), event.marks, marks);
  for (const auto& [block, packed] : event.other_blocks) {
    merge_through(part_of(whole, part_at(replay, {op, slot, block})), packed.unpacked(), marks);
  }
  return marks;
}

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
