// A checkpoint's tensors, as text and as JSON.
#include <iomanip>

#include "finding/wording.h"
#include "report/json.h"
#include "report/json_writing.h"
#include "report/text.h"

namespace nanhunt {
namespace {

constexpr size_t kLargestShown = 10;

using TensorScans = std::vector<const TensorScan*>;

template <typename Wanted>
TensorScans tensors_with(const CheckpointScan& scan, const Wanted& is_wanted) {
  TensorScans tensors;
  for (const TensorScan& tensor : scan.tensors) {
    if (is_wanted(tensor)) {
      tensors.push_back(&tensor);
    }
  }
  return tensors;
}

// What both formats say of the whole.
struct CheckpointSummary {
  TensorScans bad;
  TensorScans overflowing;
  TensorScans largest;  // Integers are indexes, counters or packed bits, so they are left out.
  int64_t elements = 0;
  std::string message;

  explicit CheckpointSummary(const CheckpointScan& scan)
      : bad(tensors_with(scan, [](const auto& tensor) { return tensor.counts.bad() > 0; })),
        overflowing(
            tensors_with(scan, [](const auto& tensor) { return tensor.float16_overflows > 0; })),
        largest(tensors_with(scan, [](const auto& tensor) {
          return tensor.is_inexact && tensor.counts.max_abs >= 0;
        })) {
    std::ranges::stable_sort(largest, std::greater(),
                             [](const TensorScan* tensor) { return tensor->counts.max_abs; });
    largest.resize(std::min(largest.size(), kLargestShown));
    for (const TensorScan& tensor : scan.tensors) {
      elements += element_count(tensor.shape);
    }
    const std::string all = counted(std::ssize(scan.tensors), "tensor");
    message = cat(bad.empty() ? "no NaN or Inf in " : cat("NaN or Inf in ", bad.size(), " of "),
                  all, "; ", overflowing.empty() ? "none" : cat(overflowing.size()),
                  " would overflow in float16");
  }
};

std::string types_in(const CheckpointScan& scan) {
  std::map<std::string_view, int64_t> counts;
  for (const TensorScan& tensor : scan.tensors) {
    ++counts[tensor.dtype];
  }
  std::vector<std::string> parts;
  parts.reserve(counts.size());
  for (const auto& [dtype, count] : counts) {
    parts.push_back(cat(count, " ", dtype));
  }
  return parts.empty() ? "" : " (" + listed(parts, parts.size()) + ")";
}

std::string bad_elements_of(const TensorScan& tensor) {
  return cat(to_string(tensor.counts), " of ", element_count(tensor.shape),
             tensor.shape.empty()
                 ? ""
                 : ", first at " + to_string(unravel(tensor.first_bad.value_or(0), tensor.shape)));
}

std::string overflows_of(const TensorScan& tensor) {
  return cat(tensor.float16_overflows, " of ", element_count(tensor.shape), ", up to ",
             number(tensor.counts.max_abs));
}

std::string magnitude_of(const TensorScan& tensor) {
  return number(tensor.counts.max_abs);
}

// The figures come first, where no name can push them aside or pass for them.
void list_tensors(Terminal& out, const CheckpointScan& scan, const std::string& title, Tone tone,
                  const TensorScans& tensors, std::string (*figures_of)(const TensorScan&)) {
  if (tensors.empty()) {
    return;
  }
  size_t width = 0;
  for (const TensorScan* tensor : tensors) {
    width = std::max(width, figures_of(*tensor).size());
  }
  out.line();
  out.line(title, tone);
  for (const TensorScan* tensor : tensors) {
    out.line(cat("  ", std::left, std::setw(static_cast<int>(width)), figures_of(*tensor), "  ",
                 tensor->name, "  ", tensor->dtype, to_string(tensor->shape),
                 scan.files.size() > 1 ? "  in " + scan.files[tensor->file] : ""));
  }
}

Json tensor_fields(const CheckpointScan& scan, const TensorScan& tensor) {
  const Counts& counts = tensor.counts;
  return {{"name", tensor.name},
          {"file", scan.files[tensor.file]},
          {"dtype", tensor.dtype},
          {"shape", tensor.shape},
          {"nan", counts.nan},
          {"posinf", counts.posinf},
          {"neginf", counts.neginf},
          {"first_bad", tensor.first_bad ? Json(unravel(*tensor.first_bad, tensor.shape)) : Json()},
          {"float16_overflows", tensor.float16_overflows},
          {"max_abs", counts.max_abs < 0 ? Json() : json_number(counts.max_abs)}};
}

}  // namespace

void write_text(Terminal& out, const CheckpointScan& scan) {
  const CheckpointSummary summary(scan);
  out.put(scan.path, Tone::Strong)
      .line(cat(": ", counted(std::ssize(scan.tensors), "tensor"), types_in(scan), ", ",
                counted(summary.elements, "element"), ", ", in_bytes(scan.bytes), " in ",
                counted(std::ssize(scan.files), "file")));
  list_tensors(out, scan, "NaN or Inf", Tone::Bad, summary.bad, bad_elements_of);
  list_tensors(out, scan, "would overflow in float16", Tone::Caution, summary.overflowing,
               overflows_of);
  list_tensors(out, scan, "largest finite magnitudes", Tone::Strong, summary.largest, magnitude_of);
  out.line();
  out.notes(scan.notes);
  out.line(summary.message, summary.bad.empty() ? Tone::Good : Tone::Bad);
}

void write_json(std::ostream& out, const CheckpointScan& scan) {
  const CheckpointSummary summary(scan);
  const Json fields = {{"report_version", kReportVersion},
                       {"verdict", name_in(kVerdictNames, scan.verdict())},
                       {"message", summary.message},
                       {"checkpoint", scan.path},
                       {"files", scan.files},
                       {"bytes", scan.bytes},
                       {"elements", summary.elements},
                       {"nonfinite_tensor_count", summary.bad.size()},
                       {"float16_overflow_tensor_count", summary.overflowing.size()},
                       {"notes", scan.notes}};
  // A model may have 100,000 tensors, so they are written one by one.
  out << "{\n";
  for (const auto& [key, value] : fields.items()) {
    out << "  \"" << key << "\": " << dump_json(value, -1) << ",\n";
  }
  out << "  \"tensors\": [";
  const char* separator = "\n    ";
  for (const TensorScan& tensor : scan.tensors) {
    out << std::exchange(separator, ",\n    ") << dump_json(tensor_fields(scan, tensor), -1);
  }
  out << "\n  ]\n}\n";
}

}  // namespace nanhunt
