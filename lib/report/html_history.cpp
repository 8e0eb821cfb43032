// The text of a run's history on a page. page/history.js draws into the elements with `data-run`.
#include "report/html_history.h"

#include <algorithm>

#include "finding/wording.h"
#include "report/formats.h"
#include "report/json_history.h"
#include "report/page/frame.h"

namespace nanhunt {
namespace {

constexpr size_t kMostTimelinesDrawn = 32;
constexpr size_t kMostLeadUpsDrawn = 4;

void write_plots(std::ostream& out, size_t run, const char* part, size_t index) {
  out << R"(<div class="columns" data-run=")" << run << "\" data-" << part << "=\"" << index
      << "\"></div>\n";
}

void write_moves(std::ostream& out, const RunEvent& event) {
  for (const std::string& sentence : lead_up_of(event)) {
    out << element("div", event.moves.empty() && !event.departure ? "muted" : "moved", sentence);
  }
}

void write_events(std::ostream& out, const RunHistory& history) {
  out << "<section class=\"events\">\n"
      << element("h2", "", listed(history.files, 2)) << element("p", "state", state_of(history));
  if (history.events.empty()) {
    out << element("p", "muted", "no failure, spike, handled step or warning");
  }
  out << "<dl>\n";
  for (const RunEvent& event : history.events) {
    out << element("dt", "", cat("step ", event.step)) << "<dd>"
        << element("code", "cause", event.kind) << ' ' << markup_text(event.message) << ' '
        << element("span", "muted",
                   cat(event.ranks.empty() ? "" : numbered("rank", event.ranks), " ", event.trace));
    write_moves(out, event);
    out << "</dd>\n";
  }
  out << "</dl>\n";
  for (const std::string& note : history.notes) {
    out << element("p", "muted", note) << '\n';
  }
  out << "</section>\n";
}

void write_run(std::ostream& out, const RunHistory& history, size_t run) {
  write_events(out, history);
  for (const size_t index : history.timelines_to_show(kMostTimelinesDrawn)) {
    out << "<section class=\"timeline\">" << element("h2", "", title_of(history.timelines[index]));
    write_plots(out, run, "watcher", index);
    out << "</section>\n";
  }
  size_t drawn = 0;
  for (size_t index = 0; index < history.events.size(); ++index) {
    const RunEvent& event = history.events[index];
    const Timeline& whole = history.timelines[event.timeline];
    const bool shows_more = !event.moves.empty() || event.lead_up_from > whole.first_step ||
                            event.step < whole.last_step;
    if (event.has_lead_up() && shows_more &&
        (++drawn <= kMostLeadUpsDrawn || &event == history.main_event())) {
      out << "<section class=\"lead-up\">"
          << element("h2", "", cat("Up to the ", event.kind, " at step ", event.step));
      write_plots(out, run, "event", index);
      out << "</section>\n";
    }
  }
}

}  // namespace

void write_earlier_steps(std::ostream& out, const RunHistory& history) {
  out << "<section id=\"history\">\n<h2>Earlier steps</h2>\n";
  const RunEvent* event = history.main_event();
  if (event != nullptr && !event->moves.empty()) {
    write_moves(out, *event);
  }
  write_plots(out, 0, "watcher", 0);
  // A trace has one event at most.
  if (event != nullptr && event->lead_up_from > history.timelines.front().first_step) {
    out << element("h3", "", cat("From step ", event->lead_up_from));
    write_plots(out, 0, "event", 0);
  }
  out << "</section>\n";
}

void write_html(std::ostream& out, const HistoryReport& report, const ReportContext& context) {
  write_page_start(out, "history");
  out << "<header>" << element("h1", "", "nanhunt history") << "</header>\n<main>\n";
  for (size_t run = 0; run < report.runs.size(); ++run) {
    write_run(out, report.runs[run], run);
  }
  for (const std::string& note : report.notes) {
    out << element("p", "muted", note) << '\n';
  }
  write_page_end(out, context.version, dump_json(history_json(report), -1));
}

}  // namespace nanhunt
