// Follows the collectives of one step from rank to rank, by their recorded counts.
#include <algorithm>
#include <limits>
#include <numeric>
#include <set>

#include "bisect/bisect.h"
#include "blame/recorded_trail.h"
#include "causes/causes.h"
#include "diagnose/fault.h"
#include "finding/wording.h"
#include "session/verdict.h"
#include "trace/read.h"

namespace nanhunt {
namespace {

constexpr std::array<std::string_view, 6> kSymptomOrder = {"raised", "loss",     "gradient",
                                                           "state",  "returned", "fetched"};

// Lower for a rank that is more likely the origin.
auto suspicion(const TraceFile& file) {
  const Summary& summary = file.summary;
  const std::string kind = summary.symptom ? summary.symptom->kind : "";
  return std::tuple(std::ranges::find(kSymptomOrder, kind) - kSymptomOrder.begin(),
                    !summary.failed_first(), summary.is_summary_only, !summary.first_bad_op,
                    summary.rank);
}

// What one rank put into a collective.
struct Contribution {
  const TraceFile* file = nullptr;
  std::vector<int> ops;
  Counts counts;
};

// The operands that a rank sent, as outputs from which to walk back.
std::vector<Output> outputs_for(const Trace& trace, const std::vector<int>& ops) {
  std::vector<Output> outputs;
  for (const int op : ops) {
    for (const View& operand : trace.operands(op)) {
      outputs.push_back({cat("what ", trace.site(op).name, " sends"), OutputRole::Returned, operand,
                         std::nullopt, false});
    }
  }
  return outputs;
}

// Starts at the most suspect rank. While its NaN or Inf came through a collective, moves on to a
// rank that sent some into that collective.
class RankSearch {
 public:
  RankSearch(std::span<const TraceFile> files, const Settings& settings)
      : files_(files), settings_(settings) {}

  Report run() {
    Contribution sender{&*std::ranges::min_element(files_, {}, suspicion), {}, {}};
    while (true) {
      const TraceFile& file = *sender.file;
      Report report = visit(sender);
      if (report.arrival == kNone) {
        return finished(std::move(report));
      }
      const Collective& arrival = *file.summary.collective_at(report.arrival);
      const std::vector<Contribution> all = contributions_to(arrival, file);
      if (const Contribution* next = next_sender(all, arrival)) {
        sender = *next;
        collective_ = arrival.name;
        continue;
      }
      explain_arrival(file, arrival, all, report);
      return finished(std::move(report));
    }
  }

 private:
  // Replays the rank, unless its counts show that the fault came from another.
  Report visit(const Contribution& sender) {
    Trace trace = read_trace(sender.file->path);
    const std::vector<Output> sent = outputs_for(trace, sender.ops);
    Report report = report_on(trace);
    report.arrival = recorded_arrival(trace, sent);
    if (report.arrival != kNone || trace.summary.is_summary_only) {
      report.verdict = trace.summary.symptom ? Verdict::Inconclusive : Verdict::Clean;

      report.notes = trace.summary.notes;
      return report;
    }
    // The rank's own outputs may be finite, or bad only from what came back from the others.
    if (!sent.empty() && (!trace.summary.failed_itself() || recorded_arrival(trace, {}) != kNone)) {
      trace.outputs = sent;
    }
    Session session(std::move(trace), settings_);
    report = bisect_step(session);
    replayed_ += report.traces_replayed;
    return report;
  }

  int recorded_arrival(const Trace& trace, const std::vector<Output>& sent) const {
    const Summary& summary = trace.summary;
    if (summary.is_summary_only) {
      const auto first = std::ranges::find_if(summary.collectives, [](const Collective& entry) {
        return entry.is_fault(entry.received);
      });
      return first == summary.collectives.end() || !summary.symptom ? kNone : first->op;
    }
    std::vector<const Output*> starts = outputs_bad_when_recorded(trace);
    if (!sent.empty()) {
      starts.resize(sent.size());
      std::ranges::transform(sent, starts.begin(), [](const Output& output) { return &output; });
    }
    const std::unique_ptr<Backend> backend = open_backend("cpu", settings_.threads);
    Replay counts(trace, *backend, {});
    const std::optional<Event> birth = trace.raised ? std::nullopt : recorded_birth(counts, starts);
    return birth && summary.collective_at(birth->place.op) != nullptr ? birth->place.op : kNone;
  }

  std::vector<int64_t> members_of(const Collective& collective, const Summary& summary) const {
    if (const auto group = summary.groups.find(collective.group); group != summary.groups.end()) {
      return group->second;
    }
    std::vector<int64_t> everyone(summary.world_size);
    std::iota(everyone.begin(), everyone.end(), 0);
    return everyone;
  }

  // One for each member of the group whose trace has the collective.
  std::vector<Contribution> contributions_to(const Collective& collective,
                                             const TraceFile& receiver) const {
    const std::vector<int64_t> members = members_of(collective, receiver.summary);
    const std::set<int64_t> is_member(members.begin(), members.end());
    std::vector<Contribution> all;
    for (const TraceFile& file : files_) {
      Contribution own;
      for (const Collective& entry : file.summary.collectives) {
        if (!entry.is_same(collective) || !is_member.contains(file.summary.rank)) {
          continue;
        }
        own.file = &file;
        const Counts sent = entry.sent.value_or(Counts{});
        own.counts = {own.counts.nan + sent.nan, own.counts.posinf + sent.posinf,
                      own.counts.neginf + sent.neginf, std::max(own.counts.max_abs, sent.max_abs)};
        if (sent.bad() > 0) {
          own.ops.push_back(entry.op);
        }
      }
      if (own.file != nullptr) {
        all.push_back(std::move(own));
      }
    }
    return all;
  }

  // Each rank's part in a collective is followed once, so that a damaged trace cannot cause a
  // cycle.
  const Contribution* next_sender(const std::vector<Contribution>& all, const Collective& arrival) {
    const auto key_of = [&](const Contribution& part) {
      return std::tuple(part.file->summary.rank, arrival.group, arrival.order);
    };
    const auto order_of = [](const Contribution& part) {
      return std::tuple(!part.file->summary.failed_first(), suspicion(*part.file));
    };
    const Contribution* best = nullptr;
    for (const Contribution& part : all) {
      const bool is_open = part.counts.bad() > 0 && !followed_.contains(key_of(part));
      if (is_open && (best == nullptr || order_of(part) < order_of(*best))) {
        best = &part;
      }
    }
    if (best != nullptr) {
      followed_.insert(key_of(*best));
    }
    return best;
  }

  // For a collective that gave NaN or Inf although no rank at hand is known to have sent any.
  void explain_arrival(const TraceFile& receiver, const Collective& arrival,
                       const std::vector<Contribution>& all, Report& report) {
    std::vector<int64_t> unknown = members_of(arrival, receiver.summary);
    for (const Contribution& part : all) {
      std::erase(unknown, part.file->summary.rank);
    }
    const bool all_finite =
        std::ranges::none_of(all, [](const Contribution& part) { return part.counts.bad() > 0; });
    if (unknown.empty() && all_finite && arrival.sums) {
      report.findings = {overflow_of_sum(receiver, arrival, all, report)};
      report.verdict = Verdict::Found;
      collective_ = arrival.name;
      return;
    }
    report.verdict = Verdict::Inconclusive;
    report.notes.push_back(
        cat("rank ", receiver.summary.rank, " received the NaN or Inf through ", arrival.name,
            unknown.empty()
                ? ", and the traces do not show who sent it"
                : cat("; what ", numbered("rank", unknown), " sent is not on record here")));
  }

  // The finding names the rank that sent the largest value.
  static Finding overflow_of_sum(const TraceFile& receiver, const Collective& sum,
                                 const std::vector<Contribution>& all, Report& report) {
    const Contribution& largest = *std::ranges::max_element(
        all, {}, [](const Contribution& part) { return part.counts.max_abs; });
    const Summary& summary = largest.file->summary;
    const Collective& own = *std::ranges::find_if(
        summary.collectives, [&](const Collective& entry) { return entry.is_same(sum); });
    const Trace trace = read_trace(largest.file->path);
    report.trace = trace.path;
    report.ops = tally_ops(trace);

    Finding finding;
    add_step(trace, finding);
    finding.phase = trace.site(own.op).phase;
    finding.op = summarize(trace, own.op, sum.received.value_or(Counts{}));

    finding.location = finding.op->location;
    finding.stack = trace.stack(own.op);
    describe_overflow(sum, all, finding);
    finding.notes.push_back(
        cat("rank ", summary.rank, " sent the largest value, ", number(largest.counts.max_abs)));
    if (const std::optional<RecordedSymptom>& symptom = receiver.summary.symptom) {
      finding.symptom = cat("on rank ", receiver.summary.rank, " it reaches ", symptom->name);
    }
    return finding;
  }

  static void describe_overflow(const Collective& sum, const std::vector<Contribution>& all,
                                Finding& finding) {
    std::vector<double> sizes(all.size());
    std::ranges::transform(all, sizes.begin(),
                           [](const Contribution& part) { return part.counts.max_abs; });
    const double bound = std::accumulate(sizes.begin(), sizes.end(), 0.0);
    const DTypeInfo& type = info(sum.dtype);
    blame_sum_across_ranks(sum.dtype, bound).state(finding);
    finding.label = cat("adds finite values from ", counted(std::ssize(all), "rank"),
                        ", and gives ", to_string(finding.op->counts));
    finding.details = {{"largest", type.largest}, {"largest_sent", sizes}};
    finding.confirmed = {std::nullopt, "no rank's trace holds what the others sent"};
    finding.fix = {finding.advice, finding.confirmed, ""};
  }

  RankRoles roles_in(const Report& report) const {
    RankRoles roles;
    roles.total = files_.front().summary.world_size;
    std::set<int64_t> present;
    for (const TraceFile& file : files_) {
      const Summary& summary = file.summary;
      present.insert(summary.rank);
      if (report.verdict == Verdict::Clean) {
        continue;
      }
      const bool is_blamed = !report.findings.empty() && report.findings[0].rank == summary.rank;
      // A trace of the batch and state alone does not show where its rank's failure came from.
      const bool shows_fault =
          summary.first_bad_op || (summary.symptom && summary.symptom->kind == "raised");
      if (is_blamed || (shows_fault && summary.failed_first())) {
        roles.born.push_back(summary.rank);
      } else if (summary.received_fault()) {
        roles.received.push_back(summary.rank);
      }
    }
    for (int64_t rank = 0; rank < roles.total; ++rank) {
      if (!present.contains(rank)) {
        roles.missing.push_back(rank);
      }
    }
    return roles;
  }

  void add_notes_on_ranks(const RankRoles& roles, const OpTally& ops, Finding& finding) const {
    // Compiled code may hold collectives that no trace lists.
    if (roles.born.size() > 1 && finding.op && ops.opaque_by_name.contains(finding.op->name)) {
      finding.notes.push_back(cat(numbered("rank", roles.born),
                                  " fail with nothing bad received that nanhunt saw; if this op "
                                  "exchanges tensors, it may have begun on any one of them"));
      return;
    }
    const auto own = std::ranges::find(files_, finding.rank,
                                       [](const TraceFile& file) { return file.summary.rank; });
    const Summary& summary = own->summary;
    finding.notes.push_back(cat("born on rank ", finding.rank, " of ", roles.total,
                                summary.host.empty() ? "" : ", on " + summary.host,
                                summary.device.empty() ? "" : " (" + summary.device + ")"));
    if (!roles.received.empty()) {
      finding.notes.push_back(cat(numbered("rank", roles.received), " received it",
                                  collective_.empty() ? "" : " through " + collective_));
    }
    std::vector<int64_t> others = roles.born;
    std::erase(others, finding.rank);
    if (!others.empty()) {
      finding.notes.push_back(cat(numbered("rank", others),
                                  " also failed before receiving anything bad; to see why, bisect "
                                  "such a rank's trace alone"));
    }
  }

  Report finished(Report report) {
    const RankRoles roles = roles_in(report);
    for (Finding& finding : report.findings) {
      finding.world_size = roles.total;
    }
    if (!report.findings.empty()) {
      collective_ = collective_.empty() ? first_bad_collective() : collective_;
      add_notes_on_ranks(roles, report.ops, report.findings.front());
    }
    if (!roles.missing.empty()) {
      report.notes.push_back(cat("missing: there is no trace of ", numbered("rank", roles.missing),
                                 " for step ", report.step));
    }
    report.ranks = roles;
    report.traces_replayed = replayed_;
    return report;
  }

  std::string first_bad_collective() const {
    for (const TraceFile& file : files_) {
      for (const Collective& entry : file.summary.collectives) {
        if (entry.is_fault(entry.received)) {
          return entry.name;
        }
      }
    }
    return "";
  }

  std::span<const TraceFile> files_;
  const Settings& settings_;
  std::set<std::tuple<int64_t, std::string, int64_t>> followed_;
  std::string collective_;  // The collective that spread the fault.
  int replayed_ = 0;
};

}  // namespace

Report bisect_ranks(std::span<const TraceFile> files, const Settings& settings) {
  return RankSearch(files, settings).run();
}

}  // namespace nanhunt
