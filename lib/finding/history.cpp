#include "finding/history.h"

#include <algorithm>
#include <set>

#include "finding/wording.h"

namespace nanhunt {
namespace {

constexpr size_t kParametersNamed = 3;

std::string names_of(const ParameterMove& move) {
  std::vector<std::string> names;
  for (const MovedParameter& parameter : move.parameters) {
    if (names.size() < kParametersNamed) {
      names.push_back(cat("`", parameter.name, "`"));
    }
  }
  if (move.count > std::ssize(names)) {
    names.push_back(cat(move.count - std::ssize(names), " more"));
  }
  return listed(names);
}

std::string sentence_of(const ParameterMove& move, bool is_earliest) {
  const MovedParameter& most = move.parameters.front();
  const char* norm = move.measure == Measure::GradientNorm ? "gradient norm" : "norm";
  const std::string change =
      cat(" went from ", number(most.usual), " to ", number(most.value),
          move.step - move.after > 1 ? cat(" between steps ", move.after, " and ") : " at step ",
          move.step);
  if (move.kind == MoveKind::Together && 2 * move.count > move.total) {
    return cat(is_earliest ? "no parameter moved first; " : "then ",
               move.count == move.total ? "all " : cat(move.count, " of "), move.total,
               " moved together, `", most.name, "` the most: its ", norm, change);
  }
  const std::string detail =
      (move.count == 1 ? cat("its ", norm) : cat("the ", norm, " of `", most.name, "`")) + change;
  if (move.kind == MoveKind::Gradual) {
    return cat("no parameter moved first; ", names_of(move), " grew most: ", detail);
  }
  if (!is_earliest) {
    return cat("then ", names_of(move), " moved: ", detail);
  }
  return move.kind == MoveKind::First ? cat(names_of(move), " moved first: ", detail)
                                      : cat("no parameter moved first; ", names_of(move),
                                            " moved together, of ", move.total, ": ", detail);
}

}  // namespace

const RunEvent* RunHistory::main_event() const {
  for (const char* kind : {"failure", "spike", "end"}) {
    if (const auto found = std::ranges::find(events, kind, &RunEvent::kind);
        found != events.end()) {
      return &*found;
    }
  }
  return nullptr;
}

std::vector<size_t> RunHistory::timelines_to_show(size_t most) const {
  std::set<size_t> chosen;
  if (const RunEvent* chief = main_event()) {
    chosen.insert(chief->timeline);
  }
  for (const RunEvent& event : events) {
    if (event.has_lead_up() && chosen.size() < most) {
      chosen.insert(event.timeline);
    }
  }
  for (size_t end = timelines.size(); end > 0 && chosen.size() < most; --end) {
    chosen.insert(end - 1);
  }
  return {chosen.begin(), chosen.end()};
}

std::string title_of(Measure measure) {
  std::string title = name_in(kMeasureNames, measure);
  std::ranges::replace(title, '_', ' ');
  return title;
}

std::string title_of(const Timeline& timeline) {
  return cat(timeline.name.empty() ? "the training" : timeline.name,
             timeline.framework.empty() ? "" : cat(" (", timeline.framework, ")"),
             timeline.rank_losses.empty() ? "" : cat(" on ", timeline.rank_losses.size(), " ranks"),
             timeline.last_step < timeline.first_step
                 ? ": no loss, norm or rate was seen"
                 : cat(", steps ", timeline.first_step, " to ", timeline.last_step));
}

std::string state_of(const RunHistory& history) {
  if (!history.checked) {
    return "the steps that this trace knows of";
  }
  const std::string checked = counted(*history.checked, "step") + " checked";
  return history.complete ? checked + "; it has ended"
                          : cat("at least ", checked, "; it is still running, or was killed");
}

std::vector<std::string> lead_up_of(const RunEvent& event) {
  std::vector<std::string> sentences;
  if (const std::optional<RankDeparture>& left = event.departure) {
    sentences.push_back(cat(numbered("rank", left->ranks), " left the others first: at step ",
                            left->step, " the loss of rank ", left->ranks.front(), " was ",
                            number(left->value), ", and theirs up to ", number(left->others)));
  }
  for (const ParameterMove& move : event.moves) {
    sentences.push_back(sentence_of(move, &move == event.moves.data()));
  }
  if (event.has_lead_up() && event.moves.empty()) {
    sentences.emplace_back(event.has_norms ? "no parameter is seen to move before it"
                                           : "the norms of the parameters before it are not known");
  }
  return sentences;
}

}  // namespace nanhunt
