#include "blame/elements.h"

#include <algorithm>

#include "finding/wording.h"
#include "graph/chunks.h"

namespace nanhunt {
namespace {

constexpr size_t kOpsKept = 4;
constexpr int64_t kSampleSize = 1 << 16;

constexpr int64_t kLargestUnsampled = 1 << 22;
constexpr int64_t kSampledBlocks = 16;

void add_sample(const Tensor& tensor, int64_t count, std::vector<double>& sample) {
  // An even stride could stay in one column.
  const int64_t stride = (tensor.size() / count) | 1;
  for (int64_t i = 0; i < tensor.size(); i += stride) {
    sample.push_back(is_complex(tensor.dtype) ? std::abs(tensor.complex_at(i)) : tensor.at(i));
  }
}

}  // namespace

BodyValues& Elements::values(const Place& place) {
  const auto found = std::ranges::find_if(recent_, [&](const BodyValues& open) {
    return open.op() == place.op && open.block() == place.block;
  });
  if (found != recent_.end()) {
    recent_.splice(recent_.begin(), recent_, found);
  } else {
    recent_.emplace_front(replay, place);
  }
  if (recent_.size() > kOpsKept) {
    recent_.pop_back();
  }
  return recent_.front();
}

Element Elements::of(const Place& place, int64_t position) {
  if (place.slot < trace.ops[place.op].operand_count) {
    return of(trace.operands(place.op)[place.slot], whole_position(replay, place, position));
  }
  // A block gets its flags ready-made, so their sources show only in the whole body.
  if (place.block != kNone &&
      std::ranges::binary_search(Blocks::of(*replay.body(place.op))->flags(), place.slot)) {
    return {{place.op, place.slot}, position};
  }
  return {place, position};
}

Element Elements::in_block(const Place& whole, int64_t position) {
  const Body& body = *replay.body(whole.op);
  const std::shared_ptr<const Blocks> blocks = Blocks::of(body);
  if (!blocks) {
    return {whole, position};
  }
  const Shape index = unravel(position, body.type(whole.slot).shape);
  const std::optional<int> block = blocks->block_holding(whole.slot, index);
  if (!block) {
    return {whole, position};
  }
  const Place place{whole.op, whole.slot, *block};
  const Box part = values(place).part(place.slot);
  int64_t inside = 0;
  for (size_t axis = 0; axis < index.size(); ++axis) {
    inside = inside * part.shape[axis] + index[axis] - part.first[axis];
  }
  return of(place, inside);
}

Element Elements::of(const View& view, int64_t position) {
  int64_t at = trace.layout(view).locate(position);
  int value = view.value;
  // No recursion, since a loop of the program can pass a value on a million times.
  while (!trace.is_leaf(value)) {
    const Result& result = trace.result_of(value);
    const Mask written =
        read_through(trace.layout(result.view), only(at, trace.values[value].size));
    const int op = trace.producer(value);
    if (!any(written)) {
      value = result.base;
      continue;
    }
    if (trace.body(op) == nullptr) {
      return {{op, kNone}, first_marked(written), value};
    }
    const int slot = replay.body(op)->outputs()[trace.result_index(value)];
    if (slot >= trace.ops[op].operand_count) {
      return in_block({op, slot}, first_marked(written));
    }
    at = trace.layout(trace.operands(op)[slot]).locate(first_marked(written));
    value = trace.operands(op)[slot].value;
  }
  return {{}, at, value};
}

Tensor Elements::tensor(const Element& element) {
  if (element.is_leaf()) {
    return replay.buffer(element.value);
  }
  if (element.place.slot == kNone) {
    return replay.read(trace.result_of(element.value).view);
  }
  // Prefer a pin, which is the framework's own result.
  const std::span<const Result> results = trace.results(element.place.op);
  for (size_t i = 0; i < results.size(); ++i) {
    if (replay.body(element.place.op)->outputs()[i] == element.place.slot &&
        replay.is_pinned(results[i].view.value)) {
      return part_of(replay.read(results[i].view), values(element.place).part(element.place.slot));
    }
  }
  return values(element.place).at(element.place.slot);
}

Tensor Elements::tensor_or_sample(const Element& element) {
  if (element.place.block != kNone) {
    return sample_of_blocks(element.place);
  }
  Tensor all = tensor(element);
  if (all.size() <= kLargestUnsampled) {
    return all;
  }
  std::vector<double> sample;
  add_sample(all, kLargestUnsampled / 2, sample);
  return Tensor::from_values(all.dtype, {std::ssize(sample)}, sample);
}

Tensor Elements::sample_of_blocks(const Place& place) {
  Tensor& known = samples_[{place.op, place.slot}];
  if (known) {
    return known;
  }
  BodyValues inside(replay, place.op);
  const Body& body = inside.whole_body();
  const std::shared_ptr<const Blocks> blocks = Blocks::of(body);
  // Sample each part of the tensor once, although several blocks may read it.
  std::map<Shape, int> by_corner;
  for (int block = 0; block < blocks->count(); ++block) {
    if (const std::optional<Box> part = blocks->cut(block).part(place.slot)) {
      by_corner.emplace(part->first, block);
    }
  }
  // A small tensor is taken whole.
  const bool is_small = element_count(body.type(place.slot).shape) <= kSampleSize;
  const int64_t stride = is_small ? 1 : (std::ssize(by_corner) / kSampledBlocks) | 1;
  std::vector<double> sample;
  for (int64_t number = 0; const auto& [corner, block] : by_corner) {
    if (number++ % stride == 0) {
      inside.open(block);
      add_sample(inside.at(place.slot), is_small ? kSampleSize : kSampleSize / kSampledBlocks,
                 sample);
    }
  }
  return known = Tensor::from_values(body.type(place.slot).dtype, {std::ssize(sample)}, sample);
}

DType Elements::dtype(const Element& element) const {
  return element.place.slot == kNone
             ? trace.values[element.value].dtype
             : replay.body(element.place.op)->type(element.place.slot).dtype;
}

const Node* Elements::node(const Element& element) const {
  if (element.place.slot == kNone) {
    return nullptr;
  }
  const Body& body = *replay.body(element.place.op);
  return body.is_input(element.place.slot) ? nullptr : &body.node(element.place.slot);
}

bool Elements::is(const Element& element, Primitive primitive) const {
  return node(element) != nullptr && node(element)->primitive == primitive;
}

Tensor Elements::arg_tensor(const Element& element, size_t arg) {
  return values(element.place).arg(element.place.slot, arg);
}

std::vector<int64_t> Elements::sources(const Element& element, size_t arg, bool chosen_only) {
  BodyValues& inside = values(element.place);
  const int64_t size = element_count(inside.body().type(element.place.slot).shape);
  const Mask marks = Dependence(inside, element.place.slot, arg, chosen_only)
                         .backward(only(element.position, size));
  std::vector<int64_t> positions;
  for (int64_t i = 0; i < std::ssize(marks); ++i) {
    if (marks[i] != 0) {
      positions.push_back(i);
    }
  }
  return positions;
}

Element Elements::arg(const Element& element, size_t arg, int64_t position) {
  return of(element.place.with_slot(node(element)->args[arg]), position);
}

Element Elements::arg(const Element& element, size_t arg) {
  const Body& body = values(element.place).body();
  const Layout aligned = Layout::row_major(body.type(node(element)->args[arg]).shape)
                             .broadcast_to(body.type(element.place.slot).shape);
  return this->arg(element, arg, aligned.locate(element.position));
}

std::optional<Element> Elements::copied_from(const Element& element) {
  using enum Primitive;
  const Node* copier = node(element);
  if (copier == nullptr) {
    return std::nullopt;
  }
  if (copier->primitive == Convert) {
    return arg(element, 0);
  }
  if (copier->primitive == Select) {
    return arg(element, at(arg(element, 0)) != 0 ? 1 : 2);
  }
  size_t data_args = 0;
  if (copier->primitive == View || copier->primitive == Concat || copier->primitive == Pad) {
    data_args = copier->args.size();
  } else if (copier->primitive == Gather ||
             (copier->primitive == Scatter && copier->combine == Combine::Set)) {
    data_args = copier->first_index();
  }
  for (size_t index = 0; index < data_args; ++index) {
    if (const std::vector<int64_t> from = sources(element, index); !from.empty()) {
      return arg(element, index, from.back());
    }
  }
  return std::nullopt;
}

Element Elements::behind_copies(Element element) {
  while (const std::optional<Element> earlier = copied_from(element)) {
    element = *earlier;
  }
  return element;
}

bool Elements::is_constant(const Element& element) {
  Element source = element;
  while (is(source, Primitive::Convert) || is(source, Primitive::View)) {
    source = arg(source, 0, sources(source, 0).front());
  }
  if (!source.is_leaf()) {
    return is(source, Primitive::Constant);
  }
  const Input* input = input_of(trace, source.value);
  return trace.values[source.value].size == 1 && !is_unwritten(trace, source.value) &&
         (input == nullptr || input->role == InputRole::Constant);
}

double typical_size(const Tensor& tensor) {
  std::vector<double> sizes;
  // An even stride could stay in one column.
  const int64_t stride = (tensor.size() / kSampleSize) | 1;
  for (int64_t i = 0; i < tensor.size(); i += stride) {
    if (const double size = std::abs(tensor.complex_at(i)); size > 0 && std::isfinite(size)) {
      sizes.push_back(size);
    }
  }
  if (sizes.empty()) {
    return 0;
  }
  const auto middle = sizes.begin() + (std::ssize(sizes) - 1) / 2;
  std::ranges::nth_element(sizes, middle);
  return *middle;
}

bool is_unwritten(const Trace& trace, int value) {
  if (trace.is_leaf(value)) {
    return trace.leaves[value].tensor == kNone;
  }
  // Random draws have a body, and a collective is listed.
  const int op = trace.producer(value);
  return trace.site(op).kind == OpKind::Opaque && trace.operands(op).empty() &&
         trace.summary.collective_at(op) == nullptr;
}

int first_reader_of(const Trace& trace, int leaf) {
  for (int op = 0; op < trace.op_count(); ++op) {
    if (std::ranges::count(trace.operands(op), leaf, &View::value) > 0 ||
        std::ranges::count(trace.results(op), leaf, &Result::base) > 0) {
      return op;
    }
  }
  return kNone;
}

}  // namespace nanhunt
