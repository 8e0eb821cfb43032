#include "diff/pairing.h"

#include <functional>
#include <numeric>
#include <utility>

#include "diff/signature.h"
#include "finding/wording.h"
#include "trace/hash.h"

namespace nanhunt {
namespace {

Layout squeezed(const Layout& layout) {
  Layout kept{.shape = {}, .strides = {}, .offset = layout.offset};
  for (size_t axis = 0; axis < layout.shape.size(); ++axis) {
    if (layout.shape[axis] != 1) {
      kept.shape.push_back(layout.shape[axis]);
      kept.strides.push_back(layout.strides[axis]);
    }
  }
  return kept;
}

ValueRef ref_of(const Trace& trace, const View& view, const Input* input = nullptr) {
  return {view.value, squeezed(trace.layout(view)), input};
}

// The last parts of a name, as `fc.weight` is of `module.fc.weight`. Empty if it has fewer.
std::string suffix_of(const std::string& name, int parts) {
  size_t begin = name.size();
  for (; parts > 0; --parts) {
    if (begin == 0 || begin == std::string::npos) {
      return "";
    }
    begin = name.find_last_of("./", begin - 1);
  }
  return begin == std::string::npos ? name : name.substr(begin + 1);
}

bool is_parameter(const ValueRef& leaf) {
  return leaf.role() == InputRole::Parameter;
}

struct Item {
  ValueRef end;
  std::string name;
  int role = kNone;
};

// Pairs the items of two lists by one key after another. Only items of one shape are paired.
class Matcher {
 public:
  using Key = std::function<std::string(size_t side, const Item&)>;

  explicit Matcher(Both<std::vector<Item>> items) : left_(std::move(items)) {}

  // An empty key pairs nothing. Items that share a key are paired in order, if that is allowed and
  // both sides have as many.
  void pair_by(const Key& key, bool in_order) {
    std::unordered_map<std::string, Both<std::vector<size_t>>> groups;
    for (const size_t side : kSides) {
      for (size_t at = 0; at < left_[side].size(); ++at) {
        if (const std::string text = key(side, left_[side][at]); !text.empty()) {
          groups[to_string(left_[side][at].end.layout.shape) + text][side].push_back(at);
        }
      }
    }
    for (const auto& [text, group] : groups) {
      if (group[kA].size() == group[kB].size() && (in_order || group[kA].size() == 1)) {
        for (size_t i = 0; i < group[kA].size(); ++i) {
          pairs_.push_back({std::exchange(left_[kA][group[kA][i]], {}),
                            std::exchange(left_[kB][group[kB][i]], {})});
        }
      }
    }
    for (std::vector<Item>& items : left_) {
      std::erase_if(items, [](const Item& item) { return item.end.value == kNone; });
    }
  }

  // By the whole name, and then by ever less of its end, since wrappers add to its start.
  void pair_by_name() {
    constexpr int kMostParts = 16;
    pair_by([](size_t /*side*/, const Item& item) { return item.name; }, false);
    for (int parts = kMostParts; parts > 0; --parts) {
      pair_by([&](size_t /*side*/, const Item& item) { return with_role(item, parts); }, false);
    }
  }

  static std::string with_role(const Item& item, int parts) {
    const std::string suffix = suffix_of(item.name, parts);
    return suffix.empty() ? "" : std::to_string(item.role) + " " + suffix;
  }

  std::vector<Both<Item>> pairs() const {
    std::vector<Both<Item>> sorted = pairs_;
    std::ranges::sort(sorted, {}, [](const Both<Item>& pair) {
      return std::tie(pair[kA].end.value, pair[kA].name);
    });
    return sorted;
  }
  const std::vector<Item>& left(size_t side) const { return left_[side]; }

 private:
  Both<std::vector<Item>> left_;
  std::vector<Both<Item>> pairs_;
};

// The view of a leaf that the step copies into some state before it updates that, if there is one.
std::optional<View> loaded_into(const Trace& trace, int updated) {
  constexpr size_t kMostOps = 64;
  std::vector<int> values = {updated};
  for (size_t next = 0; next < values.size() && next < kMostOps; ++next) {
    const int op = trace.producer(values[next]);
    const std::span<const View> operands = trace.operands(op);
    if (trace.body(op) != nullptr && operands.size() == 1 && trace.is_leaf(operands[0].value) &&
        std::ranges::all_of(trace.body(op)->nodes(), [](const Node& node) {
          return node.primitive == Primitive::Convert;
        })) {
      return operands[0];
    }
    for (const int position : operands_of_result(trace, values[next])) {
      const int value = operands[position].value;
      if (!trace.is_leaf(value) && trace.values[value].size == trace.values[updated].size &&
          trace.site(trace.producer(value)).phase != Phase::Backward) {
        values.push_back(value);
      }
    }
  }
  return std::nullopt;
}

// If the step loads some state from a checkpoint, the loaded tensor is paired in its place.
std::vector<Item> leaves_of(const Trace& trace) {
  const std::vector<bool> matters = values_that_matter(trace);
  std::vector<bool> is_named(trace.leaves.size());

  for (const Input& input : trace.inputs) {
    is_named[input.view.value] = true;
  }
  std::unordered_map<const Input*, View> loaded;
  for (const Output& output : trace.outputs) {
    const Input* input = trace.earlier_version(output);
    if (input != nullptr && !matters[input->view.value] && !trace.is_leaf(output.view.value)) {
      const std::optional<View> source = loaded_into(trace, output.view.value);
      if (source && !is_named[source->value] &&
          trace.type(*source).shape == trace.type(input->view).shape) {
        loaded[input] = *source;
        is_named[source->value] = true;
      }
    }
  }

  std::vector<Item> items;
  for (const Input& input : trace.inputs) {
    const View& view = loaded.contains(&input) ? loaded.at(&input) : input.view;
    items.push_back({ref_of(trace, view, &input), input.name, static_cast<int>(input.role)});
  }
  for (int value = 0; trace.is_leaf(value); ++value) {
    if (!is_named[value] && trace.stored_as(value) != nullptr) {
      items.push_back({{value, squeezed(Layout::row_major({trace.leaves[value].size}))}, ""});
    }
  }
  return items;
}

void pair_leaves(const Traces& traces, KnownNames& known, Pairing& pairing) {
  Matcher matcher({leaves_of(*traces[kA]), leaves_of(*traces[kB])});
  const auto by_content = [&](size_t side, const Item& item) {
    return cat(item.role, " ", content_hash(*traces[side], item.end.value), " ",
               item.end.layout.offset);
  };
  const auto is_state_item = [](const Item& item) { return is_state(item.end.role()); };
  // The name of a batch is only that of a variable, so its contents say more.
  matcher.pair_by(
      [&](size_t side, const Item& item) {
        return is_state_item(item) ? "" : by_content(side, item);
      },
      true);
  matcher.pair_by(
      [&](size_t side, const Item& item) {
        const auto found = known.find(item.name);
        return side == kB ? item.name : found == known.end() ? "" : found->second;
      },
      false);
  matcher.pair_by_name();
  matcher.pair_by(by_content, true);
  matcher.pair_by([](size_t /*side*/, const Item& item) { return Matcher::with_role(item, 1); },
                  true);
  matcher.pair_by(
      [&](size_t side, const Item& item) {
        return cat(item.role, " ", is_inexact(traces[side]->values[item.end.value].dtype));
      },
      true);

  for (const auto& [a, b] : matcher.pairs()) {
    pairing.leaves.push_back({a.end, b.end});
    if (is_state_item(a)) {
      known[a.name] = b.name;
    }
  }
  for (const size_t side : kSides) {
    for (const Item& item : matcher.left(side)) {
      pairing.unpaired[side].push_back(item.end);
    }
  }
}

void pair_outputs(const Traces& traces, Pairing& pairing) {
  Both<std::unordered_map<std::string, const Output*>> left;
  for (const size_t side : kSides) {
    for (const Output& output : traces[side]->outputs) {
      left[side][output.name] = &output;
    }
  }
  for (const Both<ValueRef>& leaf : pairing.leaves) {
    if (leaf[kA].input == nullptr || leaf[kB].input == nullptr) {
      continue;
    }
    for (const auto& [prefix, role] :
         {std::pair{"grad.", OutputRole::Gradient}, std::pair{"new.", OutputRole::State}}) {
      OutputPair pair{prefix + leaf[kA].input->name, role, leaf};
      int found = 0;
      for (const size_t side : kSides) {
        if (const auto entry = left[side].extract(prefix + leaf[side].input->name)) {
          pair.ends[side] = ref_of(*traces[side], entry.mapped()->view);
          ++found;
        }
      }
      if (found == 2 || (found == 1 && role == OutputRole::State)) {
        pairing.has_update |= role == OutputRole::State && is_parameter(leaf[kA]);
        pairing.outputs.push_back(std::move(pair));
      }
    }
  }

  Both<std::vector<Item>> items;
  for (const size_t side : kSides) {
    for (const Output& output : traces[side]->outputs) {
      if (left[side].contains(output.name)) {
        items[side].push_back(
            {ref_of(*traces[side], output.view), output.name, static_cast<int>(output.role)});
      }
    }
  }
  Matcher matcher(std::move(items));
  matcher.pair_by_name();
  for (const auto& [a, b] : matcher.pairs()) {
    pairing.outputs.push_back({a.name, static_cast<OutputRole>(a.role), {a.end, b.end}});
  }
  std::ranges::stable_sort(pairing.outputs, {}, [](const OutputPair& pair) {
    return std::pair(pair.role, pair.ends[kA].value);
  });
}

}  // namespace

Pairing pair_up(const Traces& traces, KnownNames& known) {
  Pairing pairing;
  pair_leaves(traces, known, pairing);
  pair_outputs(traces, pairing);
  return pairing;
}

std::string why_unrelated(const Traces& traces, const Pairing& pairing) {
  const int64_t shared = std::ranges::count_if(
      pairing.leaves, [](const Both<ValueRef>& pair) { return is_parameter(pair[kA]); });
  Both<int64_t> totals{};
  for (const size_t side : kSides) {
    totals[side] = shared + std::ranges::count_if(pairing.unpaired[side], is_parameter);
  }
  if (2 * shared < std::ranges::max(totals)) {
    return cat("the models have too little in common: A has ", counted(totals[kA], "parameter"),
               " and B has ", totals[kB], ", of which ", shared, " can be paired by name or shape");
  }
  if (pairing.outputs.empty() && !traces[kA]->summary.symptom && !traces[kB]->summary.symptom) {
    return "the traces have no loss, gradient, state or result in common";
  }
  return "";
}

std::vector<bool> values_that_matter(const Trace& trace) {
  std::vector<bool> matters(trace.values.size());
  for (const Output& output : trace.outputs) {
    matters[output.view.value] = true;
  }
  for (int op = trace.op_count() - 1; op >= 0; --op) {
    if ((trace.raised && trace.raised->op == op) ||
        std::ranges::any_of(trace.results(op),
                            [&](const Result& result) { return matters[result.view.value]; })) {
      trace.for_each_read(op, [&](int value) { matters[value] = true; });
    }
  }
  return matters;
}

uint64_t content_hash(const Trace& trace, int value) {
  const ValueInfo& about = trace.values[value];
  uint64_t hash = mixed(static_cast<uint64_t>(about.dtype), about.size);
  if (const StoredTensor* stored = trace.stored_as(value)) {
    const Tensor& data = stored->tensor;
    hash = mixed(hash, stored->hash ? *stored->hash : hash_bytes(data.memory.get(), data.bytes()));
  }
  if (const Excerpt* excerpt = trace.excerpt_of(value)) {
    hash = mixed(hash, std::bit_cast<uint64_t>(excerpt->recorded.value_or(Counts{}).max_abs));
    hash = mixed(hash, std::bit_cast<uint64_t>(excerpt->norm.value_or(0)));
  }
  return hash;
}

Tensor contents_of(const Trace& trace, const ValueRef& leaf) {
  const StoredTensor* stored = trace.stored_as(leaf.value);
  return stored == nullptr || stored->excerpt ? Tensor{} : stored->tensor.with_layout(leaf.layout);
}

}  // namespace nanhunt
