#include "replay/replay.h"

#include <algorithm>

namespace nanhunt {
namespace {

constexpr int64_t kMostWork = int64_t{1} << 60;
constexpr int64_t kWorkPerOp = 10000;
constexpr int64_t kMultiplyAddsPerElement = 16;

int64_t total_work(const Body& body) {
  int64_t work = kWorkPerOp;
  for (int slot = body.input_count(); slot < body.slot_count(); ++slot) {
    work = std::min(work + work_of(body, slot), kMostWork);
  }
  return work;
}

bool same_elements(const Layout& first, const Layout& second) {
  return first == second || (first.offset == second.offset && first.size() == second.size() &&
                             first.is_dense() && second.is_dense());
}

}  // namespace

bool is_one_pass(const Body* body) {
  return body != nullptr && std::ranges::none_of(body->nodes(), [](const Node& node) {
           return !is_elementwise_or_move(node.primitive) || can_raise(node);
         });
}

int64_t work_of(const Body& body, int slot) {
  const Node& node = body.node(slot);
  const int64_t size = element_count(body.type(slot).shape);
  if (info(node.primitive).family != Family::Product) {
    return size;
  }
  // With sizes mk, kn and mn, the product of all three is the square of mkn.
  auto product = static_cast<double>(size);
  for (const int arg : node.args) {
    product *= static_cast<double>(element_count(body.type(arg).shape));
  }
  return size + static_cast<int64_t>(std::sqrt(product) / kMultiplyAddsPerElement);
}

Replay::Replay(const Trace& trace, Backend& backend, ReplayOptions options)
    : trace_(trace),
      backend_(backend),
      options_(std::move(options)),
      held_(trace.values.size()),
      changed_(trace.values.size()),
      versions_(trace.values.size(), kUnedited),
      counts_(trace.values.size()),
      output_counts_(trace.outputs.size()) {
  for (int output = 0; output < std::ssize(trace.outputs); ++output) {
    outputs_by_value_.emplace(trace.outputs[output].view.value, output);
  }
}

Replay::Replay(Replay& base, WhatIf edits) : Replay(base.trace_, base.backend_, base.options_) {
  base_ = &base;
  edits_ = std::move(edits);
  const int version = ++base.what_if_count_;
  for (const auto& [value, buffer] : edits_.leaves) {
    changed_[value] = true;
    versions_[value] = version;
    hold(value, buffer, false);
    keep(value);
  }
  for (int op = 0; op < trace_.op_count(); ++op) {
    const bool changed = edits_.ops.contains(op) || reads_changed(op);
    for (const Result& result : trace_.results(op)) {
      changed_[result.view.value] = changed;
      versions_[result.view.value] = changed ? version : kUnedited;
    }
  }
}

bool Replay::reads_changed(int op) const {
  bool any = false;
  for_each_read(op, [&](int value) { any = any || changed_[value]; });
  return any;
}

const Body* Replay::body(int op) const {
  const auto edit = edits_.ops.find(op);
  return edit == edits_.ops.end() ? trace_.body(op) : edit->second.body.get();
}

std::optional<Counts> Replay::known_counts(int value) const {
  if (trace_.is_leaf(value)) {
    return std::nullopt;
  }
  const std::optional<Counts>& recorded = trace_.result_of(value).recorded;
  return !has_run_ || (is_pinned(value) && recorded) ? recorded : counts_[value];
}

void Replay::charge(int64_t work) {
  if (options_.work_limit >= 0 && work > options_.work_limit - work_) {
    throw Unavailable("it would take a replay");
  }
  work_ += work;
}

bool Replay::is_available(int value) const {
  if (held_[value].memory || trace_.is_leaf(value) || is_pinned(value)) {
    return true;
  }
  return equals_base(value) && base_->is_available(value);
}

Tensor Replay::stored_tensor(int tensor) {
  if (options_.before_stored_use && !checked_tensors_.contains(tensor)) {
    charge(trace_.tensors[tensor].tensor.size());
    options_.before_stored_use(tensor);
    checked_tensors_.insert(tensor);
  }
  return trace_.tensors[tensor].excerpt ? root().repeated_excerpt(tensor)
                                        : trace_.tensors[tensor].tensor;
}

Tensor Replay::available(int value) {
  const Shape shape = {trace_.values[value].size};
  if (const Held& held = held_[value]; held.memory) {
    return {held.dtype, Layout::row_major(shape), held.memory};
  }
  if (trace_.is_leaf(value)) {
    const Leaf& leaf = trace_.leaves[value];
    if (leaf.tensor != kNone) {
      return stored_tensor(leaf.tensor);
    }
    Tensor blank = Tensor::zeros(leaf.dtype, shape);
    for (int64_t i = 0; options_.poisons_unwritten && is_float(leaf.dtype) && i < leaf.size; ++i) {
      blank.set(i, NAN);
    }
    return blank;
  }
  return is_pinned(value) ? stored_tensor(trace_.stored.at(value)) : base_->available(value);
}

Tensor Replay::for_backend(int value) {
  Tensor tensor = available(value);
  if (device_ != nullptr && !device_->holds(tensor)) {
    tensor = device_->to_device(tensor);
    hold(value, tensor, true);
  }
  return tensor;
}

void Replay::hold(int value, const Tensor& buffer, bool owned) {
  if (!held_[value].kept) {
    held_[value] = {.memory = buffer.memory, .dtype = buffer.dtype, .owned = owned};
  }
}

Tensor Replay::buffer(int value) {
  if (!is_available(value)) {
    if (equals_base(value)) {
      return base_->buffer(value);
    }
    const std::vector<int> ops = with_missing_ancestors({trace_.producer(value)});
    int64_t work = 0;
    for (const int op : ops) {
      work = std::min(work + (body(op) == nullptr ? 0 : total_work(*body(op))), kMostWork);
    }
    charge(work);
    execute(ops, value);
  }
  Tensor tensor = available(value);
  if (device_ == nullptr || !device_->holds(tensor)) {
    return tensor;
  }
  Held& held = held_[value].memory || base_ == nullptr ? held_[value] : base_->held_[value];
  if (!held.host_copy) {
    held.host_copy = device_->to_host(tensor).memory;
  }
  tensor.memory = held.host_copy;
  return tensor;
}

Tensor Replay::converted(Tensor tensor, DType dtype) {
  if (tensor.dtype == dtype) {
    return tensor;
  }
  // A mask that is broadcast over heads and queries stays small.
  const Shape shape = tensor.shape();
  tensor.layout = without_repeats(tensor.layout);
  return backend_.convert(tensor, dtype).broadcast_to(shape);
}

Tensor Replay::operand(int op, int index, const Box* part) {
  const int own_count = trace_.ops[op].operand_count;
  Tensor tensor;
  if (index < own_count) {
    if (!trace_.extent(trace_.operands(op)[index].value).is_whole() &&
        !works_by_element(trace_, op)) {
      throw Omitted();
    }
    tensor = read(trace_.operands(op)[index]);
  } else {
    const ExtraOperand& extra = edits_.ops.at(op).extras[index - own_count];
    tensor = extra.data ? extra.data : read(extra.view);
  }
  if (part != nullptr) {
    tensor.layout = part_of(tensor.layout, *part);
  }
  const Body* code = body(op);
  return code == nullptr ? tensor : converted(std::move(tensor), code->type(index).dtype);
}

std::vector<Tensor> Replay::operands(int op) {
  const int count = body(op) == nullptr ? trace_.ops[op].operand_count : body(op)->input_count();
  std::vector<Tensor> tensors;
  tensors.reserve(count);
  for (int i = 0; i < count; ++i) {
    tensors.push_back(operand(op, i));
  }
  return tensors;
}

std::vector<int> Replay::with_missing_ancestors(const std::vector<int>& ops) const {
  std::vector<bool> listed(trace_.op_count());
  std::vector<int> all = ops;
  for (const int op : ops) {
    listed[op] = true;
  }
  for (size_t next = 0; next < all.size(); ++next) {
    if (trace_.extent_of_op(all[next]).is_empty()) {
      throw Omitted();
    }
    for_each_read(all[next], [&](int value) {
      if (!is_available(value) && !listed[trace_.producer(value)]) {
        listed[trace_.producer(value)] = true;
        all.push_back(trace_.producer(value));
      }
    });
  }
  std::ranges::sort(all);
  return all;
}

Tensor Replay::result_buffer(int op, const Result& result, DType dtype,
                             std::vector<Tensor>& operands) {
  const Shape shape = {trace_.values[result.view.value].size};
  if (result.base == kNone) {
    return backend_.allocate(dtype, shape);
  }
  Tensor base = for_backend(result.base);
  const Held& held = held_[result.base];
  // On a device, an output is looked at only when its batch has ended.
  const bool awaited =
      options_.on_op || (device_ != nullptr && outputs_by_value_.contains(result.base));
  const bool reusable = held.owned && last_use_[result.base] == op && base.dtype == dtype &&
                        trace_.results(op).size() == 1 && !awaited;
  if (!reusable) {
    Tensor copy = backend_.allocate(dtype, shape);
    backend_.copy(converted(base, dtype), copy);
    return copy;
  }
  // Writing in place keeps a loop that fills a large buffer linear.
  for (Tensor& operand : operands) {
    if (operand.memory == base.memory) {
      const Tensor copy = backend_.allocate(operand.dtype, operand.shape());
      backend_.copy(operand, copy);
      operand = copy;
    }
  }
  held_[result.base] = {};
  return base;
}

std::vector<Counts> Replay::take_stored_results(int op) {
  std::vector<Counts> counts;
  for (const Result& result : trace_.results(op)) {
    const Tensor stored = stored_tensor(trace_.stored.at(result.view.value));
    hold(result.view.value, stored, false);
    counts.push_back(backend_.scan(stored.with_layout(trace_.layout(result.view))));
  }
  return counts;
}

Replay::Binding Replay::bind(int op) {
  const Body& code = *body(op);
  const std::span<const View> own = trace_.operands(op);
  const auto through = [&](const View& view) {
    return for_backend(view.value).with_layout(trace_.layout(view));
  };
  Binding binding;
  binding.operands.reserve(code.input_count());
  for (int i = 0; i < code.input_count(); ++i) {
    Tensor tensor;
    if (i < std::ssize(own)) {
      tensor = through(own[i]);
    } else {
      const ExtraOperand& extra = edits_.ops.at(op).extras[i - own.size()];
      tensor = extra.data ? extra.data : through(extra.view);
    }
    binding.operands.push_back(converted(std::move(tensor), code.type(i).dtype));
  }
  const std::span<const Result> results = trace_.results(op);
  for (size_t i = 0; i < results.size(); ++i) {
    const DType dtype = code.type(code.outputs()[i]).dtype;
    binding.destinations.push_back(result_buffer(op, results[i], dtype, binding.operands)
                                       .with_layout(trace_.layout(results[i].view)));
  }
  return binding;
}

void Replay::hold_results(int op, const Binding& binding) {
  const std::span<const Result> results = trace_.results(op);
  for (size_t i = 0; i < results.size(); ++i) {
    if (!is_pinned(results[i].view.value)) {
      hold(results[i].view.value, binding.destinations[i], true);
    }
  }
}

void Replay::note_last_uses(const std::vector<int>& ops) {
  last_use_.resize(trace_.values.size(), kNone);
  for (const int op : ops) {
    for_each_read(op, [&](int value) { last_use_[value] = op; });
  }
}

size_t Replay::execute_batch(std::span<const int> ops, int wanted) {
  const std::span<const int> fused = wanted == kNone ? fusable_start(ops) : ops.first(0);
  const std::vector<Completion> batch = fused.empty() ? run_batch(ops) : run_fused(fused);
  for (size_t i = 0; i < batch.size(); ++i) {
    if (const std::optional<KernelFault>& fault = batch[i].fault) {
      drop_results(ops.subspan(i, batch.size() - i));
      if (wanted != kNone) {
        throw Unavailable(fault->what());
      }
      stop_ = {ops[i], fault->kind, fault->what()};
      return 0;
    }
    if (wanted == kNone) {
      observe(ops[i], batch[i].counts);
    }
    release_dead(ops[i], wanted);
  }
  return batch.size();
}

void Replay::report_progress(size_t done, size_t total) const {
  if (options_.on_progress) {
    options_.on_progress(static_cast<int>(done), static_cast<int>(total));
  }
}

void Replay::execute(const std::vector<int>& ops, int wanted) {
  note_last_uses(ops);
  const LateUses late_uses = wanted == kNone ? plan_recomputing(ops) : LateUses{};
  for (size_t done = 0; done < ops.size();) {
    if (!late_uses.empty()) {
      recompute_operands(ops[done], late_uses);
    }
    const size_t count = execute_batch(std::span(ops).subspan(done), wanted);
    if (count == 0) {
      return;
    }
    done += count;
    report_progress(done, ops.size());
  }
}

void Replay::release_dead(int op, int wanted) {
  for (const Result& result : trace_.results(op)) {
    if (retention_ && result.view.value != wanted) {
      add_to_cache(result.view.value, wanted != kNone);
    }
    released_.push_back(result.view.value);
  }
  if (wanted != kNone && trace_.producer(wanted) == op) {
    add_to_cache(wanted, true);
  }
  for_each_read(op, [&](int value) { released_.push_back(value); });
  for (const int value : released_) {
    if (last_use_[value] <= op) {
      last_use_[value] = kNone;
      if (!held_[value].kept) {
        held_[value] = {};
      }
    }
  }
  released_.clear();
}

bool Replay::has_counts_of_result(const Output& output) const {
  const int value = output.view.value;
  return !trace_.is_leaf(value) && !is_pinned(value) &&
         same_elements(trace_.layout(trace_.result_of(value).view), trace_.layout(output.view));
}

void Replay::observe_outputs(int value) {
  const auto [first, last] = outputs_by_value_.equal_range(value);
  for (auto entry = first; entry != last; ++entry) {
    const Output& output = trace_.outputs[entry->second];
    const Counts counts =
        has_counts_of_result(output)
            ? *counts_[value]
            : backend_.scan(available(value).with_layout(trace_.layout(output.view)));
    output_counts_[entry->second] = counts;
    if (output.role == OutputRole::Loss) {
      keep(value);
    }
    if (retention_) {
      retention_->note_output(output, counts);
    }
    if (options_.on_output) {
      options_.on_output(output, read(output.view));
    }
  }
}

void Replay::observe(int op, const std::vector<Counts>& counts) {
  if (trace_.site(op).kind == OpKind::Fetch) {
    for (const View& operand : trace_.operands(op)) {
      if (!is_inexact(trace_.type(operand).dtype)) {
        const std::vector<double> values = read(operand).values();
        decisions_[op].insert(decisions_[op].end(), values.begin(), values.end());
      }
    }
  }
  for (size_t i = 0; i < trace_.results(op).size(); ++i) {
    const int value = trace_.results(op)[i].view.value;
    counts_[value] = counts[i];
    observe_outputs(value);
  }
  if (options_.on_op) {
    options_.on_op(op);
  }
  if (may_reuse()) {
    compare_results(op);
  }
  if (retention_) {
    retention_->after_op(*this, op);
  }
}

void Replay::run() {
  std::vector<int> ops;
  // If the base stopped at an op, the ops from there on have to run here.
  const int reached = base_ == nullptr ? 0 : base_->stop_ ? base_->stop_->op : trace_.op_count();
  for (int op = 0; op < trace_.op_count(); ++op) {
    if ((op >= reached || edits_.ops.contains(op) || reads_changed(op)) &&
        trace_.extent_of_op(op).is_whole()) {
      ops.push_back(op);
    }
  }
  if (base_ != nullptr) {
    for (int value = 0; value < std::ssize(counts_); ++value) {
      counts_[value] = changed_[value] ? std::nullopt : base_->counts_[value];
    }
    if (retention_) {
      retention_->before_what_if(*base_, *this);
    }
    for (const auto& [value, output] : outputs_by_value_) {
      output_counts_[output] = changed_[value] ? std::nullopt : base_->output_counts_[output];
    }
  }
  for (int leaf = 0; trace_.is_leaf(leaf); ++leaf) {
    if ((base_ == nullptr || changed_[leaf]) && trace_.extent(leaf).is_whole()) {
      observe_outputs(leaf);
    }
  }
  if (may_reuse()) {
    execute_or_reuse(ops);
  } else {
    execute(with_missing_ancestors(ops), kNone);
  }
  has_run_ = true;
}

}  // namespace nanhunt
