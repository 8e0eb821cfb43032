// Values close to the limit of float16 or float8.
#include <algorithm>

#include "audit/traps.h"
#include "graph/chunks.h"

namespace nanhunt::traps {
namespace {

constexpr double kLeastHeadroom = 4;
constexpr double kLargerBatch = 2;

bool has_narrow_range(DType dtype) {
  return is_narrow_float(dtype) && dtype != DType::BFloat16;
}

// How much of its type's range a result uses.
double used_range(const Auditor& auditor, int value) {
  const DType dtype = auditor.trace.values[value].dtype;
  const std::optional<Counts>& counts = auditor.base.counts(value);
  return has_narrow_range(dtype) && counts ? counts->max_abs / info(dtype).largest : 0;
}

// A tensor of 0 and one other number is a mask, however large that number is.
bool looks_like_mask(const Tensor& tensor) {
  std::set<double> seen;
  if (any_value(tensor,
                [&](double value) { return seen.insert(value).second && seen.size() > 2; })) {
    return false;
  }
  return seen.contains(0) || seen == std::set{1.0};
}

// Empty where the tensor is no data, or would itself overflow.
std::optional<Perturbation> scaled(const Auditor& auditor, const View& view, double factor) {
  const DType dtype = auditor.trace.type(view).dtype;
  if (!auditor.varies[view.value] || !is_float(dtype)) {
    return std::nullopt;
  }
  const Tensor tensor = auditor.base.read(view);
  if (looks_like_mask(tensor) ||
      auditor.base.backend().scan(tensor).max_abs * factor > info(dtype).largest) {
    return std::nullopt;
  }
  Perturbation perturbation =
      auditor.perturbation(view.value, tensor.layout, [&](double value) { return value * factor; });
  perturbation.description = cat(auditor.name_of(view.value), " is ", factor, " times as large");
  return perturbation;
}

void add_headroom(const Auditor& auditor, Finding& finding) {
  if (!finding.op || finding.details.contains("headroom")) {
    return;
  }
  for (const Result& result : auditor.trace.results(finding.op->index)) {
    const DTypeInfo& type = info(auditor.trace.type(result.view).dtype);
    if (const double used = used_range(auditor, result.view.value); used > 0) {
      finding.details["headroom"] = 1 / used;
      finding.notes.push_back(cat("as recorded, its result reaches ", number(used * type.largest),
                                  ", and the largest ", type.name, " is ", number(type.largest)));
      return;
    }
  }
}

bool triggers(Auditor& auditor, const Perturbation& perturbation) {
  Finding* finding = auditor.confirm(perturbation, {CauseId::LowPrecisionOverflow});
  if (finding != nullptr) {
    add_headroom(auditor, *finding);
  }
  return finding != nullptr;
}

void try_larger_operands(Auditor& auditor, int op, const View& result) {
  const int64_t bad_before = auditor.base.counts(result.value).value_or(Counts{}).bad();
  for (const double factor : {2.0, kLeastHeadroom}) {
    for (const View& operand : auditor.trace.operands(op)) {
      const std::optional<Perturbation> perturbation = scaled(auditor, operand, factor);
      if (perturbation &&
          auditor.base.backend().scan(auditor.preview(*perturbation).read(result)).bad() >
              bad_before) {
        triggers(auditor, *perturbation);
        return;
      }
    }
  }
}

}  // namespace

void little_headroom(Auditor& auditor) {
  const Trace& trace = auditor.trace;
  // A loss scaler drives the gradients to the limit on purpose, and tests them.
  bool has_scaler = false;
  bool has_narrow_values = false;
  for (int op = 0; op < trace.op_count(); ++op) {
    has_scaler = has_scaler || (trace.site(op).phase > Phase::Forward &&
                                has_node(trace.body(op), Primitive::IsFinite));
    for (const Result& result : trace.results(op)) {
      has_narrow_values = has_narrow_values || has_narrow_range(trace.type(result.view).dtype);
    }
  }
  const auto is_full = [&](const View& view) {
    return used_range(auditor, view.value) * kLeastHeadroom > 1;
  };
  const auto fills_up = [&](int op) {
    return (!has_scaler || trace.site(op).phase <= Phase::Forward) &&
           std::ranges::any_of(trace.results(op), is_full, &Result::view) &&
           std::ranges::none_of(trace.operands(op), is_full);
  };
  for (const int op : auditor.calls(fills_up)) {
    try_larger_operands(auditor, op,
                        std::ranges::find_if(trace.results(op), is_full, &Result::view)->view);
  }

  // A square or an exponential can be far from the limit, and pass it when its input doubles.
  const size_t known = auditor.findings.size();
  for (const Input& input : trace.inputs) {
    if (has_narrow_values && input.role == InputRole::Batch) {
      if (const std::optional<Perturbation> perturbation =
              scaled(auditor, input.view, kLargerBatch)) {
        triggers(auditor, *perturbation);
      }
    }
  }
  if (has_scaler) {
    const auto is_scaled = [](const Finding& finding) { return finding.phase > Phase::Forward; };
    auditor.findings.erase(
        std::remove_if(auditor.findings.begin() + known, auditor.findings.end(), is_scaled),
        auditor.findings.end());
  }
}

}  // namespace nanhunt::traps
