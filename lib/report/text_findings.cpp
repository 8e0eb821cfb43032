#include <algorithm>

#include "finding/wording.h"
#include "report/help.h"
#include "report/sentences.h"
#include "report/text.h"
#include "report/text_notes.h"

namespace nanhunt {
namespace {

size_t columns_in(std::string_view text) {
  const std::string shown = printable(text);
  return std::ranges::count_if(shown, [](char byte) { return (byte & 0xC0) != 0x80; });
}

class FindingPrinter {
 public:
  FindingPrinter(Terminal& out, const Finding& finding, Verbosity verbosity)
      : out_(out),
        finding_(finding),
        is_verbose_(verbosity == Verbosity::Verbose),
        excerpts_(excerpts_of(finding)),
        help_(help_for(finding)) {
    for (const SourceExcerpt& excerpt : excerpts_) {
      make_room_for(excerpt.frame.line);
    }
    for (const Help& help : help_) {
      make_room_for(help.location ? help.location->line : 0);
      for (const ChangedLine& line : changed_lines(help.patch)) {
        make_room_for(line.number);
      }
    }
  }

  void print() {
    out_.put((finding_.trigger.empty() ? "error[" : "trap[") + finding_.cause + "]", Tone::Bad)
        .line(": " + finding_.headline, Tone::Strong);
    print_location();
    print_excerpts();
    for (const Note& note : is_verbose_ ? all_notes(finding_) : main_notes(finding_)) {
      print_note(note.text, note.tone);
    }
    if (finding_.origin && !finding_.origin->location) {
      out_.put(title_of(*finding_.origin), Tone::Caution).line(": " + describe(*finding_.origin));
    }
    for (const Help& help : help_) {
      // Beside a cure, other advice can wait.
      if (is_verbose_ || help.kind != Help::Kind::Advice || help_[0].kind != Help::Kind::Cure) {
        print_help(help);
      }
    }
  }

 private:
  void make_room_for(int64_t line) {
    margin_.resize(std::max(margin_.size(), std::to_string(line).size()), ' ');
  }

  Terminal& put_number(int64_t line) {
    const std::string digits = std::to_string(line);
    return out_.put(margin_.substr(digits.size()) + digits + " ", Tone::Margin);
  }

  void print_gutter() { out_.line(margin_ + " |", Tone::Margin); }

  void print_note(const std::string& text, Tone tone = Tone::Plain) {
    if (!text.empty()) {
      out_.put(margin_ + " = ", Tone::Margin).line(text, tone);
    }
  }

  void print_location() {
    std::string place =
        finding_.location ? cat(finding_.location->file, ":", finding_.location->line, "  ") : "";
    place += cat("step ", finding_.step, ", ", name_in(kPhaseNames, finding_.phase));
    if (finding_.rank != 0 || finding_.world_size > 1) {
      place += cat(", rank ", finding_.rank);
    }
    place += members_of(finding_);
    if (finding_.op && !finding_.op->scope.empty()) {
      place += ", " + finding_.op->scope;
    }
    if (finding_.confirmed.holds == true && finding_.trigger.empty() && !finding_.is_difference) {
      place += finding_.spike ? "; confirmed by replay" : "; place confirmed by replay";
    }
    out_.put(margin_ + "--> ", Tone::Margin).line(place);
  }

  void print_underline(const SourceExcerpt& excerpt) {
    constexpr std::array kTones = {Tone::Bad, Tone::Caution, Tone::Margin};
    const std::string_view code = excerpt.frame.code;
    const auto [begin, end] = call_span(excerpt.frame);
    out_.put(margin_ + " | ", Tone::Margin)
        .put(std::string(columns_in(code.substr(0, begin)), ' '));
    const std::string marks(columns_in(code.substr(begin, end - begin)),
                            excerpt.role == SourceExcerpt::Role::Related ? '-' : '^');
    out_.line(marks + (marks.empty() || excerpt.label.empty() ? "" : " ") + excerpt.label,
              kTones[static_cast<size_t>(excerpt.role)]);
  }

  void print_excerpts() {
    if (!finding_.location && finding_.op) {
      out_.put(margin_ + " | ", Tone::Margin).line(finding_.label, Tone::Bad);
    }
    const Frame* previous = nullptr;
    for (const SourceExcerpt& excerpt : excerpts_) {
      const Frame& frame = excerpt.frame;
      const bool same_file = previous != nullptr && previous->file == frame.file;
      if (!same_file && (previous != nullptr || !finding_.location)) {
        out_.put(margin_ + "::: ", Tone::Margin).line(cat(frame.file, ":", frame.line));
      }
      if (!same_file) {
        print_gutter();
      } else if (frame.line - 1 > previous->line) {
        out_.line("...", Tone::Margin);
      }
      if (!same_file || frame.line != previous->line || frame.code != previous->code) {
        put_number(frame.line).put("| ", Tone::Margin).line(frame.code);
      }
      print_underline(excerpt);
      previous = &frame;
    }
    if (previous != nullptr) {
      print_gutter();
    }
  }

  // The lines that the patch changes; without one, the line to change, unless it was shown above.
  void print_change(const Help& help) {
    const std::vector<ChangedLine> changed = changed_lines(help.patch);
    const std::optional<Frame>& place = help.location;
    const bool is_elsewhere = place && !is_excerpt(*place, finding_);
    if (changed.empty() && !is_elsewhere) {
      return;
    }
    if (is_elsewhere || (place && place->file != excerpts_.back().frame.file)) {
      out_.put(margin_ + "--> ", Tone::Margin).line(cat(place->file, ":", place->line));
    }
    print_gutter();
    for (const ChangedLine& line : changed) {
      put_number(line.number)
          .line((line.is_added ? "+ " : "- ") + line.code, line.is_added ? Tone::Good : Tone::Bad);
    }
    if (changed.empty() && place) {
      put_number(place->line).put("| ", Tone::Margin).line(place->code);
    }
    print_gutter();
  }

  void print_help(const Help& help) {
    constexpr std::array<std::string_view, 4> kTitles = {"help", "help", "stopgap", "advice"};
    constexpr std::array kTones = {Tone::Good, Tone::Caution, Tone::Caution, Tone::Strong};
    out_.put(name_in(kTitles, help.kind), kTones[static_cast<size_t>(help.kind)])
        .line(cat(": ", help.kind == Help::Kind::NoCure ? "no cure is known. " : "", help.text));
    print_change(help);
    print_note(help.status, help.kind == Help::Kind::Cure ? Tone::Good : Tone::Plain);
  }

  Terminal& out_;
  const Finding& finding_;
  bool is_verbose_;
  std::vector<SourceExcerpt> excerpts_;
  std::vector<Help> help_;
  std::string margin_ = "  ";
};

void print_remarks(Terminal& out, const Report& report) {
  for (const Warning& warning : report.warnings) {
    out.put("warning[" + warning.cause + "]", Tone::Caution)
        .line(": " + warning.message, Tone::Strong);
    if (warning.op) {
      out.put("  --> ", Tone::Margin).line(op_row(*warning.op));
    }
  }
  out.notes(report.notes);
}

void print_verdict(Terminal& out, const Report& report) {
  constexpr std::array kTones = {Tone::Good, Tone::Bad, Tone::Caution};
  out.put(verdict_of(report), kTones[static_cast<size_t>(report.verdict)])
      .put(": " + conclusion_of(report));
  if (report.ranks && !report.ranks->born.empty()) {
    out.put(cat("; born on ", numbered("rank", report.ranks->born), " of ", report.ranks->total));
  }
  if (report.last_clean_step) {
    out.put(cat("; the last clean trace is of step ", *report.last_clean_step));
  }
  if (report.traces_found > 1 && !report.trace.empty() && report.command != Command::Audit) {
    out.put(cat("; replayed ", report.traces_replayed, " of ", report.traces_found, " traces"));
  }
  out.line();
}

}  // namespace

void write_text(Terminal& out, const Finding& finding, Verbosity verbosity) {
  FindingPrinter(out, finding, verbosity).print();
}

void write_text(Terminal& out, const Report& report, Verbosity verbosity) {
  for (const Finding& finding : report.findings) {
    write_text(out, finding, verbosity);
    out.line();
  }
  if (report.history && report.verdict != Verdict::Clean) {
    write_lead_up(out, *report.history);
  }
  print_remarks(out, report);
  print_verdict(out, report);
  if (!report.findings.empty() && report.command != Command::Diff) {
    out.line(cat(
        "For more, run `nanhunt explain ", report.findings.front().cause, "`",
        verbosity == Verbosity::Brief ? ", or `" + job_of(report) + "` with --verbose" : "", "."));
  }
}

}  // namespace nanhunt
