// Carries the number of each row forward, along the arguments that give an element its row.
#include <algorithm>
#include <set>

#include "blame/row_arguments.h"
#include "spike/batch.h"

namespace nanhunt {
namespace {

constexpr int kDigitBits = 4;
constexpr int kDigit = (1 << kDigitBits) - 1;

using Digits = std::vector<Mask>;

std::vector<bool> values_from(const Trace& trace, const Batch& batch) {
  return computed_from(trace, [&](const Input* input) {
    return std::ranges::count(batch.parts, input, &Batch::Part::input) > 0;
  });
}

class Labeller {
 public:
  Labeller(Replay& replay, const Batch& batch)
      : replay_(replay),
        trace_(replay.trace()),
        batch_(batch),
        from_batch_(values_from(trace_, batch)),
        row_args_(replay, from_batch_) {
    while ((batch.size - 1) >> (kDigitBits * digit_count_) > 0) {
      ++digit_count_;
    }
  }

  std::vector<RowLabels> run(const std::vector<Place>& places) {
    for (const Place& place : places) {
      slots_[place.op].insert(place.slot);
    }
    // Planning an op adds only earlier ones, so this loop meets them all.
    for (auto entry = slots_.rbegin(); entry != slots_.rend(); ++entry) {
      plan(entry->first, entry->second);
    }
    label_inputs();
    std::vector<RowLabels> labels(places.size());
    for (const auto& [op, slots] : slots_) {
      row_args_.enter(op);
      const std::map<int, Digits> inner = label_slots(op, slots);
      for (size_t i = 0; i < places.size(); ++i) {
        if (places[i].op == op) {
          labels[i].digits = inner.at(places[i].slot);
        }
      }
      label_results(op, inner);
      std::erase_if(buffers_,
                    [&, now = op](const auto& entry) { return last_use_[entry.first] <= now; });
    }
    return labels;
  }

 private:
  // In a loss, follow the class labels: they give the same rows as the logits, and are far smaller.
  bool follows(const Node& node, size_t arg) const {
    const auto is_from_batch = [&](int slot) { return row_args_.is_from_batch(slot); };
    if (node.primitive == Primitive::Gather && node.labels &&
        std::any_of(node.args.begin() + 1, node.args.end(), is_from_batch)) {
      return arg > 0 && is_from_batch(node.args[arg]);
    }
    return row_args_.follows(node, arg);
  }

  void need(int value, int op) {
    if (!from_batch_[value]) {
      return;
    }
    last_use_.try_emplace(value, op);
    if (const int producer = trace_.producer(value); producer != kNone) {
      std::set<int>& slots = slots_[producer];
      if (const Body* body = trace_.body(producer)) {
        slots.insert(body->outputs()[trace_.result_index(value)]);
      }
    }
  }

  void plan(int op, std::set<int>& slots) {
    row_args_.enter(op);
    const Body* body = trace_.body(op);
    if (body == nullptr && row_args_.followed_operand() != kNone) {
      slots.insert(row_args_.followed_operand());
    }
    for (auto slot = slots.rbegin(); slot != slots.rend(); ++slot) {
      if (body == nullptr || body->is_input(*slot)) {
        need(trace_.operands(op)[*slot].value, op);
        continue;
      }
      const Node& node = body->node(*slot);
      for (size_t arg = 0; arg < node.args.size(); ++arg) {
        if (follows(node, arg)) {
          slots.insert(node.args[arg]);
        }
      }
    }
    for (const Result& result : trace_.results(op)) {
      if (result.base != kNone && last_use_.contains(result.view.value)) {
        need(result.base, op);
      }
    }
  }

  Digits blank(int64_t size) const { return {digit_count_, Mask(size)}; }

  void label_inputs() {
    for (const Batch::Part& part : batch_.parts) {
      const View& view = part.input->view;
      if (!last_use_.contains(view.value)) {
        continue;
      }
      const std::vector<int32_t> rows = part.rows();
      Digits& buffer =
          buffers_.try_emplace(view.value, blank(trace_.values[view.value].size)).first->second;
      for (size_t digit = 0; digit < digit_count_; ++digit) {
        Mask marks(rows.size());
        std::ranges::transform(rows, marks.begin(), [&](int32_t row) {
          const int bits = (row >> (kDigitBits * digit)) & kDigit;
          return static_cast<uint8_t>(bits | (kDigit - bits) << kDigitBits);
        });
        merge_through(trace_.layout(view), marks, buffer[digit]);
      }
    }
  }

  Digits read(const View& view) const {
    Digits digits = blank(trace_.layout(view).size());
    if (const auto buffer = buffers_.find(view.value); buffer != buffers_.end()) {
      std::ranges::transform(buffer->second, digits.begin(), [&](const Mask& marks) {
        return read_through(trace_.layout(view), marks);
      });
    }
    return digits;
  }

  std::map<int, Digits> label_slots(int op, const std::set<int>& slots) {
    std::map<int, Digits> inner;
    const Body* body = trace_.body(op);
    std::optional<BodyValues> values;
    for (const int slot : slots) {
      if (body == nullptr || body->is_input(slot)) {
        inner[slot] = read(trace_.operands(op)[slot]);
        continue;
      }
      const Node& node = body->node(slot);
      Digits& digits = inner[slot] = blank(element_count(body->type(slot).shape));
      for (size_t arg = 0; arg < node.args.size(); ++arg) {
        if (follows(node, arg)) {
          const Dependence dependence(values ? *values : values.emplace(replay_, op), slot, arg,
                                      false);
          for (size_t digit = 0; digit < digit_count_; ++digit) {
            merge(dependence.forward(inner.at(node.args[arg])[digit]), digits[digit]);
          }
        }
      }
    }
    return inner;
  }

  Mask marks_of_result(int op, size_t index, const std::map<int, Digits>& inner, size_t digit) {
    if (const Body* body = trace_.body(op)) {
      return inner.at(body->outputs()[index])[digit];
    }
    const Shape& shape = trace_.type(trace_.results(op)[index].view).shape;
    if (inner.empty()) {
      return Mask(element_count(shape));
    }
    const auto& [operand, digits] = *inner.begin();
    return by_leading_axes(digits[digit], trace_.type(trace_.operands(op)[operand]).shape, shape);
  }

  void label_results(int op, const std::map<int, Digits>& inner) {
    for (size_t index = 0; index < trace_.results(op).size(); ++index) {
      const Result& result = trace_.results(op)[index];
      const int value = result.view.value;
      if (!last_use_.contains(value)) {
        continue;
      }
      const auto base = buffers_.find(result.base);
      Digits buffer = base == buffers_.end() ? blank(trace_.values[value].size) : base->second;
      const Layout layout = trace_.layout(result.view);
      for (size_t digit = 0; digit < digit_count_; ++digit) {
        if (base != buffers_.end()) {
          for_each_position(layout, [&](int64_t at) { buffer[digit][at] = 0; });
        }
        merge_through(layout, marks_of_result(op, index, inner, digit), buffer[digit]);
      }
      buffers_[value] = std::move(buffer);
    }
  }

  Replay& replay_;
  const Trace& trace_;
  const Batch& batch_;
  std::vector<bool> from_batch_;
  RowArguments row_args_;
  size_t digit_count_ = 1;
  // By op, the slots to label. An op without a body has one of its operands there.
  std::map<int, std::set<int>> slots_;
  std::map<int, int> last_use_;
  std::map<int, Digits> buffers_;
};

}  // namespace

int64_t RowLabels::at(int64_t position) const {
  int64_t row = 0;
  for (size_t digit = 0; digit < digits.size(); ++digit) {
    const int marks = digits[digit][position];
    if ((marks & kDigit) + (marks >> kDigitBits) != kDigit) {
      return marks == 0 ? kNone : kMixed;
    }
    row |= int64_t{marks & kDigit} << (kDigitBits * digit);
  }
  return row;
}

bool RowLabels::are_separate() const {
  for (int64_t position = 0; position < std::ssize(digits.front()); ++position) {
    if (at(position) == kMixed) {
      return false;
    }
  }
  return any(digits.front());
}

std::vector<RowLabels> label_rows(Replay& replay, const Batch& batch,
                                  const std::vector<Place>& places) {
  return Labeller(replay, batch).run(places);
}

}  // namespace nanhunt
