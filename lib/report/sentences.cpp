#include "report/sentences.h"

#include <algorithm>

#include "finding/wording.h"

#include "report/help.h"
#include "report/terminal.h"

namespace nanhunt {
namespace {

std::string when_of(const Finding& finding) {
  std::string text = cat(finding.step, ", ", name_in(kPhaseNames, finding.phase));
  if (finding.rank != 0 || finding.world_size > 1) {
    text += cat(", rank ", finding.rank);
  }
  text += members_of(finding);
  if (!finding.iteration.empty()) {
    text += ", iteration " + to_string(finding.iteration);
  }
  return text;
}

std::string op_of(const Finding& finding) {
  if (!finding.op || finding.is_difference) {
    return "";
  }
  return cat(finding.op->index, " of ", finding.op_total, ": ", op_in_brief(*finding.op),
             finding.gradient_of.empty() ? "" : ", in the gradient of " + finding.gradient_of);
}

std::string rows_of(const Finding& finding) {
  if (!finding.samples) {
    return "";
  }
  const std::string rows = describe(*finding.samples);
  if (finding.samples_verified == false) {
    return rows + ", but it is born from another row in that place too";
  }
  return finding.samples_verified == true ? rows + ", checked by replay" : rows;
}

bool is_same_call(const Frame& left, const Frame& right) {
  return left.file == right.file && left.line == right.line && left.code == right.code &&
         call_span(left) == call_span(right);
}

// Moves each label to the library's own line, and keeps the user's lines that lead there.
std::vector<SourceExcerpt> inside_libraries(const std::vector<SourceExcerpt>& excerpts) {
  std::vector<SourceExcerpt> moved = excerpts;
  for (SourceExcerpt& excerpt : moved) {
    if (const Frame inner = innermost(excerpt.frame); !inner.code.empty()) {
      excerpt.frame = inner;
    }
  }
  for (const SourceExcerpt& excerpt : excerpts) {
    const auto is_shown = [&](const SourceExcerpt& other) {
      return is_same_call(other.frame, excerpt.frame);
    };
    if (excerpt.frame.user && std::ranges::none_of(moved, is_shown)) {
      moved.push_back(
          {SourceExcerpt::Role::Related, excerpt.frame, "leads to the library's line below"});
    }
  }
  return moved;
}

}  // namespace

std::string members_of(const Finding& finding) {
  constexpr std::array kNouns = {"vmap member", "device", "replica"};
  std::string text;
  for (const Members& members : finding.members) {
    text += ", " + numbered(kNouns[static_cast<size_t>(members.kind)], members.indexes);
  }
  return text;
}

std::string describe(const Samples& samples) {
  std::string remarks = samples.guessed_from.empty() ? "" : "taken for the batch";
  if (!samples.ids.empty()) {
    remarks +=
        cat(remarks.empty() ? "" : "; ", numbered("sample", samples.ids), " of the data set");
  }
  return cat(numbered(samples.are_rows ? "row" : "sample", samples.places), " of ",
             samples.guessed_from.empty() ? "the batch" : "`" + samples.guessed_from + "`",
             remarks.empty() ? "" : " (" + remarks + ")");
}

std::string job_of(const Report& report) {
  return "nanhunt " + name_in(kCommandNames, report.command);
}

std::string verdict_of(const Report& report) {
  return report.verdict_name.empty() ? name_in(kVerdictNames, report.verdict) : report.verdict_name;
}

std::string conclusion_of(const Report& report) {
  if (!report.conclusion.empty()) {
    return report.conclusion;
  }
  if (report.run && report.verdict == Verdict::Clean && report.command != Command::Audit) {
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
  if (!report.findings.empty() && report.findings.front().spike) {
    return "a spike in " + step;
  }
  if (report.command != Command::Audit) {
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

const char* level_of(const Finding& finding) {
  return finding.trigger.empty() && !finding.handled ? "error" : "warning";
}

std::string file_and_line(const Frame& frame, const SourceRoot& sources) {
  return cat(sources.shown(frame), ":", frame.line);
}

std::vector<Fact> facts_of(const Finding& finding) {
  const bool has_element = finding.element && !finding.element->empty();
  const std::optional<Origin>& origin = finding.origin;
  const bool has_no_location = origin && !origin->location;
  std::vector<Fact> facts = {
      {"What if", finding.trigger},
      {"What happened", finding.location ? "" : finding.label},
      {origin && origin->confirmed.holds == true ? "Origin" : "Possible origin",
       has_no_location ? describe(*origin) : ""},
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
  for (const std::string& limit : finding.limits) {
    facts.push_back({"Limit", limit});
  }
  facts.push_back({"Effect", finding.symptom});
  facts.push_back({"Proof", proof_of(finding)});
  facts.push_back({"Proof", origin && !finding.spike ? proof_of(*origin) : ""});
  std::erase_if(facts, [](const Fact& fact) { return fact.text.empty(); });
  return facts;
}

std::string proof_of_difference(const Proof& proof) {
  return (proof.holds == true ? "confirmed by replay: " : "not confirmed: ") + proof.reason;
}

std::string proof_of(const Finding& finding) {
  if (finding.is_difference) {
    return proof_of_difference(finding.confirmed);
  }
  if (!finding.trigger.empty()) {
    return "confirmed by replay: the what-if has this effect, and the step as recorded does not";
  }
  if (finding.spike) {
    return finding.confirmed.holds == true
               ? "confirmed by replay: the what-if takes most of the spike away"
               : "not confirmed by replay: " + finding.confirmed.reason;
  }
  if (!finding.confirmed.holds) {
    return "the place is not confirmed by replay: " + finding.confirmed.reason;
  }
  return *finding.confirmed.holds ? "the place is confirmed by replay: with these elements made "
                                    "harmless, the failure is gone"
                                  : "the place is not confirmed: with these elements made "
                                    "harmless, the step still fails";
}

std::string proof_of(const Origin& origin) {
  if (!origin.confirmed.holds) {
    return "the origin is not confirmed by replay: " + origin.confirmed.reason;
  }
  if (origin.kind == OriginKind::Compiler) {
    return "the origin is confirmed by replay: with the what-if there, the same results go bad";
  }
  return *origin.confirmed.holds
             ? "the origin is confirmed by replay: with an ordinary value there, the fault is not "
               "born"
             : "the origin is not confirmed: with an ordinary value there, the fault is still born";
}

bool is_leaf(const Origin& origin) {
  return origin.kind == OriginKind::Input || origin.kind == OriginKind::State ||
         origin.kind == OriginKind::Setting;
}

std::string title_of(const Origin& origin) {
  return origin.confirmed.holds == true ? "origin" : "possible origin";
}

std::string describe(const Origin& origin) {
  // An op is known by its line, but the line that reads a leaf does not say which one is meant.
  const bool needs_name =
      (is_leaf(origin) || !origin.location) && origin.label.find(origin.name) == std::string::npos;
  return cat(needs_name ? "`" + origin.name + "`: " : "", origin.label,
             origin.step ? cat(", since step ", *origin.step) : "");
}

std::vector<SourceExcerpt> excerpts_of(const Finding& finding) {
  std::vector<SourceExcerpt> excerpts;
  if (finding.location) {
    excerpts.push_back({SourceExcerpt::Role::Birth, *finding.location, finding.label});
  }
  const std::optional<Frame> origin = finding.origin ? finding.origin->location : std::nullopt;
  if (finding.origin && origin) {
    excerpts.push_back({SourceExcerpt::Role::Origin, *origin,
                        title_of(*finding.origin) + ": " + describe(*finding.origin)});
  }
  for (const Related& related : finding.related) {
    if (!origin || !is_same_call(related.frame, *origin)) {
      excerpts.push_back({SourceExcerpt::Role::Related, related.frame, related.label});
    }
  }
  const std::string file = excerpts.empty() ? "" : excerpts.front().frame.file;
  excerpts = inside_libraries(excerpts);
  std::ranges::stable_sort(excerpts, {}, [&](const SourceExcerpt& excerpt) {
    return std::tuple(excerpt.frame.file != file, excerpt.frame.file, excerpt.frame.line);
  });
  return excerpts;
}

bool is_excerpt(const Frame& frame, const Finding& finding) {
  return std::ranges::any_of(excerpts_of(finding), [&](const SourceExcerpt& excerpt) {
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
  for (const SourceExcerpt& excerpt : excerpts_of(finding)) {
    lines.push_back(cat(file_and_line(excerpt.frame, sources), ": ", excerpt.label));
  }
  for (const Fact& fact : facts_of(finding)) {
    lines.push_back(fact.name + ": " + fact.text);
  }
  for (const Help& help : help_for(finding)) {
    lines.push_back(title_of(help) + ": " + describe(help, sources));
    for (const ChangedLine& line : changed_lines(help.patch)) {
      lines.push_back(cat(line.number, line.is_added ? " + " : " - ", line.code));
    }
  }
  return lines;
}

}  // namespace nanhunt
