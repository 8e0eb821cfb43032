#include "report/baseline.h"

#include <cstring>
#include <fstream>
#include <utility>

#include "finding/wording.h"
#include "report/json_writing.h"

namespace nanhunt {

std::set<std::string> read_baseline(const std::string& path) {
  std::error_code ignored;
  require(!std::filesystem::is_directory(path, ignored), "the baseline ", path, " is a folder");
  std::ifstream file(path);
  if (!file) {
    fail("the baseline ", path, " cannot be read: ", std::strerror(errno),
         "; --update-baseline makes one");
  }
  const Json json = Json::parse(file, nullptr, false);
  require(json.is_object() && json.contains("accepted"), path,
          " is no baseline: it must be a JSON object with the list 'accepted'");
  std::set<std::string> known;
  for (const char* key : {"accepted", "findings"}) {
    const auto list = json.find(key);
    if (list == json.end()) {
      continue;
    }
    require(list->is_array(), path, " is no baseline: '", key, "' must be a list");
    for (const Json& entry : *list) {
      require(entry.contains("fingerprint") && entry["fingerprint"].is_string(), path,
              " is no baseline: an entry of '", key, "' has no fingerprint");
      known.insert(entry["fingerprint"].get<std::string>());
    }
  }
  return known;
}

void write_baseline(const std::string& path, const Report& report, const SourceRoot& sources) {
  // Without line numbers and in a fixed order, the file changes only when the traps do.
  std::map<std::string, Json> entries;
  for (const Finding& finding : report.findings) {
    const Frame frame = finding.location.value_or(Frame{});
    entries[finding.fingerprint] = {{"fingerprint", finding.fingerprint},
                                    {"cause", finding.cause},
                                    {"file", sources.shown(frame)},
                                    {"code", bare_code(frame)}};
  }
  Json json = {{"baseline_version", 1}, {"accepted", Json::array()}};
  for (const auto& [fingerprint, entry] : entries) {
    json["accepted"].push_back(entry);
  }
  std::ofstream file(path);
  file << dump_json(json, 2) << '\n';
  file.close();
  if (!file) {
    fail(path, " cannot be written: ", std::strerror(errno));
  }
}

void accept_known(const std::set<std::string>& known, Report& report) {
  std::vector<Finding> all = std::exchange(report.findings, {});
  for (Finding& finding : all) {
    (known.contains(finding.fingerprint) ? report.accepted : report.findings)
        .push_back(std::move(finding));
  }
  report.verdict = report.findings.empty() ? Verdict::Clean : Verdict::Found;
  if (const int64_t unused = std::ssize(known) - std::ssize(report.accepted);
      unused > 0 && !report.trace.empty()) {
    report.notes.push_back(
        cat("the baseline lists ", counted(unused, "trap"), " that this audit did not find"));
  }
}

}  // namespace nanhunt
