#include "bisect/compiler_finding.h"

#include <algorithm>

#include "blame/trail_gap.h"
#include "causes/compiler.h"
#include "diagnose/fault.h"
#include "diagnose/find_fault.h"

namespace nanhunt {
namespace {

// Where the what-if gives birth to the NaN or Inf.
std::optional<Finding> birth_under(Replay& base, const CompiledFailure& failure,
                                   const Reproduction& search) {
  Replay trial(base, optimised(base.trace(), search.optimisations));
  trial.run();
  try {
    const std::optional<Symptom> symptom = find_symptom(trial);
    const bool has_outputs = symptom && !symptom->outputs.empty();
    const Trail trail = follow_trail(
        trial, has_outputs ? starts_of(trial, *symptom)
                           : std::vector{start_at(trial, failure.bad.front()->view, kBad)});
    const Event* event = first_fault(trial, trail);
    if (event == nullptr || event->kind == Event::Kind::Leaf) {
      return std::nullopt;
    }
    Finding finding = describe_fault(trial, trail, *event).finding;
    if (has_outputs) {
      finding.symptom = "in the what-if, it " + describe(trial, *symptom);
    }
    // The compiler need not round the same elements as the what-if does.
    finding.samples.reset();
    finding.members.clear();
    return finding;
  } catch (const Unavailable&) {
    return std::nullopt;
  }
}

// The op that makes a result need not be where its NaN was born, so this points at the region.
Finding at_first_result(const Trace& trace, const CompiledFailure& failure) {
  const CompiledResult& first = *failure.bad.front();
  const int op = trace.producer(first.view.value);
  const int stack = trace.regions[failure.regions.front()].stack;
  Finding finding;
  add_step(trace, finding);
  finding.phase = trace.site(op).phase;
  finding.op = summarize(trace, op, first.recorded, first.view.value);
  const Frame* call = trace.location_in(stack);
  finding.location = call == nullptr ? finding.op->location : std::optional(*call);
  finding.label = cat("`", first.name, "` has ", to_string(first.recorded));
  finding.symptom = cat("it gives `", first.name, "`");
  return finding;
}

}  // namespace

std::optional<Finding> compiler_finding(Session& session, Replay& base,
                                        const std::optional<Symptom>& symptom) {
  const Trace& trace = base.trace();
  const std::optional<CompiledFailure> failure = find_compiled_failure(base, symptom);
  if (!failure) {
    return std::nullopt;
  }
  session.set_task("trying what compilers do");
  const std::optional<Reproduction> search =
      base.has_run() ? std::optional(reproduce(base, *failure)) : std::nullopt;
  const bool is_reproduced = search && !search->optimisations.empty();
  // Other random numbers would explain the difference as well.
  if (!is_reproduced && std::ranges::any_of(trace.regions, &Region::redrawn)) {
    return std::nullopt;
  }
  std::optional<Finding> finding =
      is_reproduced ? birth_under(base, *failure, *search) : std::nullopt;
  if (!finding) {
    finding = at_first_result(trace, *failure);
  }
  blame_compiler(trace, *failure, search ? &*search : nullptr, *finding);
  return finding;
}

}  // namespace nanhunt
