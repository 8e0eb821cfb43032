#include "diagnose/warnings.h"

#include "blame/elements.h"
#include "blame/indexing.h"
#include "blame/structure.h"
#include "causes/causes.h"
#include "finding/wording.h"

namespace nanhunt {
namespace {

bool is_silent(const Node& node) {
  const bool fills_nan = node.out_of_range == OutOfRange::Fill && classify(node.value) != kFinite;
  return is_indexing(node) && node.out_of_range != OutOfRange::Raise && !fills_nan;
}

std::string what_was_done(const Node& node) {
  if (node.out_of_range == OutOfRange::Fill) {
    return "answered with " + number(node.value);
  }
  return node.out_of_range == OutOfRange::Clamp ? "clamped" : "dropped";
}

std::optional<Warning> warning_for(Replay& replay, int op) {
  BodyValues values(replay, op);
  const Body& body = values.body();
  for (int slot = body.input_count(); slot < body.slot_count(); ++slot) {
    const Node& node = body.node(slot);
    if (const auto bad = is_silent(node) ? find_bad_indexes(values, slot) : std::nullopt) {
      // A library goes out of range on purpose with indexes of its own, to drop a write, say.
      Elements elements(replay);
      const Element source = elements.behind_copies(
          elements.of(Place{op, bad->index_slot}, first_marked(bad->elements)));
      const int maker = source.is_leaf() ? op : source.place.op;
      const bool is_given = source.is_leaf() && !elements.is_constant(source);
      const bool is_internal = source.place.op == op && !elements.is_constant(source);
      if (!is_given && (is_internal || is_deep_in_library(replay.trace(), maker))) {
        continue;
      }
      const int64_t index = values.at(bad->index_slot).integer_at(first_marked(bad->elements));
      return Warning{
          std::string(info(node.labels ? CauseId::LabelOutOfRange : CauseId::IndexOutOfRange).name),
          cat(node.labels ? "label " : "index ", index, " is outside [0, ", bad->axis_length,
              ") and was silently ", what_was_done(node), " (", count_marked(bad->elements), " of ",
              bad->elements.size(), "); a kernel that checks its indexes would raise"),
          summarize(replay.trace(), op)};
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<Warning> silent_index_warnings(Replay& replay) {
  const Trace& trace = replay.trace();
  std::vector<Warning> warnings;
  std::vector<bool> warned(trace.sites.size());
  const int end = replay.stop() ? replay.stop()->op : trace.op_count();
  for (int op = 0; op < end; ++op) {
    // A gradient op only repeats the indexes of its forward op.
    if (trace.body(op) == nullptr || !trace.extent_of_op(op).is_whole() ||
        warned[trace.ops[op].site] || trace.site(op).gradient != Gradient::None ||
        std::ranges::none_of(trace.body(op)->nodes(), is_silent)) {
      continue;
    }
    if (std::optional<Warning> warning = warning_for(replay, op)) {
      warned[trace.ops[op].site] = true;
      warnings.push_back(std::move(*warning));
    }
  }
  return warnings;
}

}  // namespace nanhunt
