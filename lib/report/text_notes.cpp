#include "report/text_notes.h"

#include <algorithm>

#include "finding/wording.h"
#include "report/sentences.h"

namespace nanhunt {
namespace {

constexpr size_t kMostNotes = 3;
constexpr size_t kPathEnds = 3;

std::string ordinal(int64_t number) {
  const int64_t last = number % 100 / 10 == 1 ? 0 : number % 10;
  constexpr std::array<const char*, 4> kEndings = {"th", "st", "nd", "rd"};
  return cat(number, kEndings[last >= 1 && last <= 3 ? last : 0]);
}

// Of a long path, only the two ends.
std::string with_arrows(std::vector<std::string> items) {
  if (items.size() > 2 * kPathEnds) {
    const std::string skipped = cat(items.size() - 2 * kPathEnds + 2, " more");
    items.erase(items.begin() + kPathEnds, items.end() - (kPathEnds - 2) - 1);
    items[kPathEnds] = skipped;
  }
  std::string text;
  for (const std::string& item : items) {
    text += (text.empty() ? "" : " → ") + item;
  }
  return text;
}

std::string path_to_birth(const Finding& finding) {
  if (!finding.origin || finding.origin->path.empty()) {
    return "";
  }
  std::vector<std::string> items;
  for (const auto& [op, value] : finding.origin->path) {
    items.push_back(cat(op.name, op.location ? " (" + short_location(*op.location) + ")" : "",
                        " gives ", number(value)));
  }
  return "from the origin: " + with_arrows(items);
}

// The ops at which the path to the symptom reaches another line, scope or phase.
std::string path_to_symptom(const std::vector<OpSummary>& path) {
  std::vector<std::string> items;
  std::string last_place;
  for (const OpSummary& op : path) {
    const std::string line = op.location ? short_location(*op.location) : "";
    std::string place = op.scope.empty() || line.empty() ? op.scope + line : op.scope + ", " + line;
    if (op.phase != path.front().phase) {
      place += (place.empty() ? "" : ", ") + name_in(kPhaseNames, op.phase);
    }
    if (items.empty() || place != last_place) {
      items.push_back(op.name + (place.empty() ? "" : " (" + place + ")"));
    }
    last_place = place;
  }
  return items.size() > 1 ? "spreads: " + with_arrows(items) : "";
}

std::string from_rows(const Finding& finding) {
  return finding.samples ? ", from " + describe(*finding.samples) : "";
}

std::string subject_in_full(const Finding& finding) {
  std::string text;
  if (!finding.tensor.empty()) {
    text = "first bad element of `" + finding.tensor + "`";
  } else if (finding.op) {
    text = cat("op ", finding.op->index, " of ", finding.op_total, ": ", op_in_brief(*finding.op));
  }
  if (finding.element && !finding.element->empty()) {
    const bool several = finding.tensor.empty() && finding.op && finding.op->counts.bad() > 1;
    text += (several ? ", the first at " : " at ") + to_string(*finding.element);
  }
  return text + from_rows(finding);
}

// As in "op 13 (aten.div), from row 4 of the batch: makes the loss NaN".
std::string subject_and_symptom(const Finding& finding) {
  std::string text;
  if (!finding.tensor.empty()) {
    const bool has_element = finding.element && !finding.element->empty();
    text = cat("`", finding.tensor, "`", has_element ? " at " + to_string(*finding.element) : "");
  } else if (finding.op) {
    text = cat("op ", finding.op->index, " (", finding.op->name, ")");
  }
  // Rows that a replay has cleared would only mislead.
  if (finding.samples_verified != false) {
    text += from_rows(finding);
  }
  return text + (text.empty() || finding.symptom.empty() ? "" : ": ") + finding.symptom;
}

Note check_of_rows(const Finding& finding) {
  if (finding.samples_verified == false) {
    return {"on replay it is born from another row in that place too, so the data may be innocent",
            Tone::Caution};
  }
  return {finding.samples_verified == true && !finding.spike
              ? "checked by replay: it is not born from a healthy row in that place"
              : ""};
}

std::string operands_of(const Finding& finding) {
  std::string text;
  for (const OperandSummary& operand : finding.operands) {
    text += cat(text.empty() ? "operands: " : "; ", operand.name, operand.name.empty() ? "" : " ",
                to_string(operand.type), operand.value ? " = " + number(*operand.value) : "");
  }
  return text;
}

std::string library_call_of(const Finding& finding) {
  if (finding.stack.empty() || !finding.location || !finding.location->user ||
      finding.location->library) {
    return "";
  }
  const Frame& inner = finding.stack.front();
  // A private function, an operator's wrapper or what the user's line calls by name is no news.
  if (inner.user || inner.function.starts_with("_") || inner.function.starts_with("wrap") ||
      finding.location->code.find(inner.function + "(") != std::string::npos) {
    return "";
  }
  return cat("inside ", inner.function, " (", short_location(inner), ")");
}

std::string loop_pass_of(const Finding& finding) {
  if (finding.iteration.empty()) {
    return "";
  }
  if (finding.iteration.size() > 1) {
    return cat("in iteration ", to_string(finding.iteration),
               " of the nested loops, outermost first and counted from 0");
  }
  return cat("on the ", ordinal(finding.iteration.back() + 1), " pass of the loop (iteration ",
             to_string(finding.iteration), ", counted from 0)");
}

Note proof_note(const Finding& finding) {
  return {proof_of(finding), finding.confirmed.holds == false ? Tone::Caution : Tone::Plain};
}

// What changes the meaning of the whole finding. A trap is never handled, so these are two at most.
std::vector<Note> leading_notes(const Finding& finding) {
  return {{finding.trigger.empty() ? "" : "what if " + finding.trigger, Tone::Strong},
          {finding.handled ? cat("handled: ", kHandledSentence) : "", Tone::Strong},
          {finding.limits.empty() ? "" : "limit: " + listed(finding.limits, finding.limits.size()),
           Tone::Caution}};
}

void add_notes_of_cause(const Finding& finding, std::vector<Note>& notes) {
  for (const std::string& note : finding.notes) {
    notes.push_back({note});
  }
}

std::vector<Note> without_blanks(std::vector<Note> notes) {
  std::erase_if(notes, [](const Note& note) { return note.text.empty(); });
  return notes;
}

}  // namespace

std::vector<Note> main_notes(const Finding& finding) {
  if (finding.is_difference) {
    return all_notes(finding);
  }
  std::vector<Note> notes = leading_notes(finding);
  notes.push_back({subject_and_symptom(finding)});
  // The place line tells of a proof that holds, and the help of a reason that it shares.
  const Proof& proof = finding.confirmed;
  if (proof.holds == false ||
      (!proof.holds && !finding.spike && proof.reason != finding.fix.verified.reason)) {
    notes.push_back(proof_note(finding));
  }
  notes.push_back({loop_pass_of(finding)});
  add_notes_of_cause(finding, notes);
  notes.push_back({library_call_of(finding)});
  notes = without_blanks(std::move(notes));
  notes.resize(std::min(notes.size(), kMostNotes));
  return notes;
}

std::vector<Note> all_notes(const Finding& finding) {
  if (finding.is_difference) {
    std::vector<Note> notes;
    add_notes_of_cause(finding, notes);
    notes.push_back(proof_note(finding));
    return notes;
  }
  std::vector<Note> notes = leading_notes(finding);
  const std::string& forward = finding.gradient_of;
  notes.insert(notes.end(), {{subject_in_full(finding)},
                             {forward.empty() ? "" : "it is part of the gradient of " + forward},
                             check_of_rows(finding),
                             {operands_of(finding)},
                             {library_call_of(finding)},
                             {loop_pass_of(finding)}});
  add_notes_of_cause(finding, notes);
  notes.insert(notes.end(), {{path_to_birth(finding)},
                             {path_to_symptom(finding.path)},
                             {finding.symptom},
                             proof_note(finding),
                             {finding.origin && !finding.spike ? proof_of(*finding.origin) : ""}});
  return without_blanks(std::move(notes));
}

}  // namespace nanhunt
