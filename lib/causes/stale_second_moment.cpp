// A gradient far above its second moment shows nothing by itself, since every spike has one. The
// moment is the cause only if an update that it let through did the harm.
#include <algorithm>

#include "blame/elements.h"
#include "causes/origins.h"
#include "causes/rules.h"
#include "spike/bursts.h"

namespace nanhunt::rules {
namespace {

// Relative to a settled optimizer's update. With decay rates of 0.9 and 0.95, one from v = 0 is
// 1.95.
constexpr double kLargeUpdate = 1.8;
constexpr double kStaleExcess = 2.5;

// The updates whose figure is at least half of the largest, in falling order.
Updates worst_by(double Update::*figure, Updates updates) {
  std::ranges::stable_sort(updates, std::greater<>(), figure);
  const double least = updates.empty() ? 0 : updates.front()->*figure / 2;
  std::erase_if(updates, [&](const Update* update) { return update->*figure < least; });
  return updates;
}

// The update to name in the report: one with a burst in the history, and then the largest tensor.
const Update& best_example(SpikeContext& context, const Updates& updates, const Bursts& bursts) {
  return **std::ranges::max_element(updates, {}, [&](const Update* update) {
    return std::pair(bursts.contains(update), context.trace.layout(update->parameter->view).size());
  });
}

std::string size_of_update(const SpikeContext& context, const Update& update) {
  const std::string& name = update.parameter->name;
  if (context.loss_has_risen() && update.last_size >= kLargeUpdate) {
    return cat("the last update of `", name, "` was ", roughly(update.last_size),
               " times the size of a settled one");
  }
  return cat("the root mean of g²/v is ", roughly(update.excess), " for `", name,
             "`, where about 1 is usual");
}

SpikeExplanation blame_moment(SpikeContext& context, const Updates& stale,
                              const std::string& proof) {
  const Trace& trace = context.trace;
  const Bursts bursts = find_bursts(context, context.updates());
  const Update& example = best_example(context, stale, bursts);
  OriginExplanation at_origin{
      origin_at(trace, OriginKind::State, first_reader_of(trace, example.second->view.value)),
      "Clip the update as Adafactor does, lower the second moment's decay rate (beta_2), or raise "
      "epsilon; bring a new input or loss term in with a warm-up"};
  at_origin.origin.name = example.second->name;
  at_origin.origin.label = cat("`", example.second->name, "` lags behind the squared gradients");
  if (bursts.contains(&example)) {
    at_origin.origin.step = bursts.at(&example);
  }
  at_origin.origin.confirmed = {true, ""};
  std::vector<std::string> names(stale.size());
  std::ranges::transform(stale, names.begin(),
                         [](const Update* update) { return update->second->name; });
  SpikeExplanation found{
      .explanation =
          {{.headline = "an adaptive optimizer's update was far too large for its gradient history",
            .label = size_of_update(context, example),
            .advice = at_origin.advice,
            .notes = {proof},
            .details = {{"states", names},
                        {"update_excess", example.excess},
                        {"last_update_size", example.last_size}}},
           {.at_origin = at_origin}},
      .op = example.op,
      .confirmed = {true, ""}};
  if (stale.size() > 1) {
    found.explanation.notes.push_back("the moments that lag are " + listed(names, 4));
  }
  if (const std::optional<Outliers>& outliers = context.outliers()) {
    found.explanation.notes.push_back(cat("the batch and the state together: the harm shows in ",
                                          numbered("row", outliers->rows),
                                          ", and is gone once the update is undone"));
  }
  return found;
}

std::string parameters_of(const Updates& updates) {
  return updates.size() == 1 ? cat("`", updates.front()->parameter->name, "`")
                             : counted(std::ssize(updates), "parameter");
}

// A first moment still holds the last update, so that can be measured and taken back.
std::optional<SpikeExplanation> by_last_update(SpikeContext& context) {
  const Updates all =
      context.updates_with([](const Update& update) { return update.last_size >= kLargeUpdate; });
  Updates large = worst_by(&Update::last_size, all);
  LineSearch back = large.empty() ? LineSearch{} : take_back(context, large);
  if (!context.removes_rise(back.loss) && all.size() > large.size()) {
    large = all;
    back = take_back(context, large);
  }
  if (!large.empty() && !back.loss.value) {
    throw Unavailable(back.loss.reason);
  }
  if (!context.removes_rise(back.loss)) {
    return std::nullopt;
  }
  const std::string edit = cat(last_updates(back.multiple), " of ", parameters_of(large));
  return blame_moment(context, large, context.on_replay(edit + " taken back", back.loss));
}

// For an optimizer without a first moment, or where that cancels out as the weights oscillate. The
// history must show that the gradients burst first, and this step's update must undo the overshoot.
std::optional<SpikeExplanation> by_overshoot(SpikeContext& context) {
  const Bursts bursts = find_bursts(context, context.updates());
  const Updates burst = context.updates_with([&](const Update& update) {
    return update.excess >= kStaleExcess && bursts.contains(&update);
  });
  if (burst.empty()) {
    return std::nullopt;
  }
  const LineSearch best = UpdateTrial(context, burst).best_share();
  if (!context.removes_rise(best.loss)) {
    return std::nullopt;
  }
  return blame_moment(
      context, burst,
      context.on_replay(cat("the overshoot of ", parameters_of(burst), " undone by ",
                            number(best.multiple), " times this step's update"),
                        best.loss));
}

// The harm may come from this step's own update. It must then exceed any rise so far.
std::optional<SpikeExplanation> by_next_update(SpikeContext& context) {
  const Updates stale = worst_by(&Update::excess, context.updates_with([](const Update& update) {
    return update.excess >= kStaleExcess;
  }));
  if (stale.empty() || context.outliers()) {
    return std::nullopt;
  }
  UpdateTrial trial(context, stale);
  const Measured whole = trial.scaled(1);
  const Measured clipped = trial.clipped();
  const double harm = whole.value.value_or(0) - context.loss();
  if (!clipped.value || harm < std::max(3 * context.level().noise, 2 * context.rise()) ||
      *clipped.value - context.loss() > harm / 4) {
    return std::nullopt;
  }
  SpikeExplanation found =
      blame_moment(context, stale,
                   cat(context.on_replay("this step's update of " + parameters_of(stale), whole),
                       "; with that update clipped, it is ", roughly(*clipped.value)));
  if (context.is_of_loss()) {
    found.explanation.notes.emplace_back(
        "the batch and the state together: the loss and its gradients rose first, for another "
        "reason, and the update makes far more of that");
  }
  return found;
}

}  // namespace

std::optional<SpikeExplanation> stale_second_moment(SpikeContext& context) {
  if (!context.why_unusable().empty() || context.is_harmed_by_attention()) {
    return std::nullopt;
  }
  if (context.updates().empty()) {
    throw Unavailable(context.update_op() == kNone ? "the step makes no update"
                                                   : "the update cannot be replayed");
  }
  std::optional<SpikeExplanation> found;
  if (context.loss_has_risen()) {
    found = by_last_update(context);
    found = found ? found : by_overshoot(context);
  }
  return found ? found : by_next_update(context);
}

}  // namespace nanhunt::rules
