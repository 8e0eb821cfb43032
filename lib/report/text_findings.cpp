#include <algorithm>

#include "finding/wording.h"
#include "report/sentences.h"
#include "report/text.h"

namespace nanhunt {
namespace {

constexpr size_t kPathEnds = 3;
constexpr size_t kPlotWidth = 48;

size_t columns_in(std::string_view text) {
  const std::string shown = printable(text);
  return std::ranges::count_if(shown, [](char byte) { return (byte & 0xC0) != 0x80; });
}

std::string ordinal(int64_t number) {
  const int64_t last = number % 100 / 10 == 1 ? 0 : number % 10;
  constexpr std::array<const char*, 4> kEndings = {"th", "st", "nd", "rd"};
  return cat(number, kEndings[last >= 1 && last <= 3 ? last : 0]);
}

// On a log scale.
std::string plot(const std::vector<double>& values) {
  constexpr std::array<const char*, 8> kBars = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  const auto [low, high] = std::ranges::minmax(values);
  const double span = std::log(high) - std::log(low);
  const size_t width = std::min(values.size(), kPlotWidth);
  std::string bars;
  for (size_t column = 0; column < width; ++column) {
    const double value = values[column * (values.size() - 1) / std::max<size_t>(width - 1, 1)];
    const double height = (std::log(value) - std::log(low)) / span;
    bars += kBars[height > 0 ? std::lround(std::min(height, 1.0) * 7) : 0];
  }
  return cat(number(values.front()), " ", bars, " ", number(values.back()), " (log scale)");
}

// The ops at which the way to the symptom reaches another line, scope or phase.
std::string way_of(const std::vector<OpSummary>& path) {
  std::vector<std::string> stops;
  std::string last_place;
  for (const OpSummary& op : path) {
    const std::string line = op.location ? short_place(*op.location) : "";
    std::string place = op.scope.empty() || line.empty() ? op.scope + line : op.scope + ", " + line;
    if (op.phase != path.front().phase) {
      place += (place.empty() ? "" : ", ") + name_in(kPhaseNames, op.phase);
    }
    if (stops.empty() || place != last_place) {
      stops.push_back(op.name + (place.empty() ? "" : " (" + place + ")"));
    }
    last_place = place;
  }
  if (stops.size() > 2 * kPathEnds) {
    const std::string skipped = cat(stops.size() - 2 * kPathEnds + 2, " more");
    stops.erase(stops.begin() + kPathEnds, stops.end() - (kPathEnds - 2) - 1);
    stops[kPathEnds] = skipped;
  }
  std::string text;
  for (const std::string& stop : stops) {
    text += (text.empty() ? "" : " → ") + stop;
  }
  return stops.size() > 1 ? text : "";
}

class FindingPrinter {
 public:
  FindingPrinter(Terminal& out, const Finding& finding)
      : out_(out), finding_(finding), excerpts_(excerpts_of(finding)) {
    for (const Related& excerpt : excerpts_) {
      margin_.resize(std::max(margin_.size(), std::to_string(excerpt.frame.line).size()), ' ');
    }
  }

  void print() {
    out_.put((finding_.trigger.empty() ? "error[" : "trap[") + finding_.cause + "]", Tone::Bad)
        .line(": " + finding_.headline, Tone::Strong);
    print_place();
    print_excerpts();
    print_facts();
    print_help();
  }

 private:
  void fact(const std::string& text, Tone tone = Tone::Plain) {
    if (!text.empty()) {
      out_.put(margin_ + " = ", Tone::Margin).line(text, tone);
    }
  }

  void print_place() {
    std::string place =
        finding_.location ? cat(finding_.location->file, ":", finding_.location->line, "  ") : "";
    place += cat("step ", finding_.step, ", ", name_in(kPhaseNames, finding_.phase));
    if (finding_.rank != 0 || finding_.world_size > 1) {
      place += cat(", rank ", finding_.rank);
    }
    if (finding_.op && !finding_.op->scope.empty()) {
      place += ", " + finding_.op->scope;
    }
    out_.put(margin_ + "--> ", Tone::Margin).line(place);
  }

  void print_underline(const Related& excerpt) {
    const Frame& frame = excerpt.frame;
    const std::string_view code = frame.code;
    const size_t indent = std::min(code.find_first_not_of(" \t"), code.size());
    const size_t begin = frame.end > 0 ? frame.begin : indent;
    const size_t end = frame.end > 0 ? frame.end : code.size();
    const bool primary = excerpt.role.empty();
    out_.put(margin_ + " | ", Tone::Margin)
        .put(std::string(columns_in(code.substr(0, begin)), ' '));
    const std::string marks(columns_in(code.substr(begin, end - begin)), primary ? '^' : '-');
    out_.line(marks + (marks.empty() || excerpt.label.empty() ? "" : " ") + excerpt.label,
              primary ? Tone::Bad : Tone::Margin);
  }

  void print_excerpts() {
    if (!finding_.location) {
      fact(finding_.op ? finding_.label : "");
    }
    const Frame* previous = nullptr;
    for (const Related& excerpt : excerpts_) {
      const Frame& frame = excerpt.frame;
      const bool same_file = previous != nullptr && previous->file == frame.file;
      if (previous != nullptr && !same_file) {
        out_.put(margin_ + "::: ", Tone::Margin).line(cat(frame.file, ":", frame.line));
      }
      if (!same_file) {
        out_.line(margin_ + " |", Tone::Margin);
      } else if (frame.line - 1 > previous->line) {
        out_.line("...", Tone::Margin);
      }
      if (!same_file || frame.line != previous->line) {
        const std::string line = std::to_string(frame.line);
        out_.put(margin_.substr(line.size()) + line + " | ", Tone::Margin).line(frame.code);
      }
      print_underline(excerpt);
      previous = &frame;
    }
    if (previous != nullptr) {
      out_.line(margin_ + " |", Tone::Margin);
    }
  }

  std::string subject() const {
    std::string text;
    if (!finding_.tensor.empty()) {
      text = "first bad element of `" + finding_.tensor + "`";
    } else if (finding_.op) {
      text = cat("op ", finding_.op->index, " of ", finding_.op_total, ": ",
                 op_in_brief(*finding_.op));
    }
    if (finding_.element && !finding_.element->empty()) {
      const bool several = finding_.tensor.empty() && finding_.op && finding_.op->counts.bad() > 1;
      text += (several ? ", the first at " : " at ") + to_string(*finding_.element);
    }
    if (finding_.samples) {
      text += ", from " + numbered("row", *finding_.samples) + " of the batch";
    }
    return text;
  }

  std::string operands() const {
    std::string text;
    for (const OperandSummary& operand : finding_.operands) {
      text += cat(text.empty() ? "operands: " : "; ", operand.name, operand.name.empty() ? "" : " ",
                  to_string(operand.type), operand.value ? " = " + number(*operand.value) : "");
    }
    return text;
  }

  void print_facts() {
    fact(finding_.trigger.empty() ? "" : "what if " + finding_.trigger, Tone::Strong);
    fact(finding_.handled ? cat("handled: ", kHandledSentence) : "", Tone::Strong);
    fact(subject());
    if (!finding_.gradient_of.empty()) {
      fact("it is part of the gradient of " + finding_.gradient_of);
    }
    if (finding_.samples_verified == true) {
      fact("checked by replay: it is not born from a healthy row in that place");
    } else if (finding_.samples_verified == false) {
      fact("on replay it is born from another row in that place too, so the data may be innocent",
           Tone::Caution);
    }
    fact(operands());
    if (!finding_.stack.empty() && finding_.location && !finding_.stack.front().user &&
        finding_.location->user) {
      const Frame& inner = finding_.stack.front();
      // The wrapper of an operator says nothing that the user's line does not.
      if (!inner.function.starts_with("__") && !inner.function.starts_with("wrap")) {
        fact(cat("inside ", inner.function, " (", short_place(inner), ")"));
      }
    }
    if (!finding_.iteration.empty()) {
      fact(cat("on the ", ordinal(finding_.iteration.back() + 1), " pass of the loop (iteration ",
               to_string(finding_.iteration), ", counted from 0)"));
    }
    for (const std::string& note : finding_.notes) {
      fact(note);
    }
    if (finding_.growth.size() > 1) {
      fact(plot(finding_.growth));
    }
    if (const std::string way = way_of(finding_.path); !way.empty()) {
      fact("spreads: " + way);
    }
    fact(finding_.symptom);
    const Proof& confirmed = finding_.confirmed;
    if (!finding_.trigger.empty()) {
      fact("confirmed by replay: the what-if has this effect, and the step as recorded does not");
    } else if (!confirmed.holds) {
      fact("not confirmed by replay: " + confirmed.reason);
    } else if (*confirmed.holds) {
      fact("confirmed by replay: with these elements made harmless, the failure is gone");
    } else {
      fact("not confirmed: with these elements made harmless, the step still fails", Tone::Caution);
    }
  }

  void print_help() {
    const Fix& fix = finding_.fix;
    // Replacing rows gets this step through, but the next such row fails again.
    const bool is_stopgap = finding_.details.contains("fix_changes");
    if (is_stopgap) {
      out_.put("help", Tone::Good).line(": " + finding_.advice);
    }
    out_.put(is_stopgap ? "stopgap" : "help", Tone::Good).line(": " + fix.summary);
    if (fix.verified.holds == true) {
      fact("verified by replay: " + fix.effect, Tone::Good);
    } else if (fix.verified.holds == false) {
      fact("not enough: " + fix.effect, Tone::Caution);
    } else {
      fact("not verified: " + fix.verified.reason);
    }
    if (!is_stopgap && finding_.advice != fix.summary && !finding_.advice.empty()) {
      out_.put("advice", Tone::Strong).line(": " + finding_.advice);
    }
  }

  Terminal& out_;
  const Finding& finding_;
  std::vector<Related> excerpts_;
  std::string margin_ = "  ";
};

}  // namespace

void write_text(Terminal& out, const Finding& finding) {
  FindingPrinter(out, finding).print();
}

void write_remarks(Terminal& out, const Report& report) {
  for (const Warning& warning : report.warnings) {
    out.put("warning[" + warning.cause + "]", Tone::Caution)
        .line(": " + warning.message, Tone::Strong);
    if (warning.op) {
      out.put("  --> ", Tone::Margin).line(op_row(*warning.op));
    }
  }
  out.notes(report.notes);
}

void write_text(Terminal& out, const Report& report) {
  for (const Finding& finding : report.findings) {
    write_text(out, finding);
    out.line();
  }
  write_remarks(out, report);
  constexpr std::array kTones = {Tone::Good, Tone::Bad, Tone::Caution};
  out.put(name_in(kVerdictNames, report.verdict), kTones[static_cast<size_t>(report.verdict)])
      .put(": " + conclusion_of(report));
  if (report.last_clean_step) {
    out.put(cat("; the last clean trace is of step ", *report.last_clean_step));
  }
  if (report.traces_found > 1 && !report.trace.empty()) {
    out.put(cat("; replayed ", report.traces_replayed, " of ", report.traces_found, " traces"));
  }
  out.line();
  if (!report.findings.empty()) {
    out.line("For more on this cause, run `nanhunt explain " + report.findings.front().cause +
             "`.");
  }
}

}  // namespace nanhunt
