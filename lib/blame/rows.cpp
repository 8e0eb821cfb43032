#include "blame/rows.h"

#include <algorithm>

#include "blame/row_arguments.h"

namespace nanhunt {
namespace {

// From marked rows to marked samples. Empty if the rows are not the samples, and the trace does not
// say how they are grouped.
std::vector<bool> by_sample(const Input& input, std::vector<bool> rows) {
  if (input.sample_rows.empty()) {
    const bool fits = input.sample_ids.empty() || input.sample_ids.size() == rows.size();
    return fits ? std::move(rows) : std::vector<bool>{};
  }
  std::vector<bool> samples;
  auto first = rows.begin();
  for (const int64_t count : input.sample_rows) {
    samples.push_back(std::count(first, first + count, true) > 0);
    first += count;
  }
  return samples;
}

class RowWalk : public ElementWalk {
 public:
  RowWalk(Replay& replay, const std::vector<bool>& from_batch)
      : ElementWalk(replay), row_args_(replay, from_batch) {}

  void start_at(const Event& event, const Mask& marks) {
    if (event.kind == Event::Kind::Leaf) {
      visit_leaf(event.value, marks);
    } else if (event.place.slot != kNone) {
      mark(event.place, marks);
    } else if (event.value != kNone) {
      mark(trace().result_of(event.value).view, marks);
    }
  }

  std::set<int64_t> rows;
  std::set<int64_t> ids;
  bool lacks_ids = false;
  bool are_rows = true;
  std::string guessed_from;
  int64_t batch_size = 0;
  int64_t element_total = 0;
  BatchRows last_element;

 private:
  bool enter(int op, std::vector<Mask>& /*marks*/) override {
    row_args_.enter(op);
    return true;
  }

  void visit_node(BodyValues& values, int slot, Mask marks) override {
    const Node& node = values.body().node(slot);
    for (size_t arg = 0; arg < node.args.size(); ++arg) {
      if (row_args_.follows(node, arg)) {
        follow(node.args[arg], Dependence(values, slot, arg, false).backward(marks));
      }
    }
  }

  void visit_stored(int op, const std::vector<Mask>& marks) override {
    const int followed = row_args_.followed_operand();
    for (size_t i = 0; i < marks.size() && followed != kNone; ++i) {
      const View& operand = trace().operands(op)[followed];
      if (!marks[i].empty()) {
        mark(operand, by_leading_axes(marks[i], trace().type(trace().results(op)[i].view).shape,
                                      trace().type(operand).shape));
      }
    }
  }

  void visit_leaf(int value, const Mask& marks) override {
    for (const Input& input : trace().inputs) {
      if (input.role != InputRole::Batch || input.view.value != value ||
          row_count(trace(), input) == 0) {
        continue;
      }
      const Layout layout = trace().layout(input.view);
      const int64_t stride = row_major_strides(layout.shape)[input.batch_axis];
      const Mask own = read_through(layout, marks);
      std::vector<bool> hit(row_count(trace(), input));
      for (int64_t i = 0; i < std::ssize(own); ++i) {
        if (own[i] != 0) {
          hit[i / stride % std::ssize(hit)] = true;
        }
      }
      if (any(own)) {
        add_samples(input, by_sample(input, std::move(hit)));
        element_total += count_marked(own);
        last_element = {{}, &input, unravel(first_marked(own), layout.shape)};
      }
    }
  }

  void add_samples(const Input& input, const std::vector<bool>& hit) {
    for (int64_t sample = 0; sample < std::ssize(hit); ++sample) {
      if (hit[sample]) {
        rows.insert(sample);
        if (!input.sample_ids.empty()) {
          ids.insert(input.sample_ids[sample]);
        }
      }
    }
    batch_size = std::max(batch_size, std::ssize(hit));
    lacks_ids = lacks_ids || input.sample_ids.empty();
    are_rows = are_rows && input.sample_rows.empty();
    guessed_from = input.guessed ? input.name : guessed_from;
  }

  RowArguments row_args_;
};

}  // namespace

int64_t row_count(const Trace& trace, const Input& input) {
  const Shape& shape = trace.type(input.view).shape;
  return shape.empty() ? 0 : shape[input.batch_axis];
}

std::optional<BatchRows> rows_of(Replay& replay, const std::vector<Event>& events) {
  const std::vector<bool> from_batch = computed_from(replay.trace(), InputRole::Batch);
  RowWalk walk(replay, from_batch);
  for (const Event& event : events) {
    walk.start_at(event, event.marks);
    for (const auto& [block, marks] : event.other_blocks) {
      walk.mark(Place{event.place.op, event.place.slot, block}, marks);
    }
  }
  walk.run();
  if (walk.rows.empty()) {
    return std::nullopt;
  }
  // Every row is named. That tells something only if a single element has fewer rows.
  if (walk.batch_size > 1 && std::ssize(walk.rows) == walk.batch_size) {
    const Mask& marks = events.front().marks;
    RowWalk single(replay, from_batch);
    single.start_at(events.front(), only(first_marked(marks), std::ssize(marks)));
    single.run();
    if (single.rows == walk.rows) {
      return std::nullopt;
    }
  }
  BatchRows found = walk.element_total == 1 ? walk.last_element : BatchRows{};
  found.samples = {{walk.rows.begin(), walk.rows.end()}, {}, walk.are_rows, walk.guessed_from};
  if (!walk.lacks_ids) {
    found.samples.ids.assign(walk.ids.begin(), walk.ids.end());
  }
  return found;
}

}  // namespace nanhunt
