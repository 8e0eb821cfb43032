#include <iomanip>

#include "finding/wording.h"
#include "report/text.h"

namespace nanhunt {
namespace {

constexpr size_t kLabelWidth = 12;

void field(Terminal& out, const std::string& label, const std::string& text) {
  if (!text.empty()) {
    out.put(cat(std::left, std::setw(kLabelWidth), label), Tone::Strong).line(text);
  }
}

std::string op_counts(const TraceOverview& overview) {
  std::vector<std::string> parts;
  for (const auto& [phase, count] : overview.ops_by_phase) {
    parts.push_back(cat(count, " ", name_in(kPhaseNames, phase)));
  }
  return cat(overview.ops.total, parts.empty() ? "" : ": ", listed(parts));
}

// What a person gives away with the file.
void print_contents(Terminal& out, const TraceOverview& overview) {
  for (const TensorGroup& group : overview.stored) {
    field(out, &group == overview.stored.data() ? "stored" : "",
          cat(group.role, ": ", counted(group.count, "tensor"), ", ", in_bytes(group.bytes)));
  }
  field(
      out, "source",
      cat(overview.source_lines == 0 ? "no text"
                                     : "the text of " + counted(overview.source_lines, "line"),
          overview.source_files.empty() ? ""
                                        : "; the file names " + listed(overview.source_files, 3)));
}

void print_tensor(Terminal& out, const std::string& label, const TensorDetail& tensor,
                  bool with_origin) {
  field(out, label, to_string(tensor.type) + (with_origin ? " from " + tensor.origin : ""));
  if (!tensor.counts) {
    field(out, "", "not reached by the replay");
    return;
  }
  std::string summary = to_string(*tensor.counts);
  if (tensor.recorded) {
    summary += " (recorded: " + to_string(*tensor.recorded) + ")";
  }
  if (tensor.range) {
    summary += cat("; from ", number(tensor.range->first), " to ", number(tensor.range->second));
  }
  field(out, "", summary);
  std::string values;
  for (const double value : tensor.first_values) {
    values += (values.empty() ? "" : ", ") + number(value);
  }
  const bool cut = std::ssize(tensor.first_values) < element_count(tensor.type.shape);
  field(out, "", "[" + values + (cut ? ", ...]" : "]"));
  std::vector<std::string> bad;
  bad.reserve(tensor.first_bad.size());
  for (const auto& [element, value] : tensor.first_bad) {
    bad.push_back(number(value) + " at " + to_string(element));
  }
  field(out, "", listed(bad));
}

}  // namespace

void write_text(Terminal& out, const TraceOverview& overview) {
  const Summary& summary = overview.summary;
  field(out, "trace", overview.trace);
  field(out, "step",
        cat(summary.step, ", rank ", summary.rank,
            summary.world_size > 1 ? cat(" of ", summary.world_size) : "",
            summary.run.empty() ? "" : ", run " + summary.run));
  field(out, "framework",
        summary.framework +
            (summary.framework_version.empty() ? "" : " " + summary.framework_version));
  field(out, "device", summary.device + (summary.host.empty() ? "" : " on " + summary.host));
  field(out, "symptom",
        summary.spike     ? "spike: " + describe(*summary.spike)
        : summary.symptom ? summary.symptom->kind + ": " + summary.symptom->name
                          : "none");
  field(out, "raised", overview.raised);
  field(out, "ops", op_counts(overview));
  for (const auto& [name, count] : overview.ops.opaque_by_name) {
    field(out, "opaque", cat(name, " (", count, ")"));
  }
  if (overview.first_bad_op) {
    field(out, "first bad", op_row(*overview.first_bad_op) + "  (may be harmless)");
  }
  print_contents(out, overview);
  for (const NamedTensor& input : overview.inputs) {
    if (input.role == "batch") {
      field(out, "batch", input.name + "  " + to_string(input.type));
    }
  }
  std::vector<std::string> bad;
  for (const NamedTensor& output : overview.outputs) {
    if (output.counts && output.counts->bad() > 0) {
      bad.push_back(output.name);
    }
  }
  field(out, "outputs",
        cat(overview.outputs.size(), bad.empty() ? "" : "; NaN or Inf in ", listed(bad, 4)));
  field(out, "history",
        overview.history_steps == 0 ? "" : counted(overview.history_steps, "earlier step"));
  out.notes(summary.notes);
}

void write_text(Terminal& out, const Reduction& reduction) {
  const TraceOverview& after = reduction.after;
  field(out, "read",
        cat(reduction.before.trace, ": ", counted(reduction.before.ops.total, "op"), ", ",
            in_bytes(reduction.bytes_before)));
  field(out, "wrote",
        cat(after.trace, ": ", counted(after.ops.total, "op"), ", ",
            in_bytes(reduction.bytes_after)));
  std::string fault = reduction.cause;
  if (reduction.op_before && reduction.op_after) {
    fault += cat(" at op ", reduction.op_after->index, ", which was op ",
                 reduction.op_before->index, ": ", op_in_brief(*reduction.op_after));
  }
  field(out, "fault", fault);
  print_contents(out, after);
  std::vector<std::string> names;
  names.reserve(after.inputs.size());
  for (const NamedTensor& input : after.inputs) {
    names.push_back("`" + input.name + "`");
  }
  field(out, "inputs", listed(names));
  field(out, "values",
        reduction.has_real_values
            ? "those of the real step"
            : "from the real step, but with sums shortened or one element repeated");
  field(out, "host", after.summary.host);
  out.notes(reduction.notes);
  if (after.source_lines > 0) {
    out.notes({"--strip drops the source text, the paths and the host's name"});
  }
}

void write_text(Terminal& out, const OpDetail& detail) {
  out.line(cat("op ", detail.op.index, " of ", detail.op_total, " in ", detail.trace, ": ",
               op_in_brief(detail.op)),
           Tone::Strong);
  field(out, "phase", name_in(kPhaseNames, detail.op.phase));
  field(out, "scope", detail.op.scope);
  field(out, "arguments", detail.arguments);
  field(out, "iteration", detail.iteration.empty() ? "" : to_string(detail.iteration));
  field(out, "gradient of", detail.forward ? op_row(*detail.forward) : "");
  field(out, "body",
        detail.kind == "compute" ? listed(detail.primitives, 24) : "none: " + detail.kind);
  for (size_t i = 0; i < detail.operands.size(); ++i) {
    print_tensor(out, cat("operand ", i + 1), detail.operands[i], true);
  }
  for (size_t i = 0; i < detail.results.size(); ++i) {
    print_tensor(out, cat("result ", i + 1), detail.results[i], false);
  }
  for (const Frame& frame : detail.stack) {
    field(out, &frame == detail.stack.data() ? "stack" : "",
          cat(frame.file, ":", frame.line, " in ", frame.function));
    const size_t indent = frame.code.find_first_not_of(" \t");
    field(out, "",
          frame.user && indent != std::string::npos ? "  " + frame.code.substr(indent) : "");
  }
}

}  // namespace nanhunt
