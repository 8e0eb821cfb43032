#include "reduce/reduce.h"

#include <algorithm>
#include <utility>

#include "bisect/bisect.h"
#include "blame/compiled_failure.h"
#include "blame/retention.h"
#include "diagnose/find_fault.h"
#include "reduce/endings.h"
#include "session/verdict.h"

namespace nanhunt {
namespace {

constexpr int kFewOps = 20;
constexpr size_t kMostOpsToTellAll = 64;
constexpr int64_t kFewElements = 8;
constexpr int64_t kShortestWindow = 2;
constexpr int kMostTries = 3000;

Fault first_fault_of(Replay& replay) {
  const std::optional<Symptom> symptom = find_symptom(replay);
  const Verdict verdict = verdict_of(replay, symptom);
  const std::string& path = replay.trace().path;
  require(verdict != Verdict::Clean, "the step in ", path,
          " does not fail, so there is nothing to reduce; --whole copies it");
  require(!find_compiled_failure(replay, symptom), "the step in ", path,
          " fails only when it is compiled, and no part of it would; --whole copies it");
  std::optional<Fault> fault;
  try {
    fault = symptom && verdict == Verdict::Found ? find_fault(replay, *symptom) : std::nullopt;
  } catch (const Unavailable&) {
    // The recorded counts may still place it.
  }
  if (!fault && (verdict == Verdict::Found || !symptom)) {
    fault = find_recorded_fault(replay, symptom);
  }
  if (!fault) {
    fail("no op can be blamed in ", path, ", so there is nothing to reduce; --whole copies it");
  }
  return std::move(*fault);
}

// The roots, all that their NaN and Inf came from, and the ops within `depth` of those.
std::set<int> ops_near(const Replay& replay, const std::set<int>& roots, int depth,
                       bool follows_bad) {
  const Trace& trace = replay.trace();
  std::map<int, int> distances;
  const auto reach = [&](int op, int distance) {
    if (op != kNone && distance <= depth) {
      int& known = distances.emplace(op, distance).first->second;
      known = std::min(known, distance);
    }
  };
  for (const int root : roots) {
    reach(root, 0);
  }
  std::set<int> ops;
  while (!distances.empty()) {
    const auto entry = distances.extract(std::prev(distances.end()));
    ops.insert(entry.key());
    reach(trace.ops[entry.key()].forward, entry.mapped());
    trace.for_each_read(entry.key(), [&](int value) {
      const bool bad = follows_bad && replay.known_counts(value).value_or(Counts{}).bad() > 0;
      reach(trace.producer(value), entry.mapped() + (bad ? 0 : 1));
    });
  }
  return ops;
}

std::set<std::pair<std::string, int64_t>> related_lines(const Finding& finding) {
  std::set<std::pair<std::string, int64_t>> lines;
  for (const Related& related : finding.related) {
    lines.emplace(related.frame.file, related.frame.line);
  }
  return lines;
}

// A smaller trace that fails the same way.
struct Reproducer {
  Reproducer(Cut cut, const Settings& settings)
      : old_ops(std::move(cut.old_ops)),
        session(std::move(cut.trace), settings),
        replay(session.trace(), session.backend(), {.retention = keep_for_blame}),
        cutter(replay) {}

  const Trace& trace() const { return session.trace(); }
  int64_t size() const {
    int64_t elements = 0;
    for (const ValueInfo& value : trace().values) {
      elements += value.size;
    }
    return elements;
  }

  std::vector<int> old_ops;  // For each op, its number in the whole step.
  Session session;
  Replay replay;
  Cutter cutter;
  Finding finding;
  bool has_real_values = true;
};

class Reducer {
 public:
  Reducer(Replay& base, const Fault& fault, Settings settings)
      : base_(base), fault_(fault), settings_(std::move(settings)) {
    settings_.threads = 1;
    settings_.on_progress = nullptr;
    const int op = fault.finding.op ? fault.finding.op->index : kNone;
    const std::vector<int> function = differentiated_ops(base.trace(), op);
    needed_.insert(function.begin(), function.end());
    needed_.insert({op, op == kNone ? kNone : written_op(base.trace(), op)});
  }

  // Null if no part of the step fails the same way.
  std::unique_ptr<Reproducer> run() {
    Cutter cutter(base_);
    const std::vector<Ending> endings = endings_for(base_, fault_);
    if (!cut_out(cutter, endings)) {
      tells_all_ = false;
      if (!cut_out(cutter, endings)) {
        return nullptr;
      }
    }
    shrink();
    if (best_->trace().op_count() > kFewOps) {
      tells_all_ = false;
      shrink();
    }
    return std::move(best_);
  }

 private:
  bool is_same_fault(const Reproducer& candidate) const {
    const Finding& was = fault_.finding;
    const Finding& now = candidate.finding;
    const bool same_op =
        was.op && now.op ? candidate.old_ops[now.op->index] == was.op->index : !was.op && !now.op;
    const bool keeps_proofs =
        !best_ || ((now.confirmed.holds == true || best_->finding.confirmed.holds != true) &&
                   (now.fix.verified.holds == true || best_->finding.fix.verified.holds != true));
    return same_op && now.cause == was.cause && now.phase == was.phase &&
           now.tensor == was.tensor &&
           (!tells_all_ || (keeps_proofs && now.gradient_of == was.gradient_of &&
                            related_lines(now) == related_lines(was)));
  }

  std::unique_ptr<Reproducer> attempt(Cutter& cutter, const CutPlan& plan) {
    if (++tries_ > kMostTries) {
      return nullptr;
    }
    try {
      Cut cut = cutter.cut(plan);
      if (cut.hides_nan && tells_all_) {
        return nullptr;
      }
      auto candidate = std::make_unique<Reproducer>(std::move(cut), settings_);
      candidate->has_real_values =
          (!best_ || best_->has_real_values) && plan.window.length == 0 && plan.flattened == kNone;
      for (int& origin : candidate->old_ops) {
        origin = best_ ? best_->old_ops[origin] : origin;
      }
      const Report report = bisect_step(candidate->session);
      if (report.findings.empty()) {
        return nullptr;
      }
      candidate->finding = report.findings.front();
      return is_same_fault(*candidate) ? std::move(candidate) : nullptr;
    } catch (const Error&) {
      return nullptr;  // The parts do not fit together.
    } catch (const Unavailable&) {
      return nullptr;
    }
  }

  // Includes ever more ops before the birth, until the cut reproduces the fault.
  bool cut_out(Cutter& cutter, const std::vector<Ending>& endings) {
    const Trace& trace = base_.trace();
    std::vector<size_t> tried(endings.size(), SIZE_MAX);
    for (int depth = 0; depth <= 2 * trace.op_count(); depth += 1 + depth / 2) {
      for (size_t index = 0; index < endings.size(); ++index) {
        const Ending& ending = endings[index];
        std::set<int> roots = needed_;
        roots.insert({fault_.event.place.op, ending.raised ? ending.raised->op : kNone});
        for (const auto& [output, box] : ending.outputs) {
          roots.insert(trace.producer(output.view.value));
        }
        const CutPlan plan{.ops = ops_near(base_, roots, depth, tells_all_),
                           .ending = ending,
                           .history = trace.history};
        if (std::exchange(tried[index], plan.ops.size()) == plan.ops.size() ||
            (tells_all_ && plan.ops.size() > kMostOpsToTellAll)) {
          continue;
        }
        best_ = attempt(cutter, plan);
        if (best_) {
          return true;
        }
      }
    }
    return false;
  }

  CutPlan unchanged() const {
    CutPlan plan{.ops = {}, .ending = ending_of(best_->trace()), .history = best_->trace().history};
    for (int op = 0; op < best_->trace().op_count(); ++op) {
      plan.ops.insert(op);
    }
    return plan;
  }

  // Goes on from the smallest of the plans that keep the fault.
  bool adopt(const std::vector<CutPlan>& plans) {
    std::unique_ptr<Reproducer> chosen;
    for (const CutPlan& plan : plans) {
      std::unique_ptr<Reproducer> candidate = attempt(best_->cutter, plan);
      if (candidate && (!chosen || candidate->size() < chosen->size())) {
        chosen = std::move(candidate);
      }
    }
    if (!chosen) {
      return false;
    }
    best_ = std::move(chosen);
    return true;
  }

  void shrink() {
    // Where the kernel is at fault or unknown, only its real operands show anything.
    const Cause& cause = cause_of(fault_.finding);
    const bool may_change_values =
        !cause.blames(Culprit::Kernel) && !cause.blames(Culprit::Unexplained);
    drop_history();
    for (int64_t before = INT64_MAX; best_->size() < before;) {
      before = best_->size();
      drop_ops();
      halve_ending();
      if (may_change_values) {
        halve_contractions();
        flatten_leaves();
      }
    }
    CutPlan plan = unchanged();
    plan.keeps_recording = false;
    if (may_change_values && !best_->trace().stored.empty()) {
      adopt({plan});
    }
  }

  void drop_history() {
    CutPlan plan = unchanged();
    plan.history.clear();
    if (best_->trace().history.empty() || adopt({plan})) {
      return;
    }
    plan = unchanged();
    for (EarlierStep& step : plan.history) {
      step.parameter_norms.clear();
      step.gradient_norms.clear();
    }
    while (adopt({plan}) && plan.history.size() > 1) {
      plan = unchanged();
      plan.history.erase(plan.history.begin(), plan.history.begin() + std::ssize(plan.history) / 2);
    }
  }

  // Causes need the forward op of each gradient op, so it is dropped only after those are.
  bool can_drop(int op) const {
    const Trace& trace = best_->trace();
    const bool explains = tells_all_ && std::ranges::count(trace.ops, op, &Op::forward) > 0;
    return !explains && !(trace.raised && trace.raised->op == op) &&
           !needed_.contains(best_->old_ops[op]);
  }

  // Long runs of ops first, then ever shorter ones.
  void drop_ops() {
    for (int run = std::max(best_->trace().op_count() / 2, 1); run > 0; run /= 2) {
      for (int first = 0; first < best_->trace().op_count();) {
        CutPlan plan = unchanged();
        const size_t dropped = std::erase_if(
            plan.ops, [&](int op) { return op >= first && op < first + run && can_drop(op); });
        if (dropped == 0 || !adopt({plan})) {
          first += run;
        }
      }
    }
  }

  void halve_ending() {
    const auto box_in = [](CutPlan& plan) -> Box* {
      if (!plan.ending.raised) {
        return &plan.ending.outputs.front().second;
      }
      return plan.ending.raising_slots.empty() ? nullptr
                                               : &plan.ending.raising_slots.front().second;
    };
    for (size_t axis = 0;;) {
      std::vector<CutPlan> halves(2, unchanged());
      const Box* box = box_in(halves[0]);
      if (box == nullptr || axis >= box->shape.size()) {
        return;
      }
      const int64_t length = box->shape[axis];
      box_in(halves[0])->set(axis, 0, length / 2);
      box_in(halves[1])->set(axis, length / 2, length - length / 2);
      const int64_t before = best_->size();
      if (length < 2 || !adopt(halves) || best_->size() >= before) {
        ++axis;
      }
    }
  }

  void halve_contractions() {
    std::set<int64_t> tried;
    while (true) {
      int64_t longest = 0;
      for (const Body& body : best_->trace().bodies) {
        for (const int64_t length : contracted_lengths(body)) {
          longest = tried.contains(length) ? longest : std::max(longest, length);
        }
      }
      if (longest <= kShortestWindow) {
        return;
      }
      tried.insert(longest);
      const int64_t half = (longest + 1) / 2;
      std::vector<CutPlan> plans;
      for (const int64_t first : {int64_t{0}, longest - half, (longest - half) / 2}) {
        CutPlan& plan = plans.emplace_back(unchanged());
        plan.window = {longest, first, half};
        plan.keeps_recording = false;
      }
      adopt(plans);
    }
  }

  void flatten_leaves() {
    for (int leaf = 0; best_->trace().is_leaf(leaf); ++leaf) {
      if (best_->trace().leaves[leaf].size > kFewElements) {
        CutPlan plan = unchanged();
        plan.flattened = leaf;
        plan.keeps_recording = false;
        adopt({plan});
      }
    }
  }

  Replay& base_;
  const Fault& fault_;
  Settings settings_;
  std::set<int> needed_;  // Ops that no cut may drop.
  // Whether the report must also keep its birth, its related lines and its proofs.
  bool tells_all_ = true;
  int tries_ = 0;
  std::unique_ptr<Reproducer> best_;
};

}  // namespace

Trace reduce_step(Session& session, Reduction& reduction) {
  require(!session.trace().summary.spike, "the step in ", session.trace().path,
          " is a spike, whose cause shows only in the whole step; --whole copies it");
  ReplayOptions options = session.replay_options();
  options.retention = keep_for_blame;
  if (std::ranges::count(session.trace().leaves, kNone, &Leaf::tensor) > 0) {
    const std::vector<Finding> findings = bisect_step(session).findings;
    options.poisons_unwritten = !findings.empty() && findings.front().origin &&
                                findings.front().origin->kind == OriginKind::Uninitialised;
  }
  Replay base(session.trace(), session.backend(), options);
  if (!session.trace().is_partial()) {
    base.run();
  }
  session.set_task("following the trail");
  const Fault fault = first_fault_of(base);
  reduction.cause = fault.finding.cause;
  reduction.op_before = fault.finding.op;
  reduction.op_after = fault.finding.op;

  session.set_task("reducing");
  // The candidates are cut from a trace that has that precision already.
  Settings settings = session.settings();
  settings.precision.reset();
  const std::unique_ptr<Reproducer> best = Reducer(base, fault, settings).run();
  if (!best) {
    reduction.notes.emplace_back("no part of the step fails the same way, so nothing was cut");
    return session.trace();
  }
  reduction.op_after = best->finding.op;
  reduction.has_real_values = best->has_real_values;
  return best->trace();
}

}  // namespace nanhunt
