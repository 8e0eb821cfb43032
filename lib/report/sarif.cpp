#include <iomanip>

#include "finding/wording.h"
#include "report/fingerprint.h"
#include "report/formats.h"
#include "report/json_writing.h"
#include "report/patch.h"
#include "report/sentences.h"

namespace nanhunt {
namespace {

constexpr const char* kSchema =
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json";
constexpr size_t kMostFlowSteps = 100;

// Even in plain text, SARIF reads [a](b) as a link and {0} as a placeholder.
Json message_of(const std::vector<std::string>& lines) {
  std::string text;
  for (const std::string& line : lines) {
    text += (text.empty() ? "" : "\n") + replace_all(printable(line), "](", "] (");
  }
  return {{"text", replace_all(replace_all(text, "{", "{{"), "}", "}}")}};
}

std::string percent_encoded(std::string_view path) {
  constexpr std::string_view kUnreserved = "/-._~";
  std::string uri;
  for (const char letter : path) {
    const auto byte = static_cast<unsigned char>(letter);
    if ((byte < 0x80 && std::isalnum(byte) != 0) || kUnreserved.find(letter) != std::string::npos) {
      uri += letter;
    } else {
      uri += cat('%', std::uppercase, std::hex, std::setw(2), std::setfill('0'), int{byte});
    }
  }
  return uri;
}

class SarifRun {
 public:
  SarifRun(const Report& report, const ReportContext& context)
      : report_(report), context_(context) {}

  Json json() {
    Json results = Json::array();
    for (const Finding& finding : report_.findings) {
      results.push_back(result_of(finding));
    }
    for (const Warning& warning : report_.warnings) {
      if (warning.step) {
        continue;  // It has no place in the source, so it is a notification.
      }
      const OpSummary op = warning.op.value_or(OpSummary{});
      results.push_back(result_of(warning.cause, "warning", {warning.message}, op.location, false,
                                  fingerprint_of(warning.cause, op.name, op.location)));
    }
    const Json driver = {{"name", "nanhunt"}, {"version", context_.version}, {"rules", rules_}};
    return {{"tool", {{"driver", driver}}},
            {"automationDetails", {{"id", replace_all(job_of(report_), " ", "/") + "/"}}},
            {"invocations", Json::array({invocation()})},
            {"columnKind", "unicodeCodePoints"},
            {"results", results},
            {"properties", {{"verdict", verdict_of(report_)}}}};
  }

 private:
  // An inconclusive run has no results, and must not pass for a clean one.
  Json invocation() const {
    const bool inconclusive = report_.verdict == Verdict::Inconclusive;
    Json notifications = Json::array();
    notifications.push_back({{"level", inconclusive ? "error" : "note"},
                             {"message", message_of({conclusion_of(report_)})}});
    for (const Warning& warning : report_.warnings) {
      if (warning.step) {
        notifications.push_back({{"level", "warning"}, {"message", message_of({warning.message})}});
      }
    }
    for (const std::string& note : report_.notes) {
      notifications.push_back({{"level", "note"}, {"message", message_of({note})}});
    }
    return {{"executionSuccessful", !inconclusive}, {"toolExecutionNotifications", notifications}};
  }

  size_t rule_index(const std::string& cause) {
    const auto [entry, is_new] = rule_indexes_.emplace(cause, rules_.size());
    if (is_new) {
      const CausePage page = context_.page_for(cause);
      rules_.push_back({{"id", cause},
                        {"shortDescription", {{"text", page.summary}}},
                        {"fullDescription", {{"text", page.summary}}},
                        {"help", {{"text", page.text}, {"markdown", page.text}}}});
    }
    return entry->second;
  }

  Json artifact_of(const Frame& frame) const {
    if (const std::optional<std::string> file = context_.sources.relative(frame)) {
      return {{"uri", percent_encoded(*file)}, {"uriBaseId", "%SRCROOT%"}};
    }
    return {{"uri", (frame.file.starts_with('/') ? "file://" : "") + percent_encoded(frame.file)}};
  }

  Json fix_of(const Fix& fix) const {
    std::map<std::string, Json> by_file;
    for (const SourceEdit& edit : fix.edits) {
      const Replacement replacement = replacement_of(edit);
      Json& change = by_file[edit.frame.file];
      change["artifactLocation"] = artifact_of(edit.frame);
      change["replacements"].push_back({{"deletedRegion",
                                         {{"startLine", replacement.line},
                                          {"startColumn", replacement.column},
                                          {"endLine", replacement.end_line},
                                          {"endColumn", replacement.end_column}}},
                                        {"insertedContent", {{"text", replacement.text}}}});
    }
    Json json = {{"description", message_of({fix.summary})}};
    for (const auto& [file, change] : by_file) {
      json["artifactChanges"].push_back(change);
    }
    return json;
  }

  Json location_of(const Frame& frame, bool with_code, const std::string& label = "") const {
    const Json artifact = artifact_of(frame);
    Json region = {{"startLine", std::max<int64_t>(frame.line, 1)}};
    if (frame.end > 0) {
      region["startColumn"] = count_characters(frame.code.substr(0, frame.begin)) + 1;
      region["endColumn"] = count_characters(frame.code.substr(0, frame.end)) + 1;
    }
    Json location = {{"physicalLocation", {{"artifactLocation", artifact}, {"region", region}}}};
    if (with_code && !frame.code.empty()) {
      location["physicalLocation"]["contextRegion"] = {{"startLine", region["startLine"]},
                                                       {"snippet", {{"text", frame.code}}}};
    }
    if (!label.empty()) {
      location["message"] = message_of({label});
    }
    return location;
  }

  Json result_of(const std::string& cause, const char* level, const std::vector<std::string>& lines,
                 const std::optional<Frame>& frame, bool with_code,
                 const std::string& fingerprint) {
    // Code scanners drop a result that has no place.
    Frame trace_file;
    trace_file.file = report_.trace;
    return {{"ruleId", cause},
            {"ruleIndex", rule_index(cause)},
            {"level", level},
            {"message", message_of(lines)},
            {"locations", Json::array({location_of(frame.value_or(trace_file), with_code)})},
            {"partialFingerprints", {{"nanhunt/v1", fingerprint}}}};
  }

  Json flow_of(const Finding& finding) const {
    Json steps = Json::array();
    for (const OpSummary& op : finding.path) {
      if (op.location && steps.size() < kMostFlowSteps) {
        const std::string label =
            cat(op.name, " (", name_in(kPhaseNames, op.phase), "): ", to_string(op.counts));
        steps.push_back(
            {{"location", location_of(*op.location, is_excerpt(*op.location, finding), label)}});
      }
    }
    return steps;
  }

  Json result_of(const Finding& finding) {
    Json result =
        result_of(finding.cause, level_of(finding), message_lines(finding, context_.sources),
                  finding.location, true, finding.fingerprint);
    const auto relate = [&](const Frame& frame, const std::string& label) {
      Json related = location_of(frame, true, label);
      related["id"] = result["relatedLocations"].size();
      result["relatedLocations"].push_back(related);
    };
    for (const Related& related : finding.related) {
      relate(related.frame, related.label);
    }
    if (finding.origin && finding.origin->location) {
      relate(*finding.origin->location, "origin: " + finding.origin->label);
    }
    if (!finding.fix.edits.empty()) {
      result["fixes"].push_back(fix_of(finding.fix));
    }
    if (const Json steps = flow_of(finding); steps.size() > 1) {
      const Json thread = {{"locations", steps}};
      result["codeFlows"].push_back({{"threadFlows", Json::array({thread})}});
    }
    result["properties"] = {{"trace", finding.trace},
                            {"step", finding.step},
                            {"rank", finding.rank},
                            {"handled", finding.handled},
                            {"phase", name_in(kPhaseNames, finding.phase)}};
    // A tool would offer to apply whatever stands among the fixes.
    if (finding.stopgap) {
      result["properties"]["stopgap"] = finding.stopgap->summary;
    }
    return result;
  }

  const Report& report_;
  const ReportContext& context_;
  Json rules_ = Json::array();
  std::map<std::string, size_t> rule_indexes_;
};

}  // namespace

void write_sarif(std::ostream& out, const Report& report, const ReportContext& context) {
  const Json log = {{"$schema", kSchema},
                    {"version", "2.1.0"},
                    {"runs", Json::array({SarifRun(report, context).json()})}};
  out << dump_json(log, 2) << '\n';
}

}  // namespace nanhunt
