#include "graph/blocks.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "tensor/error.h"

namespace nanhunt {
namespace {

// A few tensors of this size fit in a CPU's cache. A GPU needs larger ones to pay for each launch.
constexpr int64_t kCpuBlockElements = int64_t{1} << 20;
constexpr int64_t kGpuBlockElements = int64_t{1} << 25;
// A value is large if it fills more blocks than this.
constexpr int64_t kFewBlocks = 4;
constexpr int64_t kMostBlocks = int64_t{1} << 20;
// By how much the blocks together may exceed the work of the whole body.
constexpr double kMostRepeatedWork = 4;
constexpr size_t kMostBodiesKept = 256;

int64_t elements_at(const Body& body, int slot) {
  return element_count(body.type(slot).shape);
}

bool computes(const Body& body, int slot) {
  return !body.is_input(slot) && body.node(slot).primitive != Primitive::View &&
         body.node(slot).primitive != Primitive::Constant;
}

bool has_large_inner_value(const Body& body, int64_t large) {
  for (int slot = body.input_count(); slot < body.slot_count(); ++slot) {
    if (elements_at(body, slot) > large && computes(body, slot) &&
        std::ranges::count(body.outputs(), slot) == 0) {
      return true;
    }
  }
  return false;
}

bool can_be_cut(const Node& node) {
  using enum Primitive;
  const Family family = info(node.primitive).family;
  return family == Family::Source || family == Family::Element || family == Family::Axes ||
         node.primitive == View || node.primitive == Pad || node.primitive == Gather ||
         node.primitive == Dot || node.primitive == Check;
}

// Whether a large matrix product feeds a sum, as attention scores do. A product that is only the
// op's result is faster uncut.
bool sums_large_product(const Body& body, int64_t large) {
  std::vector<bool> from_product(body.slot_count());
  for (int slot = body.input_count(); slot < body.slot_count(); ++slot) {
    const Node& node = body.node(slot);
    const bool reads_one =
        std::ranges::any_of(node.args, [&](int arg) { return from_product[arg]; });
    if (reads_one && (node.primitive == Primitive::Dot || node.primitive == Primitive::Reduce)) {
      return true;
    }
    from_product[slot] =
        reads_one || (node.primitive == Primitive::Dot && elements_at(body, slot) > large);
  }
  return false;
}

}  // namespace

int64_t block_elements(bool on_gpu) {
  static const int64_t chosen = [] {
    const char* setting = std::getenv("NANHUNT_BLOCK_ELEMENTS");
    const std::string_view text = setting == nullptr ? "" : setting;
    int64_t number = 0;
    const char* end = std::from_chars(text.begin(), text.end(), number).ptr;
    require(text.empty() || (end == text.end() && number > 0 && number <= kMaxElements),
            "NANHUNT_BLOCK_ELEMENTS must be a whole number from 1 to 2^40");
    return number;
  }();
  return chosen > 0 ? chosen : on_gpu ? kGpuBlockElements : kCpuBlockElements;
}

std::shared_ptr<const Blocks> Blocks::of(const Body& body, int64_t elements) {
  const int64_t large = kFewBlocks * elements;
  if (!has_large_inner_value(body, large) || !std::ranges::all_of(body.nodes(), can_be_cut) ||
      (std::ranges::count(body.nodes(), Primitive::Dot, &Node::primitive) > 0 &&
       !sums_large_product(body, large))) {
    return nullptr;
  }
  static std::mutex mutex;
  static std::map<std::tuple<uint64_t, bool, int64_t>, std::shared_ptr<const Blocks>> known;
  const std::lock_guard lock(mutex);
  const std::tuple key(body.id(), body.flush_denormals, elements);
  if (const auto found = known.find(key); found != known.end()) {
    return found->second;
  }
  // What-if replays keep making new bodies, so the cache must be bounded.
  if (known.size() == kMostBodiesKept) {
    known.clear();
  }
  const std::shared_ptr<Blocks> blocks(new Blocks(body));
  return known[key] = blocks->plan(elements) ? blocks : nullptr;
}

Blocks::Blocks(const Body& body) : body_(body) {
  for (int slot = body.input_count(); slot < body.slot_count(); ++slot) {
    const Node& node = body.node(slot);
    if (node.primitive == Primitive::Reduce && body.type(slot).dtype == DType::Bool &&
        elements_at(body, slot) == 1) {
      flags_.push_back(slot);
    }
  }
}

bool Blocks::plan(int64_t elements) {
  std::vector<Target> targets;
  for (const int slot : body_.outputs()) {
    targets.push_back({slot, static_cast<int>(targets.size())});
  }
  for (int slot = body_.input_count(); slot < body_.slot_count(); ++slot) {
    if (can_raise(body_.node(slot))) {
      targets.push_back({slot, -1});
    }
  }
  std::ranges::stable_sort(targets, std::greater<>(),
                           [&](const Target& target) { return elements_at(body_, target.slot); });
  for (const Target& target : targets) {
    if (std::ranges::none_of(passes_, [&](Pass& pass) { return try_to_join(pass, target); })) {
      passes_.push_back(new_pass(target, elements));
    }
  }
  int64_t total = 0;
  for (Pass& pass : passes_) {
    pass.first_block = total;
    total += element_count(pass.counts);
  }
  count_ = static_cast<int>(std::min(total, kMostBlocks));
  return total > 1 && total <= kMostBlocks && is_worthwhile();
}

// Halves the outermost axis while that shrinks the block's largest tensor by a quarter or more,
// then goes on to the next axis. In attention the keys of a head are always needed whole, so the
// halving stops at about as many query rows as a head has features.
Blocks::Pass Blocks::new_pass(Target leader, int64_t elements) const {
  const Shape& whole = shape(leader.slot);
  leader.axes.assign(whole.size(), -1);
  Pass pass{{std::move(leader)}, whole, Shape(whole.size(), 1)};
  int64_t size = largest_in(cut(pass, 0));
  for (size_t axis = 0; axis < whole.size() && element_count(whole) > 0; ++axis) {
    Pass finer = pass;
    finer.targets[0].axes[axis] = static_cast<int>(axis);
    while (size > elements && finer.extents[axis] > 1) {
      finer.extents[axis] = divide_up(finer.extents[axis], 2);
      finer.counts[axis] = divide_up(whole[axis], finer.extents[axis]);
      const BodyCut first = cut(finer, 0);
      if (const int64_t smaller = largest_in(first);
          4 * smaller <= 3 * size && first.fits_in_place()) {
        pass = finer;
        size = smaller;
      }
    }
  }
  return pass;
}

// Adds the target to the pass if cutting it along the same axes makes no tensor of a block larger.
bool Blocks::try_to_join(Pass& pass, Target target) const {
  const Target& leader = pass.targets.front();
  const Shape& own = shape(target.slot);
  target.axes = leader.axes;
  for (size_t axis = 0; axis < leader.axes.size(); ++axis) {
    const int64_t length = shape(leader.slot)[axis];
    // A longer axis may be the same one with padding.
    if (leader.axes[axis] >= 0 && (axis >= own.size() || own[axis] < length)) {
      target.axes[axis] = static_cast<int>(std::ranges::find(own, length) - own.begin());
    }
  }
  for (const int axis : target.axes) {
    if (axis == std::ssize(own) || (axis >= 0 && std::ranges::count(target.axes, axis) > 1)) {
      return false;
    }
  }
  Pass joined = pass;
  joined.targets.push_back(std::move(target));
  for (const int64_t number : {int64_t{0}, element_count(pass.counts) - 1}) {
    const BodyCut both = cut(joined, number);
    if (!both.fits_in_place() || largest_in(both) > largest_in(cut(pass, 0))) {
      return false;
    }
  }
  pass = std::move(joined);
  return true;
}

// Whether every block can be built, and cutting at least halves the largest tensor without too much
// recomputation. Also sets `largest_`.
bool Blocks::is_worthwhile() {
  double work = 0;
  for (int block = 0; block < count_; ++block) {
    const BodyCut each = cut(block);
    if (!each.fits_in_place()) {
      return false;
    }
    largest_ = std::max(largest_, largest_in(each));
    for (int slot = body_.input_count(); slot < body_.slot_count(); ++slot) {
      if (const std::optional<Box> box = each.part(slot); box && computes(body_, slot)) {
        work += static_cast<double>(element_count(box->shape));
      }
    }
  }
  double whole_work = 0;
  int64_t whole_largest = 0;
  for (int slot = body_.input_count(); slot < body_.slot_count(); ++slot) {
    whole_work += computes(body_, slot) ? static_cast<double>(elements_at(body_, slot)) : 0;
    whole_largest = std::max(whole_largest, elements_at(body_, slot));
  }
  return 2 * largest_ <= whole_largest && work <= kMostRepeatedWork * whole_work;
}

int64_t Blocks::largest_in(const BodyCut& cut) const {
  int64_t most = 0;
  for (int slot = body_.input_count(); slot < body_.slot_count(); ++slot) {
    if (const std::optional<Box> box = cut.part(slot)) {
      most = std::max(most, element_count(box->shape));
    }
  }
  return most;
}

const Blocks::Pass& Blocks::pass_of(int block) const {
  return *std::prev(std::ranges::upper_bound(passes_, block, {}, &Pass::first_block));
}

Box Blocks::part(const Pass& pass, const Target& target, int64_t number) const {
  Box box = Box::whole(shape(target.slot));
  const Shape index = unravel(number, pass.counts);
  for (size_t axis = 0; axis < index.size(); ++axis) {
    if (const int own = target.axes[axis]; own >= 0) {
      const int64_t first = index[axis] * pass.extents[axis];
      const bool is_last = index[axis] + 1 == pass.counts[axis];
      box.set(own, first, is_last ? box.shape[own] - first : pass.extents[axis]);
    }
  }
  return box;
}

std::optional<Box> Blocks::output_part(int block, size_t output) const {
  const Pass& pass = pass_of(block);
  const auto target = std::ranges::find(pass.targets, static_cast<int>(output), &Target::output);
  if (target == pass.targets.end()) {
    return std::nullopt;
  }
  return part(pass, *target, block - pass.first_block);
}

std::optional<int> Blocks::block_holding(int slot, const Shape& coordinates) const {
  for (const Pass& pass : passes_) {
    const auto target = std::ranges::find(pass.targets, slot, &Target::slot);
    if (target == pass.targets.end()) {
      continue;
    }
    int64_t number = 0;
    for (size_t axis = 0; axis < pass.counts.size(); ++axis) {
      const int own = target->axes[axis];
      const int64_t index = own < 0 ? 0 : coordinates[own] / pass.extents[axis];
      number = number * pass.counts[axis] + std::min(index, pass.counts[axis] - 1);
    }
    return static_cast<int>(pass.first_block + number);
  }
  for (int block = 0; block < count_; ++block) {
    if (const std::optional<Box> box = cut(block).part(slot); box && box->holds(coordinates)) {
      return block;
    }
  }
  return std::nullopt;
}

BodyCut Blocks::cut(const Pass& pass, int64_t number) const {
  std::vector<Target> targets = pass.targets;
  // The checks come last.
  std::ranges::sort(targets, {},
                    [](const Target& one) { return static_cast<unsigned>(one.output); });
  std::vector<std::pair<int, Box>> wanted;
  wanted.reserve(targets.size());
  for (const Target& target : targets) {
    wanted.emplace_back(target.slot, part(pass, target, number));
  }
  return {body_, std::move(wanted), {.given = flags_}};
}

BodyCut Blocks::cut(int block) const {
  const Pass& pass = pass_of(block);
  return cut(pass, block - pass.first_block);
}

const Body& Blocks::body_to_run(const BodyCut& cut) const {
  Body body = cut.build();
  // The key holds everything in which the bodies of two blocks can differ.
  Shape key = {body.input_count()};
  const auto add = [&](const auto& numbers) {
    key.push_back(std::ssize(numbers));
    key.insert(key.end(), numbers.begin(), numbers.end());
  };
  for (int slot = 0; slot < body_.slot_count(); ++slot) {
    key.push_back(cut.part(slot) ? 1 : 0);
  }
  for (int slot = 0; slot < body.slot_count(); ++slot) {
    add(body.type(slot).shape);
  }
  for (const Node& node : body.nodes()) {
    add(Shape{static_cast<int64_t>(node.primitive), node.offset, node.integer.value_or(0)});
    add(node.args);
    add(node.strides);
    add(node.low);
  }
  add(body.outputs());
  const std::lock_guard lock(mutex_);
  return bodies_.try_emplace(std::move(key), std::move(body)).first->second;
}

}  // namespace nanhunt
