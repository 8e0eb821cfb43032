#include <algorithm>
#include <cmath>
#include <utility>

#include "finding/wording.h"
#include "report/sparkline.h"
#include "report/text.h"

namespace nanhunt {
namespace {

constexpr int64_t kTitleColumns = 18;
constexpr int64_t kFewestBars = 16;
constexpr int64_t kMostBars = 120;
constexpr int64_t kBarsInFinding = 32;
constexpr size_t kMostRanksShown = 8;
constexpr size_t kMostTimelinesShown = 8;
constexpr size_t kEventsAtEachEnd = 8;

std::string row_title(const std::string& title) {
  return cat("  ", title,
             std::string(std::max<int64_t>(kTitleColumns - 2 - std::ssize(title), 1), ' '));
}

std::string value_and_step(const CurvePoint& point) {
  return cat(number(point.value), " at step ", point.step);
}

// An extreme that is neither the first nor the last value gets its step.
std::string figures_of(const Curve& curve, bool is_brief) {
  const std::optional<Extremes> range = extremes_of(curve);
  const double first = curve.front().value;
  const double last = curve.back().value;
  std::string text = cat(number(first), " → ", number(last));
  if (range && range->highest.value != first && range->highest.value != last) {
    text += "; highest " + value_and_step(range->highest);
  }
  if (range && !is_brief && range->lowest.value != first && range->lowest.value != last) {
    text += "; lowest " + value_and_step(range->lowest);
  }
  return text + (range && needs_log_scale(*range) ? " (log scale)" : "");
}

bool is_constant(const Curve& curve) {
  return std::ranges::all_of(curve, [&](const CurvePoint& x) { return x.value == curve[0].value; });
}

void print_curve(Terminal& out, const std::string& title, const Curve& whole,
                 const StepColumns& columns, bool is_brief) {
  const Curve curve = between(whole, columns.first(), columns.last());
  if (curve.empty()) {
    return;
  }
  out.put(row_title(title));
  if (is_constant(curve)) {
    out.line(curve.size() == 1 ? value_and_step(curve[0]) : number(curve[0].value) + " throughout");
    return;
  }
  out.put(sparkline(curve, columns, extremes_of(curve).value_or(Extremes{})), Tone::Margin);
  if (!is_brief) {
    out.line();
  }
  out.put(is_brief ? "  " : row_title("")).line(figures_of(curve, is_brief));
}

// On one scale. Of many ranks, only those that stand out.
void print_ranks(Terminal& out, const Timeline& timeline, const StepColumns& columns,
                 const RunEvent* event) {
  Curve all;
  std::multimap<double, int64_t, std::greater<>> by_highest;
  for (const auto& [rank, whole] : timeline.rank_losses) {
    const Curve curve = between(whole, columns.first(), columns.last());
    all.insert(all.end(), curve.begin(), curve.end());
    const bool has_left = event != nullptr && event->departure &&
                          std::ranges::count(event->departure->ranks, rank) > 0;
    by_highest.emplace(has_left ? INFINITY : extremes_of(curve).value_or(Extremes{}).highest.value,
                       rank);
  }
  std::map<int64_t, Curve> shown;
  for (const auto& [highest, rank] : by_highest) {
    if (shown.size() < kMostRanksShown) {
      shown[rank] = timeline.rank_losses.at(rank);
    }
  }
  // A step ends with its worst loss.
  std::ranges::sort(all, {},
                    [](const CurvePoint& x) { return std::isnan(x.value) ? INFINITY : x.value; });
  sort_by_step(all);
  print_curve(out, "loss, any rank", all, columns, false);
  const Extremes range = extremes_of(all).value_or(Extremes{});
  for (const auto& [rank, curve] : shown) {
    out.put(row_title(cat("  rank ", rank))).line(sparkline(curve, columns, range), Tone::Margin);
  }
  if (const size_t more = by_highest.size() - shown.size(); more > 0) {
    out.put(row_title("")).line(cat("and ", more, " more, whose loss stayed lower"));
  }
}

void print_measures(Terminal& out, const Timeline& timeline, const StepColumns& columns,
                    const RunEvent* event) {
  for (size_t index = 0; index < timeline.curves.size(); ++index) {
    const auto measure = static_cast<Measure>(index);
    if (measure == Measure::Loss && !timeline.rank_losses.empty()) {
      print_ranks(out, timeline, columns, event);
    } else {
      print_curve(out, title_of(measure), timeline.curves[index], columns, false);
    }
  }
}

// The first letter of each event's kind, under its column.
void print_marks(Terminal& out, const RunHistory& history, size_t timeline,
                 const StepColumns& columns) {
  std::string marks;
  for (const std::string_view kind : {"warning", "handled", "spike", "failure"}) {
    for (const RunEvent& event : history.events) {
      if (event.timeline == timeline && event.kind == kind) {
        const auto column = static_cast<size_t>(columns.column_of(event.step));
        marks.resize(std::max(marks.size(), column + 1), ' ');
        marks[column] = kind.front();
      }
    }
  }
  if (!marks.empty()) {
    out.put(row_title("events")).line(marks, Tone::Bad);
  }
}

void print_timeline(Terminal& out, const RunHistory& history, size_t index, int64_t bars) {
  const Timeline& timeline = history.timelines[index];
  out.line();
  out.line(title_of(timeline), Tone::Strong);
  if (timeline.last_step < timeline.first_step) {
    return;
  }
  const RunEvent* event = history.main_event();
  event = event != nullptr && event->timeline == index ? event : nullptr;
  const StepColumns columns(timeline.first_step, timeline.last_step, bars);
  print_measures(out, timeline, columns, event);
  print_marks(out, history, index, columns);
  if (event != nullptr && timeline.last_step - timeline.first_step >= bars) {
    const int64_t first = std::max(std::min(event->lead_up_from, event->step - bars + 1),
                                   std::min(timeline.first_step, event->step));
    out.line();
    out.line(cat("steps ", first, " to ", event->step, ", up to the ", event->kind), Tone::Strong);
    print_measures(out, timeline, StepColumns(first, event->step, bars), event);
  }
}

void print_event(Terminal& out, const RunHistory& history, const RunEvent& event) {
  const std::string& watcher = history.timelines[event.timeline].name;
  const bool has_step = event.message.starts_with(cat("step ", event.step, " "));
  out.put("  ")
      .put(event.kind, event.kind == "failure" ? Tone::Bad : Tone::Caution)
      .line(cat(has_step ? "" : cat(" at step ", event.step),
                history.timelines.size() > 1 ? " of " + watcher : "",
                event.ranks.empty() ? "" : " on " + numbered("rank", event.ranks),
                event.message.empty() ? "" : ": " + event.message));
  for (const std::string& sentence : lead_up_of(event)) {
    out.put("    = ", Tone::Margin)
        .line(sentence, event.moves.empty() ? Tone::Plain : Tone::Strong);
  }
  if (!event.trace.empty()) {
    out.put("    = ", Tone::Margin).line("its trace is " + event.trace);
  }
}

void print_events(Terminal& out, const RunHistory& history) {
  const std::vector<RunEvent>& events = history.events;
  out.line();
  out.line(events.empty() ? "no events: no failure, spike, handled step or warning" : "events",
           events.empty() ? Tone::Plain : Tone::Strong);
  int64_t left_out = 0;
  for (size_t at = 0; at < events.size(); ++at) {
    const bool is_at_end = at < kEventsAtEachEnd || at + kEventsAtEachEnd >= events.size();
    if (!is_at_end && &events[at] != history.main_event()) {
      ++left_out;
      continue;
    }
    if (left_out > 0) {
      out.line(cat("  and ", std::exchange(left_out, 0), " more, which --format json lists"));
    }
    print_event(out, history, events[at]);
  }
}

void print_run(Terminal& out, const RunHistory& history, int64_t bars) {
  out.put(listed(history.files, 2), Tone::Strong).line(": " + state_of(history));
  const std::vector<size_t> shown = history.timelines_to_show(kMostTimelinesShown);
  for (const size_t index : shown) {
    print_timeline(out, history, index, bars);
  }
  print_events(out, history);
  out.notes(history.notes);
  if (const size_t more = history.timelines.size() - shown.size(); more > 0) {
    out.notes({cat("--format json has ", more, " more watchers")});
  }
}

}  // namespace

void write_text(Terminal& out, const HistoryReport& report, int64_t columns) {
  const int64_t bars =
      std::clamp(std::max<int64_t>(columns, 0) - kTitleColumns, kFewestBars, kMostBars);
  for (const RunHistory& history : report.runs) {
    if (&history != report.runs.data()) {
      out.line();
    }
    print_run(out, history, bars);
  }
  out.notes(report.notes);
}

void write_lead_up(Terminal& out, const RunHistory& history) {
  const RunEvent* event = history.main_event();
  if (event == nullptr || event->lead_up_from == event->step) {
    return;
  }
  out.put("history", Tone::Strong).line(cat(": steps ", event->lead_up_from, " to ", event->step));
  const StepColumns columns(event->lead_up_from, event->step, kBarsInFinding);
  for (const Measure measure : {Measure::Loss, Measure::GradientNorm, Measure::ParameterNorm,
                                Measure::LearningRate, Measure::LossScale}) {
    const auto& curves = history.timelines.front().curves;
    const Curve curve =
        between(curves[static_cast<size_t>(measure)], columns.first(), columns.last());
    // The norm of the weights stands in for that of the gradients.
    const bool is_spare = measure == Measure::ParameterNorm &&
                          !curves[static_cast<size_t>(Measure::GradientNorm)].empty();
    if (!is_spare && !is_constant(curve)) {
      print_curve(out, title_of(measure), curve, columns, true);
    }
  }
  if (!event->moves.empty()) {
    out.line("  " + lead_up_of(*event).front());
  }
  out.line();
}

}  // namespace nanhunt
