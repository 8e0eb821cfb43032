#include "finding/wording.h"
#include "report/text.h"

namespace nanhunt {
namespace {

constexpr size_t kRowsShown = 10;

template <typename Item, typename Describe>
void print_list(Terminal& out, const std::string& title, const std::vector<Item>& items,
                size_t total, Describe describe) {
  if (items.empty()) {
    return;
  }
  out.line(cat(title, " (", total, "):"), Tone::Strong);
  for (size_t i = 0; i < std::min(items.size(), kRowsShown); ++i) {
    out.line("  " + describe(items[i]));
  }
  if (total > kRowsShown) {
    out.line(cat("  and ", total - kRowsShown, " more"));
  }
}

void print_comparison(Terminal& out, const Comparison& comparison) {
  out.line(cat("compared ", counted(comparison.ops_compared, "op"), " with ", comparison.device,
               comparison.loss ? ", whose loss is " + number(*comparison.loss) : "",
               comparison.differences.empty() ? ": they agree within rounding" : ""));
  print_list(out, "ops that differ", comparison.differences, comparison.difference_total,
             [](const Difference& difference) {
               const OpSummary& op = difference.op;
               return cat("op ", op.index, "  ", op.name,
                          op.location ? "  " + short_location(*op.location) : "", ": ",
                          difference.message);
             });
}

// Gives false if the comparison does not decide the verdict.
bool print_verdict_of_comparison(Terminal& out, const ReplayReport& report) {
  const Comparison& comparison = *report.comparison;
  if (const std::optional<Difference>& fault = comparison.first_fault) {
    out.put("found", Tone::Bad);
    out.line(cat(": the devices differ beyond rounding, first at op ", fault->op.index, ", ",
                 fault->op.name));
    return true;
  }
  if (report.symptom.empty() && !comparison.symptom.empty()) {
    out.put("inconclusive", Tone::Caution);
    out.line(cat(": the step fails only on ", comparison.device, ", where ", comparison.symptom));
    return true;
  }
  return false;
}

}  // namespace

void write_text(Terminal& out, const ReplayReport& report) {
  out.line(cat("replayed ", report.trace, " on ", report.device, ": step ", report.step, ", ",
               counted(report.ops.total, "op"), ", ", report.ops.opaque, " opaque",
               report.loss ? ", loss " + number(*report.loss) : ""));
  print_list(out, "ops that hold NaN or Inf", report.bad_ops, report.bad_op_total, op_row);
  print_list(out, "outputs that hold NaN or Inf", report.bad_outputs, report.bad_outputs.size(),
             [](const OutputSummary& output) {
               return cat(output.name, "  ", to_string(output.type), ", ", to_string(output.counts),
                          output.excused ? "  (excused)" : "");
             });
  print_list(out, "disagreements with the recording", report.disagreements,
             report.disagreement_total, [](const Disagreement& item) { return describe(item); });
  out.notes(report.notes);
  if (report.reproduced() && report.verdict != Verdict::Inconclusive) {
    out.line("the replay agrees with the recording");
  }
  if (report.comparison) {
    print_comparison(out, *report.comparison);
    if (print_verdict_of_comparison(out, report)) {
      return;
    }
  }
  if (report.verdict == Verdict::Found) {
    out.put("found", Tone::Bad)
        .line(": " + report.symptom + "; `nanhunt bisect` finds where it began");
  } else if (report.verdict == Verdict::Inconclusive) {
    out.put("inconclusive", Tone::Caution);
    out.line(report.is_partial ? ": the trace omits tensors that the replay needs; `nanhunt "
                                 "bisect` goes by what it has"
             : report.symptom.empty()
                 ? ": the run failed when recorded, but the replay ends finite"
                 : ": the run was finite when recorded, but the replay is not");
  } else {
    out.put("clean", Tone::Good);
    out.line(report.bad_ops.empty()
                 ? ": every value is finite"
                 : ": none of it is a failure of the loss, a gradient or the state");
  }
}

}  // namespace nanhunt
