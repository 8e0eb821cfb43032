#include "causes/spike_context.h"

#include <algorithm>
#include <iomanip>

#include "causes/optimizer_origins.h"

namespace nanhunt {

void SpikeContext::leave_open(std::string_view cause, const std::string& reason) {
  limits.push_back(cat("`", cause, "` can be neither shown nor ruled out: ", reason));
}

const std::optional<Outliers>& SpikeContext::outliers() {
  if (!outliers_) {
    outliers_.emplace(why_unusable().empty() ? find_outliers(*this) : std::nullopt);
  }
  return *outliers_;
}

const std::optional<GrownAttention>& SpikeContext::grown_attention() {
  if (!attention_) {
    attention_.emplace(why_unusable().empty() ? find_grown_attention(*this) : std::nullopt);
  }
  return *attention_;
}

bool SpikeContext::is_harmed_by_attention() {
  const std::optional<GrownAttention>& grown = grown_attention();
  return grown && grown->has_harmed;
}

const std::vector<Update>& SpikeContext::updates() {
  if (!updates_) {
    updates_ = why_unusable().empty() ? measure_updates(*this) : std::vector<Update>{};
  }
  return *updates_;
}

Updates SpikeContext::updates_with(const std::function<bool(const Update&)>& test) {
  Updates chosen;
  for (const Update& update : updates()) {
    if (test(update)) {
      chosen.push_back(&update);
    }
  }
  return chosen;
}

const LineSearch& SpikeContext::taken_back() {
  if (!taken_back_) {
    const Updates all = updates_with([](const Update& update) { return update.first != nullptr; });
    const std::string why_not = why_unusable().empty() ? kEarlierSteps : why_unusable();
    taken_back_ = all.empty() ? LineSearch{{std::nullopt, why_not}} : take_back(*this, all);
  }
  return *taken_back_;
}

int SpikeContext::update_op() const {
  for (const Output& output : trace.outputs) {
    const Input* state = trace.earlier_version(output);
    if (state != nullptr && state->role == InputRole::Parameter &&
        !trace.is_leaf(output.view.value)) {
      return trace.producer(output.view.value);
    }
  }
  return kNone;
}

std::string SpikeContext::on_replay(const std::string& with, const Measured& measured) const {
  return measured.value
             ? cat("with ", with, ", the loss is ", roughly(*measured.value), " on replay")
             : cat("no replay with ", with, " is possible: ", measured.reason);
}

void SpikeExplanation::state(const Trace& trace, Finding& finding) const {
  if (op != kNone) {
    finding.op = summarize(trace, op);
    finding.phase = trace.site(op).phase;
    finding.location = finding.op->location;
    finding.stack = trace.stack(op);
  }
  if (explanation.at_origin) {
    finding.origin = explanation.at_origin->origin;
  }
  finding.samples = samples;
  finding.samples_verified = samples ? confirmed.holds : std::nullopt;
  finding.confirmed = confirmed;
  finding.stopgap = stopgap;
  finding.fix = {explanation.advice,
                 {std::nullopt, "one step cannot show what a remedy does to a whole run"}};
}

std::string last_updates(double multiple) {
  if (multiple < 1) {
    return "half of the last update";
  }
  return multiple == 1 ? "the last update" : cat(number(multiple), " times the last update");
}

std::string roughly(double value) {
  const bool is_plain = std::fabs(value) >= 100 && std::fabs(value) < 1e6;
  return is_plain ? cat(std::lround(value)) : cat(std::setprecision(3), value);
}

}  // namespace nanhunt
