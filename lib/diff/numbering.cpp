#include "diff/numbering.h"

#include <utility>

#include "kernels/run_in_blocks.h"

namespace nanhunt {
namespace {

bool fills(const Layout& layout, int64_t size) {
  return layout.size() == size && layout.is_dense();
}

// The op after the last one of a backward pass.
int start_of_update(const Trace& trace) {
  int start = 0;
  for (int op = 0; op < trace.op_count(); ++op) {
    start = trace.site(op).phase == Phase::Backward ? op + 1 : start;
  }
  return start == 0 ? trace.op_count() : start;
}

// A sum that is 0 in exact arithmetic, like the gradient of a bias before a norm, leaves only its
// rounding. That shows in its being far smaller in float64 than it was recorded.
bool is_rounding_alone(const Result& result, const Counts& wide) {
  constexpr double kLeastShrink = 1e6;
  return result.recorded && wide.bad() == 0 && wide.max_abs > 0 &&
         result.recorded->max_abs > kLeastShrink * wide.max_abs;
}

}  // namespace

Numbering::Numbering(const StepPair& step, Equality equality, Substitution substitution)
    : step_(&step), equality_(equality), substitution_(std::move(substitution)) {
  for (const size_t side : kSides) {
    Side& own = sides_[side];
    own.numbers.resize(step.trace(side).values.size(), kNone);
    own.output_sketches.resize(step.pairing.outputs.size());
    for (size_t output = 0; output < step.pairing.outputs.size(); ++output) {
      own.outputs.emplace(step.pairing.outputs[output].ends[side].value, output);
    }
    count_reads(side);
  }
  count_substituted_reads();
  number_leaves();
}

void Numbering::count_substituted_reads() {
  for (const auto& [value, source] : substitution_.results) {
    ++sides_[kA].reads[source];
  }
}

std::optional<Numbering> Numbering::resumed_with(const Substitution& substitution) const {
  if (!before_update_ || !substitution.leaves.empty()) {
    return std::nullopt;
  }
  const Both<Side>& sides = before_update_->sides_;
  for (const auto& [value, source] : substitution.results) {
    if (sides[kB].numbers[value] != kNone || sides[kA].numbers[source] != kNone) {
      return std::nullopt;
    }
  }
  for (const size_t side : kSides) {
    if (std::ranges::any_of(substitution.bypassed[side],
                            [&](int op) { return op < sides[side].next; })) {
      return std::nullopt;
    }
  }
  Numbering resumed = *before_update_;
  resumed.substitution_ = substitution;
  resumed.count_substituted_reads();
  return resumed;
}

bool Numbering::computes(size_t side, int op) const {
  const Trace& trace = step_->trace(side);
  const auto results = trace.results(op);
  return computes() &&
         std::ranges::any_of(
             results,
             [&](const Result& result) { return step_->matters[side][result.view.value]; }) &&
         !(trace.omits_tensors() && std::ranges::any_of(results, [&](const Result& result) {
             return trace.extents.follows_omission[result.view.value];
           }));
}

void Numbering::count_reads(size_t side) {
  const Trace& trace = step_->trace(side);
  Side& own = sides_[side];
  own.reads.resize(trace.values.size());
  own.is_only_base.resize(trace.values.size(), true);
  for (int op = 0; op < trace.op_count(); ++op) {
    if (computes(side, op)) {
      trace.for_each_read(op, [&](int value) { ++own.reads[value]; });
      for (const View& operand : trace.operands(op)) {
        own.is_only_base[operand.value] = false;
      }
    }
  }
}

std::vector<Numbering::Lookup> Numbering::look_up(size_t side, int op) {
  const Trace& trace = step_->trace(side);
  const std::span<const View> operands = trace.operands(op);
  const std::span<const Result> results = trace.results(op);
  const WideBody* wide = step_->wide_body(side, op);
  const Body* body =
      equality_ == Equality::SameOps || wide == nullptr ? trace.body(op) : &wide->body;

  std::vector<uint64_t> inputs;
  for (const View& operand : operands) {
    const auto slot = static_cast<int>(inputs.size());
    inputs.push_back(mixed(mixed(number(side, operand.value), signature_of(trace.layout(operand))),
                           body == nullptr ? 0 : static_cast<uint64_t>(body->type(slot).dtype)));
  }
  std::vector<uint64_t> outputs;
  if (body != nullptr) {
    outputs = signatures_.of_outputs(*body, inputs);
  } else {
    uint64_t call = std::hash<std::string>{}(trace.site(op).name);
    for (const uint64_t input : inputs) {
      call = mixed(call, input);
    }
    // Nothing says that such an op gives the same twice.
    std::set<int>& alike = sides_[side].stored_calls[call];
    alike.insert(op);
    call = mixed(call, alike.size());
    for (size_t i = 0; i < results.size(); ++i) {
      outputs.push_back(mixed(call, i));
    }
  }

  std::vector<Lookup> found;
  for (size_t i = 0; i < results.size(); ++i) {
    const Layout layout = trace.layout(results[i].view);
    const int base = results[i].base;
    const uint64_t signature =
        mixed(mixed(outputs[i], signature_of(layout)), base == kNone ? kNone : number(side, base));
    found.push_back({signature, table_.find(signature)});
    // A copy or a cast of a whole value is that value.
    const auto copied = std::ranges::find(inputs, outputs[i]);
    if (copied != inputs.end() && base == kNone) {
      const View& source = operands[copied - inputs.begin()];
      if (trace.values[source.value].size == layout.size() &&
          signature_of(trace.layout(source)) == signature_of(layout)) {
        found.back().number = number(side, source.value);
      }
    }
  }
  return found;
}

bool Numbering::advance(size_t side, bool may_compute) {
  const Trace& trace = step_->trace(side);
  Side& own = sides_[side];
  const int op = own.next;
  if (op >= own.end || own.stop) {
    return false;
  }
  const std::span<const Result> results = trace.results(op);
  std::vector<Lookup> found = look_up(side, op);
  std::vector<int> sources;
  for (size_t i = 0; i < results.size(); ++i) {
    const auto source = substitution_.results.find(results[i].view.value);
    if (side == kB && source != substitution_.results.end()) {
      sources.push_back(source->second);
      found[i].number = number(kA, source->second);
      if (found[i].number == kNone) {
        return false;
      }
    } else if (results[i].view.value == substitution_.ones[side]) {
      found[i].number = number_of_one(side);
    }
  }
  if (substitution_.bypassed[side].contains(op)) {
    found[0].number = number(side, trace.operands(op)[0].value);
  }
  const bool is_computed = computes(side, op);
  if (is_computed && std::ranges::any_of(found, [&](const Lookup& result) {
        return result.number == kNone || !table_[result.number].buffer;
      })) {
    if (!may_compute) {
      return false;
    }
    try {
      compute(side, op, found);
    } catch (const KernelFault& fault) {
      own.stop = {op, fault.kind, fault.what()};
      return false;
    }
  }

  for (size_t i = 0; i < results.size(); ++i) {
    if (found[i].number == kNone) {
      found[i].number = table_.add();
      table_.remember(found[i].signature, found[i].number);
    }
    assign(side, results[i].view.value, found[i].number);
  }
  for (const Lookup& result : found) {
    table_.release(result.number);
  }
  for (const int source : sources) {
    finish_read(kA, source);
  }
  if (is_computed) {
    trace.for_each_read(op, [&](int value) { finish_read(side, value); });
  }
  ++own.next;
  return true;
}

std::vector<PatchedBuffer> Numbering::run_op(size_t side, int op) {
  const Trace& trace = step_->trace(side);
  Backend& cpu = step_->cpu();
  const std::span<const Result> results = trace.results(op);
  std::vector<PatchedBuffer> buffers;
  const WideBody* wide = step_->wide_body(side, op);
  if (wide == nullptr) {
    for (const Result& result : results) {
      buffers.emplace_back(trace.stored_as(result.view.value)->tensor);
    }
    return buffers;
  }

  const Body& body = wide->body;
  const std::vector<Tensor> operands = operands_for(cpu, trace, op, body, [&](int value) {
    return table_[number(side, value)].buffer.whole(cpu);
  });
  std::vector<Tensor> destinations;
  for (size_t i = 0; i < results.size(); ++i) {
    const Layout layout = trace.layout(results[i].view);
    const Tensor memory = cpu.allocate(body.type(body.outputs()[i]).dtype, layout.shape);
    destinations.push_back(results[i].base == kNone ? memory.with_layout(layout) : memory);
  }
  const std::vector<Counts> counts = run_in_blocks(cpu, body, operands, destinations);
  for (size_t i = 0; i < results.size(); ++i) {
    const Tensor& made = destinations[i];
    // Without its loss scale, all of a backward pass is smaller than it was recorded.
    if (substitution_.ones[side] == kNone && is_rounding_alone(results[i], counts[i])) {
      std::fill_n(made.memory.get(), made.bytes(), std::byte{});
    }
    buffers.push_back(results[i].base == kNone
                          ? PatchedBuffer(made.with_layout(Layout::row_major({made.size()})))
                          : table_[number(side, results[i].base)].buffer.with(
                                trace.layout(results[i].view), made));
  }
  return buffers;
}

double Numbering::slack_of_constants() const {
  // A few roundings to float32, or what drift does to a value that the program fetched.
  constexpr double kLeast = 2e-6;
  constexpr double kMost = 1e-3;
  return equality_ == Equality::SameButConstants
             ? std::clamp(kDriftAmplification * step_->drift, kLeast, kMost)
             : 0;
}

double Numbering::slack_of(size_t side, int op) const {
  const WideBody* wide = step_->wide_body(side, op);
  if (wide == nullptr) {
    return step_->kernel_tolerance();
  }
  double slack = wide->has_rounded_constant ? slack_of_constants() : 0;
  step_->trace(side).for_each_read(
      op, [&](int value) { slack = std::max(slack, table_[number(side, value)].slack); });
  return slack;
}

void Numbering::compute(size_t side, int op, std::vector<Lookup>& results) {
  const Trace& trace = step_->trace(side);
  Backend& cpu = step_->cpu();
  const double slack = slack_of(side, op);
  std::vector<PatchedBuffer> buffers = run_op(side, op);
  for (size_t i = 0; i < results.size(); ++i) {
    const Result& result = trace.results(op)[i];
    int& found = results[i].number;
    if (found == kNone) {
      const int value = result.view.value;
      if (result.base != kNone && sides_[side].is_only_base[value] &&
          !sides_[side].outputs.contains(value)) {
        found = table_.add();
        table_[found].slack = slack;
      } else {
        const Tensor& whole = buffers[i].whole(cpu);
        found = table_.find_or_add(sketch_of(cpu, whole), side, slack);
        const Layout layout = trace.layout(result.view);
        if (table_[found].first == Both<int>{kNone, kNone} && result.base == kNone &&
            !layout.is_row_major()) {
          table_.group_by(found, sketch_of(cpu, whole.with_layout(layout)));
        }
      }
      table_.remember(results[i].signature, found);
    }
    if (!table_[found].buffer) {
      table_[found].buffer = std::move(buffers[i]);
    }
  }
}

void Numbering::assign(size_t side, int value, int number) {
  sides_[side].numbers[value] = number;
  ValueTable::Entry& entry = table_[number];
  entry.first[side] = entry.first[side] == kNone ? value : entry.first[side];
  entry.uses += sides_[side].reads[value];
  table_[entry.group].group_is_in[side] = true;
  sketch_outputs(side, value);
  if (entry.is_shared()) {
    entry.slack = 0;
  }
}

void Numbering::finish_read(size_t side, int value) {
  --table_[number(side, value)].uses;
  table_.release(number(side, value));
}

void Numbering::sketch_outputs(size_t side, int value) {
  ValueTable::Entry& entry = table_[number(side, value)];
  const auto [first, last] = sides_[side].outputs.equal_range(value);
  for (auto at = first; at != last; ++at) {
    const Layout& layout = step_->pairing.outputs[at->second].ends[side].layout;
    std::optional<Sketch>& sketch = sides_[side].output_sketches[at->second];
    if (entry.sketch && layout.is_row_major() &&
        fills(layout, step_->trace(side).values[value].size)) {
      sketch = entry.sketch;
    } else if (entry.buffer) {
      sketch = sketch_of(step_->cpu(), entry.buffer.whole(step_->cpu()).with_layout(layout));
    }
    new_outputs_.push_back(at->second);
  }
}

// The sides take turns to compute an op. Each then takes all the ops that the other has computed
// for it, so neither gets far ahead.
bool Numbering::advance_to(Both<int> ends, const std::function<bool(size_t)>& is_settled) {
  for (const size_t side : kSides) {
    sides_[side].end = ends[side];
  }
  for (bool has_moved = true; has_moved;) {
    has_moved = false;
    for (const size_t side : kSides) {
      while (advance(side, false)) {
        has_moved = true;
      }
      for (const size_t output : std::exchange(new_outputs_, {})) {
        if (is_settled && is_settled(output)) {
          return false;
        }
      }
      has_moved |= advance(side, true);
    }
    if (const auto& report = step_->sessions[kA]->settings().on_progress; report && computes()) {
      report("comparing", sides_[kA].next, step_->trace(kA).op_count());
    }
  }
  return true;
}

// The update of a large model is slow in float64, and mostly the same ops in both runs.
bool Numbering::finish_without_computing() {
  Numbering trial = *this;
  trial.equality_ = Equality::SameOpsButCasts;
  trial.drop_tensors();
  trial.advance_to({step_->trace(kA).op_count(), step_->trace(kB).op_count()}, {});
  for (size_t output = 0; output < step_->pairing.outputs.size(); ++output) {
    if (trial.agreement(output) == Agreement::Unknown) {
      return false;
    }
  }
  *this = std::move(trial);
  return true;
}

void Numbering::run(const std::function<bool(size_t output)>& is_settled) {
  if (computes()) {
    if (!advance_to({start_of_update(step_->trace(kA)), start_of_update(step_->trace(kB))},
                    is_settled) ||
        finish_without_computing()) {
      return;
    }
    before_update_ = std::make_shared<Numbering>(*this);
  }
  advance_to({step_->trace(kA).op_count(), step_->trace(kB).op_count()}, is_settled);
}

void Numbering::drop_tensors(bool stays_resumable) {
  table_.drop_buffers();
  if (!stays_resumable) {
    before_update_.reset();
  }
}

Agreement Numbering::agreement(size_t output) const {
  const Both<ValueRef>& ends = step_->pairing.outputs[output].ends;
  const Both<int> numbers = {number(kA, ends[kA].value), number(kB, ends[kB].value)};
  if (numbers[kA] == kNone || numbers[kB] == kNone) {
    return Agreement::Unknown;
  }
  if (numbers[kA] == numbers[kB] && ends[kA].layout == ends[kB].layout) {
    return Agreement::Agrees;
  }
  const std::optional<Sketch>& first = sides_[kA].output_sketches[output];
  const std::optional<Sketch>& second = sides_[kB].output_sketches[output];
  if (!first || !second) {
    return Agreement::Unknown;
  }
  const double slack = std::max(table_[numbers[kA]].slack, table_[numbers[kB]].slack);
  return distance(*first, *second) <= kFloat64Tolerance + slack ? Agreement::Agrees
                                                                : Agreement::Differs;
}

bool Numbering::is_shared(size_t side, int value) const {
  return number(side, value) != kNone && table_[group(side, value)].group_is_in[other(side)];
}

int Numbering::counterpart(size_t side, int value, size_t in) const {
  return number(side, value) == kNone ? kNone : table_[number(side, value)].first[in];
}

bool Numbering::is_trivial(size_t side, int value) const {
  const std::optional<Sketch>& sketch = table_[number(side, value)].sketch;
  if (!sketch) {
    return true;
  }
  return !sketch->is_inexact ||
         (sketch->size > 1 ? sketch->is_uniform()
                           : sketch->key() == 0 || table_[number(side, value)].is_shared_roughly);
}

}  // namespace nanhunt
