#include "report/json.h"

#include "report/diff.h"
#include "report/json_history.h"
#include "report/json_writing.h"
#include "report/sentences.h"

namespace nanhunt {
namespace {

Json encode(double value) {
  return json_number(value);
}
Json encode(const std::string& text) {
  return text;
}
Json encode(int64_t value) {
  return value;
}
Json encode(const Shape& shape) {
  return shape;
}
Json encode(const Counts& counts);
Json encode(const Frame& frame);
Json encode(const OpSummary& op);
Json encode(const OperandSummary& operand);
Json encode(const Related& related);
Json encode(const Members& members);
Json encode(const Origin::Hop& hop);
Json encode(const Origin& origin);
Json encode(const Spike& spike);
Json encode(const Fix& fix);
Json encode(const Finding& finding);
Json encode(const Warning& warning);
Json encode(const OutputSummary& output);
Json encode(const Disagreement& disagreement);
Json encode(const Difference& difference);
Json encode(const Comparison& comparison);
Json encode(const TensorGroup& group);
Json encode(const NamedTensor& tensor);
Json encode(const TensorDetail& tensor);

template <typename T>
Json encode(const std::optional<T>& value) {
  return value ? encode(*value) : Json();
}

template <typename T>
Json encode(const std::vector<T>& items) {
  Json list = Json::array();
  for (const T& item : items) {
    list.push_back(encode(item));
  }
  return list;
}

Json outcome(const Proof& proof) {
  return proof.holds ? Json(*proof.holds) : Json();
}

Json joined(Json first, const Json& second) {
  first.update(second);
  return first;
}

Json type_fields(const std::optional<TensorType>& type) {
  return {{"dtype", type ? Json(info(type->dtype).name) : Json()},
          {"shape", type ? Json(type->shape) : Json()}};
}

Json encode(const Counts& counts) {
  return {{"nan", counts.nan}, {"posinf", counts.posinf}, {"neginf", counts.neginf}};
}

Json encode(const Frame& frame) {
  const size_t indent = std::min(frame.code.find_first_not_of(" \t"), frame.code.size());
  return {{"file", frame.file},
          {"line", frame.line},
          {"function", frame.function},
          {"code", frame.code.substr(indent)},
          {"user", frame.user}};
}

Json library_of(const std::optional<Frame>& frame) {
  return frame && frame->library ? encode(*frame->library) : Json();
}

Json encode(const Members& members) {
  return {{"kind", name_in(kMapKindNames, members.kind)}, {"indexes", members.indexes}};
}

Json encode(const OpSummary& op) {
  Json json =
      joined({{"index", op.index}, {"name", op.name}, {"scope", op.scope}}, type_fields(op.type));
  json.update(encode(op.counts));
  json.update({{"label", or_null(op.label)},
               {"phase", name_in(kPhaseNames, op.phase)},
               {"file", op.location ? Json(op.location->file) : Json()},
               {"line", op.location ? Json(op.location->line) : Json()}});
  return json;
}

Json encode(const OperandSummary& operand) {
  return joined({{"name", or_null(operand.name)}, {"value", encode(operand.value)}},
                type_fields(operand.type));
}

Json encode(const Related& related) {
  return joined({{"role", related.role},
                 {"label", related.label},
                 {"library_location", library_of(related.frame)}},
                encode(related.frame));
}

Json encode(const Origin::Hop& hop) {
  return {{"op", encode(hop.op)}, {"value", encode(hop.value)}};
}

Json encode(const Origin& origin) {
  return {{"kind", name_in(kOriginKindNames, origin.kind)},
          {"name", origin.name},
          {"value", encode(origin.value)},
          {"label", origin.label},
          {"location", encode(origin.location)},
          {"library_location", library_of(origin.location)},
          {"step", encode(origin.step)},
          {"confirmed", outcome(origin.confirmed)},
          {"reason", or_null(origin.confirmed.reason)},
          {"path", encode(origin.path)}};
}

Json encode(const Spike& spike) {
  return {{"measure", spike.measure},
          {"shape", spike.is_climb ? "climb" : "jump"},
          {"value", encode(spike.value)},
          {"usual", encode(spike.usual)},
          {"since", spike.since}};
}

Json encode(const Fix& fix) {
  return {{"summary", fix.summary},
          {"verified", outcome(fix.verified)},
          {"reason", or_null(fix.verified.reason)},
          {"effect", or_null(fix.effect)},
          {"location", encode(fix.location)},
          {"patch", or_null(fix.patch)}};
}

Json encode(const Finding& finding) {
  Json details = Json::object();
  for (const auto& [name, detail] : finding.details) {
    details[name] = std::visit([](const auto& value) { return encode(value); }, detail);
  }
  std::vector<Frame> stack = finding.stack;
  for (Frame& frame : stack) {
    if (!is_excerpt(frame, finding)) {
      frame.code.clear();
    }
  }
  const std::optional<Samples>& samples = finding.samples;
  return {{"cause", finding.cause},
          {"message", finding.headline},
          {"label", finding.label},
          {"trace", finding.trace},
          {"phase", name_in(kPhaseNames, finding.phase)},
          {"step", finding.step},
          {"iteration", finding.iteration},
          {"members", encode(finding.members)},
          {"rank", finding.rank},
          {"handled", finding.handled},
          {"spike", encode(finding.spike)},
          {"op", encode(finding.op)},
          {"gradient_of", or_null(finding.gradient_of)},
          {"tensor", or_null(finding.tensor)},
          {"element", encode(finding.element)},
          {"operands", encode(finding.operands)},
          {"location", encode(finding.location)},
          {"library_location", library_of(finding.location)},
          {"origin", encode(finding.origin)},
          {"stack", encode(stack)},
          {"related", encode(finding.related)},
          {"samples", samples ? encode(samples->places) : Json()},
          {"sample_ids", samples && !samples->ids.empty() ? encode(samples->ids) : Json()},
          {"samples_guessed", samples && !samples->guessed_from.empty()},
          {"samples_verified", outcome({finding.samples_verified, ""})},
          {"symptom", finding.symptom},
          {"path", encode(finding.path)},
          {"notes", finding.notes},
          {"limits", finding.limits},
          {"details", details},
          {"confirmed", outcome(finding.confirmed)},
          {"reason", or_null(finding.confirmed.reason)},
          {"fix", encode(finding.fix)},
          {"stopgap", encode(finding.stopgap)},
          {"advice", finding.advice},
          {"trigger", or_null(finding.trigger)},
          {"fingerprint", finding.fingerprint}};
}

Json encode(const RankRoles& roles) {
  return {{"total", roles.total},
          {"born", roles.born},
          {"received", roles.received},
          {"missing", roles.missing}};
}

Json encode(const Warning& warning) {
  std::optional<Frame> location = warning.op ? warning.op->location : std::nullopt;
  if (location) {
    location->code.clear();
  }
  return {{"cause", warning.cause},
          {"message", warning.message},
          {"op", encode(warning.op)},
          {"location", encode(location)},
          {"step", encode(warning.step)}};
}

Json encode(const RunSummary& run) {
  return {{"id", run.id}, {"log", run.log}, {"checked", run.checked}, {"complete", run.complete}};
}

Json encode(const OutputSummary& output) {
  const Json names = {{"name", output.name}, {"role", output.role}, {"excused", output.excused}};
  return joined(joined(names, type_fields(output.type)), encode(output.counts));
}

Json encode(const Disagreement& disagreement) {
  return {{"subject", disagreement.subject},
          {"recorded", disagreement.recorded},
          {"replayed", disagreement.replayed},
          {"op", encode(disagreement.op)}};
}

Json encode(const Difference& difference) {
  return {{"op", encode(difference.op)},
          {"kind", difference.in_class ? "class" : "value"},
          {"reason", name_in(kMismatchKindNames, difference.reason)},
          {"suspect", or_null(difference.suspect)},
          {"message", difference.message}};
}

Json encode(const Comparison& comparison) {
  return {{"device", comparison.device},
          {"agree", comparison.difference_total == 0},
          {"loss", encode(comparison.loss)},
          {"symptom", or_null(comparison.symptom)},
          {"ops_compared", comparison.ops_compared},
          {"difference_count", comparison.difference_total},
          {"differences", encode(comparison.differences)}};
}

Json encode(const TensorGroup& group) {
  return {{"role", group.role}, {"count", group.count}, {"bytes", group.bytes}};
}

Json encode(const NamedTensor& tensor) {
  return joined({{"name", tensor.name}, {"role", tensor.role}, {"recorded", encode(tensor.counts)}},
                type_fields(tensor.type));
}

Json encode(const TensorDetail& tensor) {
  Json bad = Json::array();
  for (const auto& [element, value] : tensor.first_bad) {
    bad.push_back({{"element", element}, {"value", encode(value)}});
  }
  return joined(type_fields(tensor.type),
                {{"origin", tensor.origin},
                 {"counts", encode(tensor.counts)},
                 {"recorded", encode(tensor.recorded)},
                 {"min", tensor.range ? encode(tensor.range->first) : Json()},
                 {"max", tensor.range ? encode(tensor.range->second) : Json()},
                 {"first_values", encode(tensor.first_values)},
                 {"first_bad", bad}});
}

Json tally_fields(const OpTally& tally) {
  Json names = Json::array();
  for (const auto& [name, count] : tally.opaque_by_name) {
    names.push_back({{"name", name}, {"count", count}});
  }
  return {{"ops", {{"total", tally.total}, {"opaque", tally.opaque}}}, {"opaque_ops", names}};
}

Json source_fields(const TraceOverview& overview) {
  return {{"files", overview.source_files}, {"lines", overview.source_lines}};
}

Json side_fields(const TraceOverview& overview, int64_t bytes, const std::optional<OpSummary>& op) {
  return {
      {"trace", overview.trace}, {"ops", overview.ops.total}, {"bytes", bytes}, {"op", encode(op)}};
}

Json side_json(const DifferenceSide& side) {
  const std::optional<Frame> location = side.op ? side.op->location : std::nullopt;
  return {{"location", encode(location)},
          {"library_location", library_of(location)},
          {"scope", side.op ? side.op->scope : ""},
          {"op", encode(side.op)},
          {"input", or_null(side.input)},
          {"value", encode(side.value)},
          {"label", side.label}};
}

Json first_json(const FirstDifference& first) {
  return {{"kind", name_in(kDifferenceKindNames, first.kind)},
          {"name", first.name},
          {"headline", first.headline},
          {"a", side_json(first.sides[kA])},
          {"b", side_json(first.sides[kB])},
          {"element", encode(first.element)},
          {"confirmed", outcome(first.confirmed)},
          {"reason", first.confirmed.reason},
          {"notes", first.notes}};
}

Json diff_json(const RunDiff& diff) {
  Json steps = Json::array();
  for (const ComparedStep& step : diff.steps) {
    steps.push_back({{"step", step.step},
                     {"verdict", name_in(kDiffVerdictNames, step.verdict)},
                     {"drift", encode(step.drift)}});
  }
  const bool ends_at_step =
      !diff.steps.empty() && diff.steps.back().verdict >= DiffVerdict::Different;
  return {{"verdict", name_in(kDiffVerdictNames, diff.verdict)},
          {"message", conclusion_of(diff)},
          {"step", ends_at_step ? Json(diff.steps.back().step) : Json()},
          {"rank", diff.rank},
          {"first", diff.first ? first_json(*diff.first) : Json()},
          {"traces", {{"a", or_null(diff.traces[kA])}, {"b", or_null(diff.traces[kB])}}},
          {"steps", steps},
          {"notes", diff.notes}};
}

void print(std::ostream& out, const Json& fields) {
  out << dump_json(joined({{"report_version", kReportVersion}}, fields), 2) << '\n';
}

}  // namespace

void write_json(std::ostream& out, const RunDiff& diff) {
  print(out, diff_json(diff));
}

void write_json(std::ostream& out, const Report& report) {
  print(out,
        joined({{"verdict", name_in(kVerdictNames, report.verdict)},
                {"message", conclusion_of(report)},
                {"run", report.run ? encode(*report.run) : Json()},
                {"trace", or_null(report.trace)},
                {"step", report.step},
                {"last_clean_step", encode(report.last_clean_step)},
                {"traces", {{"found", report.traces_found}, {"replayed", report.traces_replayed}}},
                {"ranks", report.ranks ? encode(*report.ranks) : Json()},
                {"findings", encode(report.findings)},
                {"history", report.history ? lead_up_json(*report.history) : Json()},
                {"accepted", encode(report.accepted)},
                {"warnings", encode(report.warnings)},
                {"notes", report.notes}},
               tally_fields(report.ops)));
}

void write_json(std::ostream& out, const ReplayReport& report) {
  print(out, joined({{"verdict", name_in(kVerdictNames, report.verdict)},
                     {"reproduced", report.reproduced()},
                     {"trace", report.trace},
                     {"step", report.step},
                     {"device", report.device},
                     {"loss", encode(report.loss)},
                     {"symptom", or_null(report.symptom)},
                     {"nonfinite_op_count", report.bad_op_total},
                     {"nonfinite_ops", encode(report.bad_ops)},
                     {"nonfinite_outputs", encode(report.bad_outputs)},
                     {"disagreements", encode(report.disagreements)},
                     {"host_ops", report.host_ops},
                     {"comparison", encode(report.comparison)},
                     {"notes", report.notes}},
                    tally_fields(report.ops)));
}

void write_json(std::ostream& out, const TraceOverview& overview) {
  const Summary& summary = overview.summary;
  Json phases = Json::object();
  for (const auto& [phase, count] : overview.ops_by_phase) {
    phases[name_in(kPhaseNames, phase)] = count;
  }
  Json symptom;
  if (summary.symptom) {
    symptom = {{"kind", summary.symptom->kind}, {"name", summary.symptom->name}};
  }
  print(out, joined({{"trace", overview.trace},
                     {"format", kTraceFormat},
                     {"run", summary.run},
                     {"step", summary.step},
                     {"rank", summary.rank},
                     {"world_size", summary.world_size},
                     {"framework", summary.framework},
                     {"framework_version", summary.framework_version},
                     {"device", summary.device},
                     {"host", summary.host},
                     {"symptom", symptom},
                     {"handled", summary.handled},
                     {"raised", or_null(overview.raised)},
                     {"first_bad_op", encode(overview.first_bad_op)},
                     {"phases", phases},
                     {"stored", encode(overview.stored)},
                     {"inputs", encode(overview.inputs)},
                     {"outputs", encode(overview.outputs)},
                     {"history_steps", overview.history_steps},
                     {"source", source_fields(overview)},
                     {"notes", summary.notes}},
                    tally_fields(overview.ops)));
}

void write_json(std::ostream& out, const OpDetail& detail) {
  // As in the text, a library's lines are left out.
  std::vector<Frame> stack = detail.stack;
  for (Frame& frame : stack) {
    if (!frame.user) {
      frame.code.clear();
    }
  }
  print(out, {{"trace", detail.trace},
              {"op", encode(detail.op)},
              {"kind", detail.kind},
              {"arguments", detail.arguments},
              {"iteration", detail.iteration},
              {"forward", encode(detail.forward)},
              {"location", encode(detail.op.location)},
              {"stack", encode(stack)},
              {"operands", encode(detail.operands)},
              {"results", encode(detail.results)},
              {"primitives", detail.primitives}});
}

void write_json(std::ostream& out, const OpList& list) {
  print(out, {{"trace", list.trace},
              {"total", list.op_total},
              {"replayed", list.replayed},
              {"matches", encode(list.ops)}});
}

void write_json(std::ostream& out, const ScopeList& list) {
  Json scopes = Json::array();
  for (const ScopeCount& row : list.scopes) {
    scopes.push_back({{"scope", row.scope}, {"ops", row.ops}, {"nonfinite_ops", row.bad_ops}});
  }
  print(out, {{"trace", list.trace}, {"scopes", scopes}});
}

void write_json(std::ostream& out, const TensorValues& tensor) {
  Json values = Json::array();
  for (const std::complex<double> value : tensor.values) {
    const bool has_parts = is_complex(tensor.detail.type.dtype);
    values.push_back(has_parts ? encode(std::vector{value.real(), value.imag()})
                               : encode(value.real()));
  }
  print(out, {{"trace", tensor.trace},
              {"name", tensor.name},
              {"tensor", encode(tensor.detail)},
              {"values", values},
              {"saved", or_null(tensor.saved)}});
}

void write_json(std::ostream& out, const Reduction& reduction) {
  const TraceOverview& after = reduction.after;
  print(out,
        {{"cause", or_null(reduction.cause)},
         {"before", side_fields(reduction.before, reduction.bytes_before, reduction.op_before)},
         {"after", side_fields(after, reduction.bytes_after, reduction.op_after)},
         {"real_values", reduction.has_real_values},
         {"inputs", encode(after.inputs)},
         {"source", source_fields(after)},
         {"notes", reduction.notes}});
}

void write_json(std::ostream& out, const CausePages& pages) {
  Json causes = Json::array();
  for (const CausePage& page : pages.pages) {
    causes.push_back({{"id", page.id}, {"summary", page.summary}, {"page", page.text}});
  }
  print(out, {{"causes", causes}});
}

}  // namespace nanhunt
