#include "causes/origins.h"

#include <algorithm>
#include <set>

#include "blame/origin.h"
#include "causes/repairs.h"
#include "graph/chunks.h"

namespace nanhunt {
namespace {

using Wrong = WrongElement::Kind;

constexpr int64_t kMostHops = 200;
// Data up to this size may be the long tail of real values. Larger is a sentinel, or unscaled.
constexpr double kLongTail = 1e3;
// The settings that frameworks keep as variables, by the last part of their names.
constexpr std::array<std::string_view, 9> kVariableSettings = {
    "learning_rate", "weight_decay", "momentum", "b1", "b2", "eps", "beta_1", "beta_2", "epsilon"};

// For the proof of an origin: which elements of its tensor are ordinary, and a value for the rest.
struct OrdinaryValue {
  bool by_magnitude = true;
  double low = 0;  // Those from here to `high` stay.
  double high = HUGE_VAL;
  double value = 1;

  bool keeps(double x) const {
    x = by_magnitude ? std::fabs(x) : x;
    return x >= low && x <= high;
  }
};

OrdinaryValue replacement_for(Elements& elements, const WrongElement& wrong) {
  const Tensor tensor = elements.tensor_or_sample(wrong.element);
  const double value = elements.at(wrong.element);
  const double step = is_float(tensor.dtype) ? 4 * info(tensor.dtype).epsilon : 1;
  OrdinaryValue replacement;
  if (wrong.kind == Wrong::TooLarge) {
    replacement.high = std::min(std::fabs(value), info(DType::Float32).largest) / 10;
  } else if (wrong.kind == Wrong::TooSmall) {
    replacement.low = std::max(
        {10 * std::fabs(value), info(tensor.dtype).smallest, is_float(tensor.dtype) ? 0 : step});
  } else {
    // The edge of the range may fail too, as in log(0).
    const double inward = wrong.excess(value) >= 0 && is_float(tensor.dtype) ? step : 0;
    replacement = {false, wrong.low + inward, wrong.high - inward,
                   std::isinf(wrong.low)    ? wrong.high - 1
                   : std::isinf(wrong.high) ? wrong.low + 1
                                            : (wrong.low + wrong.high) / 2};
  }
  std::vector<double> kept = tensor.values();
  std::erase_if(kept, [&](double x) { return !replacement.keeps(x); });
  if (!kept.empty()) {
    const auto middle = kept.begin() + std::ssize(kept) / 2;
    std::ranges::nth_element(kept, middle);
    replacement.value = *middle;
  }
  return replacement;
}

std::function<bool(Editor&)> replacing(Elements& elements, const WrongElement& wrong) {
  const OrdinaryValue how = replacement_for(elements, wrong);
  const Element& element = wrong.element;
  if (element.is_leaf()) {
    return [&replay = elements.replay, value = element.value, how](Editor& editor) {
      const Tensor& leaf = editor.leaf(replay, value);
      for (int64_t i = 0; i < leaf.size(); ++i) {
        if (!how.keeps(leaf.at(i))) {
          leaf.set(i, how.value);
        }
      }
      return true;
    };
  }
  const SlotChange replace = [how](NodeBuilder& nodes, int slot) {
    using enum Primitive;
    const int exact = nodes.convert(slot, DType::Float64);
    const int x = how.by_magnitude ? nodes.apply(Abs, {exact}) : exact;
    const int stays = nodes.apply(
        And, {nodes.with_constant(Ge, x, how.low), nodes.with_constant(Le, x, how.high)});
    const bool is_whole = !is_float(nodes.type(slot).dtype);
    return nodes.apply(
        Select, {stays, slot, nodes.constant(slot, is_whole ? std::round(how.value) : how.value)});
  };
  return [op = element.place.op, node = elements.node(element), replace](Editor& editor) {
    const auto is_origin = [node](const Node& other) { return &other == node; };
    return node != nullptr && editor.change_nodes({op}, is_origin, replace);
  };
}

// The ops that lead from `first` to `last`, both included.
std::vector<int> ops_between(const Trace& trace, int first, int last) {
  std::set<int> after = {first};
  for (int op = first + 1; op <= last; ++op) {
    trace.for_each_read(op, [&](int value) {
      if (after.contains(trace.producer(value))) {
        after.insert(op);
      }
    });
  }
  std::set<int> between = {last};
  for (int op = last; op > first; --op) {
    trace.for_each_read(op, [&](int value) {
      if (between.contains(op) && after.contains(trace.producer(value))) {
        between.insert(trace.producer(value));
      }
    });
  }
  return {between.begin(), between.end()};
}

class OriginDescriber {
 public:
  OriginDescriber(Elements& elements, const OriginPath& path, const Event& birth)
      : elements_(elements),
        trace_(elements.trace),
        path_(path),
        birth_(birth),
        wrong_(path.origin()),
        element_(wrong_.element),
        value_(elements.at(element_)),
        input_(element_.is_leaf() ? input_holding(trace_, element_) : nullptr) {}

  OriginExplanation describe() {
    if (path_.kind == OriginKind::Uninitialised) {
      at_origin_ = origin_in_unwritten_memory(elements_.replay, element_.value);
    } else {
      at_origin_.origin = origin_at(trace_, path_.kind, op());
      at_origin_.make_ordinary = replacing(elements_, wrong_);
    }
    at_origin_.origin.value = value_;
    if (input_ != nullptr) {
      at_origin_.origin.name = input_->name;
    }
    switch (path_.kind) {
      case OriginKind::Input:
        describe_input();
        break;
      case OriginKind::State:
      case OriginKind::Setting:
        describe_state_or_setting();
        break;
      case OriginKind::Rounding:
        describe_rounding();
        break;
      case OriginKind::IntegerOverflow:
        describe_wrap();
        break;
      case OriginKind::Op:
        describe_op();
        break;
      case OriginKind::Uninitialised:
      case OriginKind::Compiler:
        break;
    }
    add_hops();
    return std::move(at_origin_);
  }

 private:
  // For a leaf, the op that reads it on the way to the birth.
  int op() const {
    const auto made = std::ranges::find_if(
        path_.elements, [](const WrongElement& wrong) { return !wrong.element.is_leaf(); });
    return made == path_.elements.end() ? birth_.place.op : made->element.place.op;
  }

  std::string expression(const Element& element) const {
    if (elements_.node(element) == nullptr) {
      return "a result";
    }
    BodyValues values(elements_.replay, element.place);
    return expression_at(values, element.place.slot, element.position);
  }

  std::string how_wrong() const {
    if (wrong_.kind == Wrong::Outside) {
      return describe_outside(wrong_, value_);
    }
    const double typical = typical_size(elements_.tensor_or_sample(element_));
    const double ratio = std::fabs(value_) / typical;
    return number(value_) + (typical > 0 && (ratio > 10 || ratio < 0.1)
                                 ? ", where the usual size is " + number(typical)
                                 : "");
  }

  std::string subject() const {
    if (input_ == nullptr) {
      return elements_.is_constant(element_) ? "a constant" : "an element of a constant tensor";
    }
    const Layout layout = trace_.layout(input_->view);
    const Mask own =
        read_through(layout, only(element_.position, trace_.values[element_.value].size));
    return cat("`", input_->name, "`",
               layout.size() > 1 && any(own)
                   ? " at " + to_string(unravel(first_marked(own), layout.shape))
                   : "");
  }

  void describe_op() {
    at_origin_.origin.label = cat(expression(element_), " is ", how_wrong());
    at_origin_.advice = "Bound what this line computes, or check what goes into it";
    if (has_cancelled(elements_, element_)) {
      at_origin_.origin.label += ": only rounding errors are left";
      at_origin_.advice =
          "Subtract before the terms get large, as a variance does that centres its data first";
    }
  }

  void describe_input() {
    at_origin_.origin.label = cat(subject(), " is ", how_wrong());
    at_origin_.advice =
        cat("Correct `", input_->name, "` where it is prepared, or leave such samples out");
    at_origin_.may_be_widened = wrong_.kind == Wrong::TooLarge && std::fabs(value_) < kLongTail;
    at_origin_.may_be_guarded =
        wrong_.kind == Wrong::TooSmall ||
        (wrong_.kind == Wrong::Outside && !is_far_outside(elements_, wrong_));
  }

  void describe_state_or_setting() {
    const std::string name = input_ == nullptr ? "" : input_->name;
    const std::string last = name.substr(name.find_last_of("./") + 1);
    const Setting* setting = input_ == nullptr || input_->role == InputRole::Constant
                                 ? setting_with(trace_, value_)
                                 : nullptr;
    if (setting != nullptr && trace_.site(op()).phase == Phase::Optimizer) {
      name_setting(*setting);
      at_origin_.origin.label = cat("`", setting->name, "` is ", how_wrong());
      at_origin_.advice = cat("Choose another value for `", setting->name, "`");
      return;
    }
    at_origin_.origin.label = cat(subject(), " is ", how_wrong());
    if (input_ != nullptr && input_->role == InputRole::Optimizer &&
        std::ranges::count(kVariableSettings, last) > 0) {
      at_origin_.origin.kind = OriginKind::Setting;
      at_origin_.origin.name = last;
    }
    if (at_origin_.origin.kind == OriginKind::Setting) {
      at_origin_.origin.name = input_ == nullptr ? "constant" : at_origin_.origin.name;
      at_origin_.advice =
          input_ != nullptr || elements_.is_constant(element_)
              ? "Choose another value where it is set"
              : "Correct the code that computes this tensor's numbers, outside the framework";
      // A table, such as a noise schedule, may well end at 0.
      at_origin_.may_be_guarded =
          input_ == nullptr && wrong_.kind == Wrong::TooSmall && !elements_.is_constant(element_);
      return;
    }
    at_origin_.origin.step = since_when();
    const bool is_free = input_->role == InputRole::Parameter && wrong_.kind != Wrong::TooLarge;
    at_origin_.advice =
        is_free ? cat("Nothing keeps `", name,
                      "` in range: learn it through exp, softplus or a sigmoid, or clamp it after "
                      "each update")
                : cat("Look at what sets and updates `", name, "`",
                      at_origin_.origin.step ? cat(", at step ", *at_origin_.origin.step) : "");
  }

  // The step since which the parameter's norm has been within a factor of 10 of today's.
  std::optional<int64_t> since_when() const {
    double squares = 0;
    for_each_value(elements_.replay.read(input_->view),
                   [&](double value) { squares += value * value; });
    std::optional<int64_t> since;
    bool has_differed = false;
    for (const EarlierStep& step : trace_.history) {
      if (const auto norm = step.parameter_norms.find(input_->name);
          norm != step.parameter_norms.end()) {
        const bool is_near =
            norm->second <= 10 * std::sqrt(squares) && std::sqrt(squares) <= 10 * norm->second;
        has_differed = has_differed || !is_near;
        since = is_near ? since.value_or(step.step) : std::optional<int64_t>();
      }
    }
    // If the norm was always like this, it does not show when the element went wrong.
    return has_differed ? since : std::nullopt;
  }

  void name_setting(const Setting& setting) {
    at_origin_.origin.kind = OriginKind::Setting;
    at_origin_.origin.name = setting.name;
    at_origin_.origin.value = setting.value;
  }

  void describe_rounding() {
    const std::string_view dtype = info(elements_.dtype(element_)).name;
    at_origin_.origin.label =
        cat(number(path_.exact), " rounds to ", number(value_), " in ", dtype);
    at_origin_.advice = cat("Keep this value out of ", dtype);
    const Setting* setting = setting_with(trace_, path_.exact);
    if (setting != nullptr && trace_.site(op()).phase == Phase::Optimizer) {
      name_setting(*setting);
      at_origin_.origin.label = cat("`", setting->name, "` = ", at_origin_.origin.label);
      at_origin_.advice = cat("Keep the weights and the optimizer in float32, or give `",
                              setting->name, "` a value that ", dtype, " can hold");
    } else if (trace_.site(op()).phase == Phase::Optimizer) {
      at_origin_.advice =
          "Keep the weights and the optimizer in float32, and use mixed precision for the forward "
          "pass";
    }
    const std::vector<int> ops = ops_between(trace_, op(), birth_.place.op);
    const DType wide = is_narrow_float(elements_.dtype(element_)) ? DType::Float32 : DType::Float64;
    at_origin_.make_ordinary = [ops, wide](Editor& editor) { return editor.widen(ops, wide); };
  }

  void describe_wrap() {
    const std::string_view dtype = info(elements_.dtype(element_)).name;
    const Input* counter = input_;
    const Node* node = elements_.node(element_);
    const bool by_element = node != nullptr && info(node->primitive).family == Family::Element;
    for (size_t arg = 0; by_element && arg < node->args.size(); ++arg) {
      const Element source = elements_.behind_copies(elements_.arg(element_, arg));
      const Input* input = source.is_leaf() ? input_holding(trace_, source) : nullptr;
      if (input != nullptr && input->role != InputRole::Constant && counter == nullptr) {
        counter = input;
      }
    }
    if (node == nullptr) {
      at_origin_.origin.label =
          cat(subject(), " is ", number(value_), ": it has wrapped around in ", dtype);
    } else {
      at_origin_.origin.label =
          cat(expression(element_), " wraps around to ", number(value_),
              node->primitive == Primitive::Convert ? "" : cat(" in ", dtype));
      at_origin_.origin.step = trace_.summary.step;
    }
    const char* wider = elements_.dtype(element_) == DType::Int64 ? "float64" : "int64 or a float";
    at_origin_.origin.name = counter == nullptr ? at_origin_.origin.name : counter->name;
    at_origin_.advice = counter != nullptr && is_state(counter->role)
                            ? cat("Keep `", counter->name, "` in ", wider, ", where it is made")
                            : cat("Convert to ", wider, " before this line computes");
  }

  // Lists the ops from the origin to the birth, each with the last wrong element in it.
  void add_hops() {
    std::vector<Origin::Hop>& hops = at_origin_.origin.path;
    const std::vector<WrongElement>& all = path_.elements;
    for (int64_t i = 0; i < std::ssize(all); ++i) {
      const int at = all[i].element.place.op;
      const bool is_near_an_end = std::ssize(hops) < kMostHops || i >= std::ssize(all) - kMostHops;
      const bool is_last_of_op = i + 1 == std::ssize(all) || all[i + 1].element.place.op != at;
      if (at != kNone && at != birth_.place.op && is_near_an_end && is_last_of_op) {
        hops.push_back({summarize(trace_, at), elements_.at(all[i].element)});
      }
    }
  }

  Elements& elements_;
  const Trace& trace_;
  const OriginPath& path_;
  const Event& birth_;
  const WrongElement& wrong_;
  const Element& element_;
  double value_;
  const Input* input_;
  OriginExplanation at_origin_;
};

// Whether rounding is not worth blaming, because float32 would fail at the same pole or edge on
// slightly different values.
bool needs_a_guard_anyway(Elements& elements, const WrongElement& wrong, const Event& birth) {
  const bool is_just_outside = wrong.kind == Wrong::Outside &&
                               is_float(elements.dtype(wrong.element)) &&
                               !is_far_outside(elements, wrong);
  return is_just_outside || elements.trace.site(birth.place.op).phase == Phase::Backward;
}

void walk_to_origin(Replay& replay, const Event& birth, ProofPlan& plan, Description& description) {
  Elements elements(replay);
  const WrongElement& wrong = *plan.wrong_element;
  OriginSearch search;
  if (!needs_a_guard_anyway(elements, wrong, birth)) {
    search = find_rounding(elements, wrong);
  }
  if (!search.path && !search.met_limit) {
    search = find_origin(elements, wrong);
  }
  if (search.met_limit) {
    description.limits.push_back(
        cat("the walk to the origin stopped after ", kMostOriginSteps, " elements"));
  }
  if (!search.path) {
    return;
  }
  const int op = search.path->origin().element.place.op;
  const bool is_birth =
      search.path->kind == OriginKind::Op && on_same_line(replay.trace(), op, birth.place.op);
  if (!is_birth) {
    plan.at_origin = explain_origin(elements, *search.path, birth);
    // An index or a label may be correct and the table too small, so keep the cause's advice.
    const OriginKind kind = search.path->kind;
    const bool is_whole = is_integer(elements.dtype(wrong.element));
    if ((kind == OriginKind::Input && birth.kind == Event::Kind::Raise) ||
        (is_whole && (kind == OriginKind::Input || kind == OriginKind::Setting))) {
      plan.at_origin->advice = description.advice;
    }
  }
}

}  // namespace

OriginExplanation explain_origin(Elements& elements, const OriginPath& path, const Event& birth) {
  OriginExplanation at_origin = OriginDescriber(elements, path, birth).describe();
  const Element& element = path.origin().element;
  if (path.kind == OriginKind::Rounding && is_narrow_float(elements.dtype(element))) {
    const Trail none;
    add_widening(at_origin.repairs, RuleContext(elements.replay, none, birth),
                 ops_between(elements.trace, element.place.op, birth.place.op));
    for (Repair& repair : at_origin.repairs) {
      if (repair.op != kNone && repair.edits.empty()) {
        repair.summary =
            cat("Keep the value in float32 from ", call_named(elements.trace, element.place.op),
                " to ", call_named(elements.trace, birth.place.op));
      }
      repair.op = element.place.op;
    }
  }
  return at_origin;
}

void add_origin(Replay& replay, const Event& birth, ProofPlan& plan, Description& description) {
  if (!plan.wrong_element) {
    return;
  }
  Elements elements(replay);
  if (plan.wrong_element->kind == Wrong::Outside && is_far_outside(elements, *plan.wrong_element)) {
    for (Repair& repair : plan.repairs) {
      repair.is_stopgap = true;
    }
  }
  if (!plan.at_origin) {
    walk_to_origin(replay, birth, plan, description);
  }
}

Origin origin_at(const Trace& trace, OriginKind kind, int op) {
  Origin origin;
  origin.kind = kind;
  if (op != kNone) {
    origin.name = trace.site(op).name;
    origin.location = summarize(trace, op).location;
  }
  return origin;
}

OriginExplanation origin_in_unwritten_memory(Replay& replay, int value) {
  const Trace& trace = replay.trace();
  const int op = trace.is_leaf(value) ? first_reader_of(trace, value) : trace.producer(value);
  OriginExplanation at_origin{origin_at(trace, OriginKind::Uninitialised, op),
                              "Write all of the tensor before it is read, or start from zeros"};
  at_origin.origin.label = "allocates memory that may hold anything";
  at_origin.make_ordinary = [&replay, value, op](Editor& editor) {
    if (!replay.trace().is_leaf(value)) {
      return editor.scrub(op, {.limit = 0});
    }
    const Tensor& leaf = editor.leaf(replay, value);
    std::fill_n(leaf.data<std::byte>(), leaf.bytes(), std::byte{0});
    return true;
  };
  at_origin.repairs.push_back({.summary = "Allocate zeros in place of empty memory",
                               .apply = at_origin.make_ordinary,
                               .op = op});
  return at_origin;
}

std::string describe_outside(const WrongElement& wrong, double value) {
  const bool too_low = value <= wrong.low;
  const double bound = too_low ? wrong.low : wrong.high;
  if (wrong.excess(value) == 0) {
    return number(value) + ", the very edge of the range";
  }
  if (wrong.low == wrong.high) {
    return cat(number(value), ", which is not ", number(bound));
  }
  // An epsilon on the way shifts the bound a little.
  const double shown = std::fabs(bound - std::round(bound)) < 1e-6 ? std::round(bound) : bound;
  return cat(number(value), ", which is ", too_low ? "below " : "above ", number(shown));
}

bool on_same_line(const Trace& trace, int op, int other) {
  const std::optional<Frame> here = op == kNone ? std::nullopt : trace.full_location(op);
  const std::optional<Frame> there = other == kNone ? std::nullopt : trace.full_location(other);
  if (op == other || !here || !there) {
    return op == other;
  }
  const auto same = [](const Frame& a, const Frame& b) {
    return a.file == b.file && a.line == b.line;
  };
  // Under a trainer, the whole model lies behind one line of the user's.
  return same(*here, *there) &&
         (same(innermost(*here), innermost(*there)) || !is_deep_in_library(trace, op));
}

const Setting* setting_with(const Trace& trace, double value) {
  const Setting* found = nullptr;
  for (const Setting& setting : trace.settings) {
    if (std::fabs(setting.value - value) <= 1e-6 * std::fabs(value)) {
      if (found != nullptr && found->name != setting.name) {
        return nullptr;
      }
      found = &setting;
    }
  }
  return found;
}

}  // namespace nanhunt
