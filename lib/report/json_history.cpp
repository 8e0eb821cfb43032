#include "report/json_history.h"

#include "graph/site.h"
#include "report/json.h"

namespace nanhunt {
namespace {

Json point_json(const CurvePoint& point) {
  return {{"step", point.step}, {"value", json_number(point.value)}};
}

Json curve_json(const Curve& curve) {
  Json steps = Json::array();
  Json values = Json::array();
  for (const CurvePoint& point : curve) {
    steps.push_back(point.step);
    values.push_back(json_number(point.value));
  }
  const std::optional<Extremes> extremes = extremes_of(curve);
  return {{"lowest", extremes ? point_json(extremes->lowest) : Json()},
          {"highest", extremes ? point_json(extremes->highest) : Json()},
          {"steps", std::move(steps)},
          {"values", std::move(values)}};
}

Json measures_json(const Curves& curves, int64_t first_step) {
  Json measures = Json::object();
  for (size_t measure = 0; measure < curves.size(); ++measure) {
    if (const Curve curve = between(curves[measure], first_step, INT64_MAX); !curve.empty()) {
      measures[name_in(kMeasureNames, measure)] = curve_json(curve);
    }
  }
  return measures;
}

Json timeline_json(const Timeline& timeline) {
  Json ranks = Json::array();
  for (const auto& [rank, losses] : timeline.rank_losses) {
    ranks.push_back({{"rank", rank}, {"loss", curve_json(losses)}});
  }
  const bool has_steps = timeline.first_step <= timeline.last_step;
  return {{"name", timeline.name},
          {"framework", timeline.framework},
          {"first_step", has_steps ? Json(timeline.first_step) : Json()},
          {"last_step", has_steps ? Json(timeline.last_step) : Json()},
          {"measures", measures_json(timeline.curves, INT64_MIN)},
          {"ranks", std::move(ranks)}};
}

Json moves_json(const RunEvent& event) {
  Json moves = Json::array();
  for (const ParameterMove& move : event.moves) {
    Json parameters = Json::array();
    for (const MovedParameter& parameter : move.parameters) {
      parameters.push_back({{"name", parameter.name},
                            {"usual", json_number(parameter.usual)},
                            {"value", json_number(parameter.value)},
                            {"norm", curve_json(parameter.curve)}});
    }
    moves.push_back({{"kind", name_in(kMoveKindNames, move.kind)},
                     {"measure", name_in(kMeasureNames, move.measure)},
                     {"after", move.after},
                     {"step", move.step},
                     {"count", move.count},
                     {"total", move.total},
                     {"parameters", std::move(parameters)}});
  }
  return moves;
}

Json departure_json(const std::optional<RankDeparture>& departure) {
  if (!departure) {
    return nullptr;
  }
  return {{"ranks", departure->ranks},
          {"step", departure->step},
          {"loss", json_number(departure->value)},
          {"others", json_number(departure->others)}};
}

Json event_json(const RunEvent& event) {
  return {{"kind", event.kind},
          {"step", event.step},
          {"message", event.message},
          {"watcher", event.timeline},
          {"ranks", event.ranks},
          {"trace", or_null(event.trace)},
          {"lead_up_from", event.has_lead_up() ? Json(event.lead_up_from) : Json()},
          {"notes", lead_up_of(event)},
          {"moves", moves_json(event)},
          {"left_first", departure_json(event.departure)}};
}

Json moved_first(const RunEvent* event) {
  const bool is_clear =
      event != nullptr && !event->moves.empty() && event->moves.front().kind == MoveKind::First;
  return is_clear ? Json(event->moves.front().parameters.front().name) : Json();
}

}  // namespace

Json history_json(const RunHistory& history) {
  Json watchers = Json::array();
  for (const Timeline& timeline : history.timelines) {
    watchers.push_back(timeline_json(timeline));
  }
  Json events = Json::array();
  for (const RunEvent& event : history.events) {
    events.push_back(event_json(event));
  }
  return {{"id", history.run},
          {"files", history.files},
          {"checked", history.checked ? Json(*history.checked) : Json()},
          {"complete", history.complete},
          {"moved_first", moved_first(history.main_event())},
          {"notes", history.notes},
          {"events", std::move(events)},
          {"watchers", std::move(watchers)}};
}

Json history_json(const HistoryReport& report) {
  Json runs = Json::array();
  for (const RunHistory& history : report.runs) {
    runs.push_back(history_json(history));
  }
  return {{"report_version", kReportVersion}, {"notes", report.notes}, {"runs", std::move(runs)}};
}

Json lead_up_json(const RunHistory& history) {
  const RunEvent* event = history.main_event();
  if (event == nullptr || event->kind == "end") {
    return nullptr;
  }
  return {{"moved_first", moved_first(event)},
          {"notes", lead_up_of(*event)},
          {"moves", moves_json(*event)},
          {"measures", measures_json(history.timelines.front().curves, event->lead_up_from)}};
}

// On one line, since indented numbers would take several times the size of the log.
void write_json(std::ostream& out, const HistoryReport& report) {
  out << dump_json(history_json(report), -1) << '\n';
}

}  // namespace nanhunt
