#include "reduce/cut.h"

#include <algorithm>
#include <cstring>

#include "blame/structure.h"
#include "finding/wording.h"
#include "reduce/demand.h"

namespace nanhunt {
namespace {

constexpr size_t kMostUserFrames = 3;

using Move = std::function<Layout(const Layout&)>;

std::vector<int64_t> positions_of(const Layout& layout) {
  std::vector<int64_t> positions;
  for_each_position(layout, [&](int64_t at) { positions.push_back(at); });
  return positions;
}

Tensor picked(const Tensor& buffer, const std::vector<int64_t>& positions) {
  Tensor copy = Tensor::zeros(buffer.dtype, {std::ssize(positions)});
  const int64_t width = info(buffer.dtype).bytes;
  for (size_t i = 0; i < positions.size(); ++i) {
    std::memcpy(copy.memory.get() + i * width,
                buffer.memory.get() + (buffer.layout.offset + positions[i]) * width, width);
  }
  return copy;
}

// NaN, else the largest magnitude.
int64_t position_of_extreme(const Tensor& buffer) {
  const std::vector<double> values = buffer.values();
  const auto rank = [](double value) { return std::pair(std::isnan(value), std::fabs(value)); };
  return std::ranges::max_element(values, {}, rank) - values.begin();
}

// The elements that are read, with the gaps between them where the reads need those.
std::pair<Tensor, Move> compacted(const Tensor& buffer, const std::vector<Layout>& reads) {
  auto unchanged = std::pair<Tensor, Move>(buffer, [](const Layout& read) { return read; });
  if (std::ranges::any_of(reads, is_large)) {
    return unchanged;
  }
  std::vector<int64_t> kept;
  for (const Layout& read : reads) {
    for_each_position(without_repeats(read), [&](int64_t at) { kept.push_back(at); });
  }
  std::ranges::sort(kept);
  kept.erase(std::unique(kept.begin(), kept.end()), kept.end());
  const auto rank_among = [](const std::vector<int64_t>& positions) {
    return [&positions](int64_t at) {
      return std::ranges::lower_bound(positions, at) - positions.begin();
    };
  };
  if (!std::ranges::all_of(reads, [&](const Layout& read) {
        return relocated(read, rank_among(kept)).has_value();
      })) {
    kept = positions_of({{kept.back() - kept.front() + 1}, {1}, kept.front()});
  }
  return {picked(buffer, kept), [kept, rank_among](const Layout& read) {
            return relocated(read, rank_among(kept)).value_or(read);
          }};
}

class CutBuilder {
 public:
  CutBuilder(Cutter& cutter, const CutPlan& plan)
      : cutter_(cutter),
        old_(cutter.replay().trace()),
        plan_(plan),
        demand_(demand_of(cutter.replay(), plan)) {}

  Cut build() {
    const std::vector<bool> varies = computed_from(old_, [](const Input* input) {
      return input != nullptr && input->role != InputRole::Constant &&
             input->role != InputRole::Buffer;
    });
    for (const auto& [value, reads] : demand_.reads) {
      if (!demand_.ops.contains(old_.producer(value))) {
        add_leaf(value, reads, varies[value]);
      }
    }
    for (const auto& [op, kept] : demand_.ops) {
      add_op(op, kept);
    }
    add_ending();
    new_.path = old_.path;
    new_.history = plan_.history;
    new_.settings = old_.settings;
    validate(new_);
    return std::move(cut_);
  }

 private:
  struct Moved {
    int value;
    Move move;
  };

  int add_tensor(Tensor tensor) {
    new_.tensors.push_back({std::move(tensor), std::nullopt});
    return static_cast<int>(new_.tensors.size()) - 1;
  }

  View add_view(int value, DType dtype, const Layout& layout) {
    new_.view_types.push_back({{dtype, layout.shape}, layout.strides});
    return {value, static_cast<int>(new_.view_types.size()) - 1, layout.offset};
  }

  View moved_read(int value, const Layout& read) {
    const Moved& moved = moved_.at(value);
    return add_view(moved.value, old_.values[value].dtype, moved.move(read));
  }

  std::string unused_name(const std::string& stem) const {
    std::string name = stem;
    for (int copy = 2; old_.input_by_name.contains(name) ||
                       std::ranges::count(new_.inputs, name, &Input::name) > 0;
         ++copy) {
      name = cat(stem, " (", copy, ")");
    }
    return name;
  }

  void add_leaf(int value, const std::vector<Layout>& reads, bool varies) {
    auto [data, move] = compacted(cutter_.buffer(value), reads);
    if (value == plan_.flattened) {
      data = picked(data, {position_of_extreme(data)});
      move = [](const Layout& read) { return Layout{read.shape, Shape(read.shape.size(), 0), 0}; };
    }
    moved_[value] = {static_cast<int>(new_.leaves.size()), move};
    const bool is_blank = old_.is_leaf(value) && old_.leaves[value].tensor == kNone;
    new_.leaves.push_back({data.dtype, data.size(), is_blank ? kNone : add_tensor(data)});

    const Layout& widest = *std::ranges::max_element(reads, {}, &Layout::size);
    if (const int op = old_.producer(value); op != kNone) {
      cut_.hides_nan = cut_.hides_nan || count_bad(data).nan > 0;
      new_.inputs.push_back({unused_name("result of " + old_.site(op).name),
                             varies ? InputRole::Batch : InputRole::Constant,
                             moved_read(value, widest), 0});
    } else if (const Input* input = input_of(old_, value)) {
      const bool same_rank = widest.shape.size() == old_.type(input->view).shape.size();
      new_.inputs.push_back(
          {input->name, input->role, moved_read(value, widest), same_rank ? input->batch_axis : 0});
    }
  }

  // Only the innermost frame and the user's nearest ones are worth their bytes.
  int add_stack(int old_stack) {
    std::vector<int> stack;
    for (const int frame : old_.stacks[old_stack]) {
      if (stack.empty() || (old_.frames[frame].user && stack.size() <= kMostUserFrames)) {
        const auto [entry, is_new] = frames_.emplace(frame, new_.frames.size());
        if (is_new) {
          // A reproducer is for sharing, and lacks the runs that a patch would have to account for.
          new_.frames.emplace_back(old_.frames[frame]).statement = nullptr;
        }
        stack.push_back(entry->second);
      }
    }
    const auto known = std::ranges::find(new_.stacks, stack);
    const int number = static_cast<int>(known - new_.stacks.begin());
    if (known == new_.stacks.end()) {
      new_.stacks.push_back(stack);
    }
    return number;
  }

  void add_result(const Result& old, const Box& box) {
    const Layout layout = old_.layout(old.view);
    const bool whole = box == Box::whole(layout.shape);
    const int value = static_cast<int>(new_.leaves.size() + new_.all_results.size());
    new_.all_results.push_back(
        {add_view(value, old_.type(old.view).dtype, whole ? layout : Layout::row_major(box.shape)),
         old.base == kNone ? kNone : moved_.at(old.base).value,
         whole && plan_.keeps_recording ? old.recorded : std::nullopt});
    moved_[old.view.value] = {
        value, [layout, box](const Layout& read) { return relocated(read, layout, box); }};

    const auto stored = old_.stored.find(old.view.value);
    const bool opaque = old_.site(old_.producer(old.view.value)).is_stored();
    if (stored != old_.stored.end() && (opaque || plan_.keeps_recording)) {
      const Tensor data = old_.excerpt_of(old.view.value) == nullptr
                              ? old_.tensors[stored->second].tensor
                              : cutter_.replay().buffer(old.view.value);
      new_.stored[value] =
          add_tensor(whole ? data : picked(data, positions_of(part_of(layout, box))));
    }
  }

  void add_op(int op, const KeptOp& kept) {
    Op entry{static_cast<int>(new_.sites.size())};
    Site& site = new_.sites.emplace_back(old_.site(op));
    site.stack = site.stack == kNone ? kNone : add_stack(site.stack);
    site.operand_names.clear();
    site.region = kNone;  // A reproducer fails with no compiler.
    if (kept.body) {
      entry.body = static_cast<int>(new_.bodies.size());
      new_.bodies.push_back(kept.body->build());
    }
    if (const auto forward = ops_.find(old_.ops[op].forward); forward != ops_.end()) {
      entry.forward = forward->second;
    }
    if (old_.ops[op].iteration != kNone) {
      entry.iteration = static_cast<int>(new_.iterations.size());
      new_.iterations.push_back(old_.iteration(op));
    }

    entry.first_operand = static_cast<int>(new_.all_operands.size());
    for (size_t i = 0; i < kept.operands.size(); ++i) {
      if (const std::optional<Box>& box = kept.operands[i]) {
        const View& operand = old_.operands(op)[i];
        new_.all_operands.push_back(moved_read(operand.value, part_of(old_.layout(operand), *box)));
        ++entry.operand_count;
        if (i < old_.site(op).operand_names.size()) {
          site.operand_names.push_back(old_.site(op).operand_names[i]);
        }
      }
    }
    entry.first_result = static_cast<int>(new_.all_results.size());
    for (size_t i = 0; i < kept.results.size(); ++i) {
      if (const std::optional<Box>& box = kept.results[i]) {
        add_result(old_.results(op)[i], *box);
        ++entry.result_count;
      }
    }
    ops_[op] = new_.op_count();
    new_.ops.push_back(entry);
    cut_.old_ops.push_back(op);
  }

  void add_ending() {
    for (const auto& [output, box] : plan_.ending.outputs) {
      const Layout read = part_of(old_.layout(output.view), box);
      new_.outputs.push_back({output.name, output.role, moved_read(output.view.value, read), {}});
    }
    new_.summary = old_.summary;
    new_.summary.first_bad_op.reset();
    new_.summary.notes.clear();
    // A reproducer stands alone.
    new_.summary.world_size = 1;
    new_.summary.collectives.clear();
    new_.summary.groups.clear();
    if (const std::optional<Raised>& raised = plan_.ending.raised) {
      new_.raised = {ops_.at(raised->op), raised->type, raised->message};
      new_.summary.symptom = {"raised", old_.site(raised->op).name};
    } else {
      const Output& symptom = new_.outputs.front();
      new_.summary.symptom = {name_in(kOutputRoleNames, symptom.role), symptom.name};
    }
  }

  Cutter& cutter_;
  const Trace& old_;
  const CutPlan& plan_;
  const Demand demand_;
  Cut cut_;
  Trace& new_ = cut_.trace;
  // From the old numbers to the new.
  std::map<int, Moved> moved_;
  std::map<int, int> frames_;
  std::map<int, int> ops_;
};

}  // namespace

Cut Cutter::cut(const CutPlan& plan) {
  return CutBuilder(*this, plan).build();
}

const Tensor& Cutter::buffer(int value) {
  if (!buffers_.contains(value)) {
    buffers_.emplace(value, replay_.buffer(value));
  }
  return buffers_.at(value);
}

}  // namespace nanhunt
