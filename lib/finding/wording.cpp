#include "finding/wording.h"

#include <algorithm>
#include <cstdio>
#include <iomanip>

namespace nanhunt {

std::string number(double value) {
  if (std::isnan(value)) {
    return "NaN";
  }
  if (std::isinf(value)) {
    return value > 0 ? "Inf" : "-Inf";
  }
  if (value == std::round(value) && std::fabs(value) < 1e7) {
    return std::to_string(static_cast<int64_t>(value));
  }
  std::array<char, 32> text{};
  for (int digits = 4; digits <= 17; ++digits) {
    std::snprintf(text.data(), text.size(), "%.*g", digits, value);
    const double shown = std::strtod(text.data(), nullptr);
    if (shown != std::round(shown) || std::fabs(shown) >= 1000) {
      break;
    }
  }
  return text.data();
}

std::string number(std::complex<double> value) {
  if (value.imag() == 0) {
    return number(value.real());
  }
  return cat("(", number(value.real()), value.imag() < 0 ? "" : "+", number(value.imag()), "i)");
}

std::string in_bytes(int64_t bytes) {
  constexpr std::array<const char*, 5> kUnits = {" B", " kB", " MB", " GB", " TB"};
  auto size = static_cast<double>(bytes);
  size_t unit = 0;
  for (; size >= 999.5 && unit + 1 < kUnits.size(); ++unit) {
    size /= 1000;
  }
  return cat(std::setprecision(3), size, kUnits[unit]);
}

std::string counted(int64_t count, const std::string& noun) {
  const char* plural = noun.ends_with('s') || noun.ends_with('x') ? "es" : "s";
  return cat(count, " ", noun, count == 1 ? "" : plural);
}

std::string listed(const std::vector<std::string>& items, size_t most) {
  std::vector<std::string> shown(items.begin(), items.begin() + std::min(items.size(), most));
  if (items.size() > most) {
    shown.push_back(cat(items.size() - most, " more"));
  }
  std::string text;
  for (size_t i = 0; i < shown.size(); ++i) {
    if (i > 0) {
      text += i + 1 == shown.size() ? " and " : ", ";
    }
    text += shown[i];
  }
  return text;
}

std::string numbered(const std::string& noun, const std::vector<int64_t>& numbers) {
  std::vector<std::string> items;
  items.reserve(numbers.size());
  for (const int64_t entry : numbers) {
    items.push_back(std::to_string(entry));
  }
  return cat(noun, numbers.size() == 1 ? " " : "s ", listed(items));
}

std::string to_string(const Counts& counts) {
  std::string text;
  for (const auto& [count, name] :
       {std::pair{counts.nan, " NaN"}, std::pair{counts.posinf, " +Inf"},
        std::pair{counts.neginf, " -Inf"}}) {
    if (count > 0) {
      text += cat(text.empty() ? "" : ", ", count, name);
    }
  }
  return text.empty() ? "finite" : text;
}

std::string short_location(const Frame& frame) {
  return cat(frame.file.substr(frame.file.find_last_of("/\\") + 1), ":", frame.line);
}

const Frame& innermost(const Frame& frame) {
  return frame.library ? *frame.library : frame;
}

std::string describe(const Disagreement& disagreement) {
  return cat(disagreement.subject, " gave ", disagreement.recorded, " when recorded, but ",
             disagreement.replayed, " on replay");
}

std::string measure_of(const Spike& spike) {
  std::string words = "the " + spike.measure;
  std::ranges::replace(words, '_', ' ');
  return words;
}

std::string describe(const Spike& spike) {
  if (spike.measure == "learning_rate") {
    return cat("the learning rate fell to ", number(spike.value));
  }
  const char* verb = spike.is_climb ? " climbed to " : " jumped to ";
  return cat(measure_of(spike), verb, number(spike.value), ", from about ", number(spike.usual),
             spike.is_climb ? cat(" at step ", spike.since) : "");
}

OpSummary summarize(const Trace& trace, int op, const Counts& counts, int value) {
  const Site& site = trace.site(op);
  OpSummary summary{op, site.name, site.scope, site.label, site.phase, {}, counts, {}};
  if (value != kNone) {
    summary.type = trace.type(trace.result_of(value).view);
  } else if (!trace.results(op).empty()) {
    summary.type = trace.type(trace.results(op).front().view);
  } else if (const Body* body = trace.body(op); body != nullptr && !body->outputs().empty()) {
    summary.type = body->type(body->outputs().front());
  }
  summary.location = trace.full_location(op);
  return summary;
}

OpTally tally_ops(const Trace& trace) {
  OpTally tally{trace.op_count(), 0, {}};
  for (int op = 0; op < trace.op_count(); ++op) {
    if (trace.site(op).is_stored()) {
      ++tally.opaque;
      ++tally.opaque_by_name[trace.site(op).name];
    }
  }
  return tally;
}

Report report_on(const Trace& trace) {
  Report report;
  report.trace = trace.path;
  report.step = trace.summary.step;
  report.ops = tally_ops(trace);
  return report;
}

std::string op_and_location(const Trace& trace, int op) {
  const std::optional<Frame> place = trace.full_location(op);
  return trace.site(op).name + (place ? " (" + short_location(innermost(*place)) + ")" : "");
}

const Input* input_of(const Trace& trace, int value) {
  const auto found =
      std::ranges::find(trace.inputs, value, [](const Input& input) { return input.view.value; });
  return found == trace.inputs.end() ? nullptr : &*found;
}

}  // namespace nanhunt
