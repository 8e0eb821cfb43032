#include "report/sentences.h"

#include <algorithm>

#include "finding/wording.h"
#include "report/terminal.h"

namespace nanhunt {
namespace {

std::string when_of(const Finding& finding) {
  std::string text = cat(finding.step, ", ", name_in(kPhaseNames, finding.phase));
  if (finding.rank != 0 || finding.world_size > 1) {
    text += cat(", rank ", finding.rank);
  }
  if (!finding.iteration.empty()) {
    text += ", iteration " + to_string(finding.iteration);
  }
  return text;
}

std::string op_of(const Finding& finding) {
  if (!finding.op) {
    return "";
  }
  return cat(finding.op->index, " of ", finding.op_total, ": ", op_in_brief(*finding.op),
             finding.gradient_of.empty() ? "" : ", in the gradient of " + finding.gradient_of);
}

std::string rows_of(const Finding& finding) {
  if (!finding.samples) {
    return "";
  }
  const std::string rows = numbered("row", *finding.samples);
  if (finding.samples_verified == false) {
    return rows + ", but it is born from another row in that place too";
  }
  return finding.samples_verified == true ? rows + ", checked by replay" : rows;
}

std::string proof_of(const Finding& finding) {
  if (!finding.trigger.empty()) {
    return "confirmed by replay: the what-if has this effect, and the step as recorded does not";
  }
  if (!finding.confirmed.holds) {
    return "not confirmed by replay: " + finding.confirmed.reason;
  }
  return *finding.confirmed.holds
             ? "confirmed by replay: with these elements made harmless, the failure is gone"
             : "not confirmed: with these elements made harmless, the step still fails";
}

}  // namespace

std::string job_of(const Report& report) {
  return report.is_audit ? "nanhunt audit" : "nanhunt bisect";
}

std::string conclusion_of(const Report& report) {
  if (!report.why_inconclusive.empty()) {
    return report.why_inconclusive;
  }
  if (report.run && report.verdict == Verdict::Clean && !report.is_audit) {
    const int64_t checked = report.run->checked;
    return cat(report.run->complete ? "" : "at least ", counted(checked, "step"),
               checked == 1 ? " was" : " were", " checked, and none failed (", report.run->log,
               ")");
  }
  if (report.trace.empty()) {
    return "there is no trace to look at";
  }
  std::string step =
      cat("step ", report.step, " (", report.trace, ", ", counted(report.ops.total, "op"), ")");
  if (report.verdict == Verdict::Inconclusive) {
    return "the run failed, but no op can be blamed in " + step;
  }
  if (!report.is_audit) {
    return report.verdict == Verdict::Found
               ? cat(counted(std::ssize(report.findings),
                             report.findings.front().handled ? "handled fault" : "fault"),
                     " in ", step)
               : "no NaN or Inf reaches the loss, a gradient or the state in " + step;
  }
  if (report.traces_found > 1) {
    step = counted(report.traces_found, "trace");
  }
  const std::string trap = report.accepted.empty() ? "trap" : "new trap";
  return cat(report.findings.empty() ? "no " + trap : counted(std::ssize(report.findings), trap),
             " in ", step,
             report.accepted.empty() ? "" : cat("; the baseline accepts ", report.accepted.size()));
}

std::string place_of(const Frame& frame, const SourceRoot& sources) {
  return cat(sources.shown(frame), ":", frame.line);
}

std::vector<Fact> facts_of(const Finding& finding) {
  const bool has_element = finding.element && !finding.element->empty();
  std::vector<Fact> facts = {{"What if", finding.trigger},
                             {"What happened", finding.location ? "" : finding.label},
                             {"Step", when_of(finding)},
                             {"Handled", finding.handled ? kHandledSentence : ""},
                             {"Scope", finding.op ? finding.op->scope : ""},
                             {"Tensor", finding.tensor},
                             {"Op", op_of(finding)},
                             {"First element", has_element ? to_string(*finding.element) : ""},
                             {"Batch", rows_of(finding)}};
  for (const std::string& note : finding.notes) {
    facts.push_back({"Note", note});
  }
  facts.push_back({"Effect", finding.symptom});
  facts.push_back({"Proof", proof_of(finding)});
  std::erase_if(facts, [](const Fact& fact) { return fact.text.empty(); });
  return facts;
}

std::string status_of(const Fix& fix) {
  if (!fix.verified.holds) {
    return "not verified: " + fix.verified.reason;
  }
  return (*fix.verified.holds ? "verified by replay: " : "not enough: ") + fix.effect;
}

std::vector<Related> excerpts_of(const Finding& finding) {
  std::vector<Related> excerpts;
  if (finding.location) {
    excerpts.push_back({"", *finding.location, finding.label});
  }
  excerpts.insert(excerpts.end(), finding.related.begin(), finding.related.end());
  const std::string file = excerpts.empty() ? "" : excerpts.front().frame.file;
  std::ranges::stable_sort(excerpts, {}, [&](const Related& excerpt) {
    return std::tuple(excerpt.frame.file != file, excerpt.frame.file, excerpt.frame.line);
  });
  return excerpts;
}

bool is_excerpt(const Frame& frame, const Finding& finding) {
  return std::ranges::any_of(excerpts_of(finding), [&](const Related& excerpt) {
    return excerpt.frame.line == frame.line && excerpt.frame.file == frame.file;
  });
}

std::pair<size_t, size_t> call_span(const Frame& frame) {
  if (frame.end > 0) {
    return {frame.begin, frame.end};
  }
  return {frame.code.size() - bare_code(frame).size(), frame.code.size()};
}

std::vector<std::string> message_lines(const Finding& finding, const SourceRoot& sources) {
  std::vector<std::string> lines = {finding.headline};
  for (const Related& excerpt : excerpts_of(finding)) {
    lines.push_back(cat(place_of(excerpt.frame, sources), ": ", excerpt.label));
  }
  for (const Fact& fact : facts_of(finding)) {
    lines.push_back(fact.name + ": " + fact.text);
  }
  lines.push_back(cat("Fix: ", finding.fix.summary, " (", status_of(finding.fix), ")"));
  if (!finding.advice.empty() && finding.advice != finding.fix.summary) {
    lines.push_back("Advice: " + finding.advice);
  }
  return lines;
}

}  // namespace nanhunt
