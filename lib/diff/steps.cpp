#include "diff/steps.h"

#include <cstring>
#include <set>

#include "diff/pairing.h"
#include "finding/wording.h"
#include "trace/read.h"

namespace nanhunt {
namespace {

std::multiset<uint64_t> hashes_of_parameters(const TraceFile& file) {
  const Trace trace = read_trace(file.path);
  std::multiset<uint64_t> hashes;
  for (const Input& input : trace.inputs) {
    if (input.role == InputRole::Parameter) {
      hashes.insert(content_hash(trace, input.view.value));
    }
  }
  return hashes;
}

// A run that resumes in a new process counts from 0 again. It is known by its first parameters,
// which the other run has at a later step. This gives what to add to its numbers.
int64_t offset_of(const Run& resumed, const Run& whole) {
  const TraceFile& first = resumed.traces.front();
  const std::multiset<uint64_t> wanted = hashes_of_parameters(first);
  std::vector<const TraceFile*> candidates;
  for (const TraceFile& file : whole.traces) {
    if (file.summary.rank == first.summary.rank && file.summary.step >= first.summary.step) {
      candidates.push_back(&file);
    }
  }
  // Frozen parameters are in every step, and a resume may lose some.
  int64_t offset = 0;
  size_t most = wanted.size() / 2;
  for (size_t i = 0; i < candidates.size() && most < wanted.size(); ++i) {
    std::vector<uint64_t> found;
    std::ranges::set_intersection(wanted, hashes_of_parameters(*candidates[i]),
                                  std::back_inserter(found));
    if (found.size() > most) {
      most = found.size();
      offset = candidates[i]->summary.step - first.summary.step;
    }
  }
  return offset;
}

Both<int64_t> offsets_of(const Both<Run>& runs, std::vector<std::string>& notes) {
  Both<int64_t> offsets{};
  for (const size_t side : {kB, kA}) {
    const std::vector<TraceFile>& own = runs[side].traces;
    if (!own.empty() && own.front().summary.step == 0 && runs[other(side)].traces.size() > 1 &&
        offsets[other(side)] == 0) {
      offsets[side] = offset_of(runs[side], runs[other(side)]);
    }
    if (offsets[side] != 0) {
      notes.push_back(cat(kSideNames[side], " starts with the parameters of step ", offsets[side],
                          " of ", kSideNames[other(side)],
                          ", so its steps are compared from there"));
    }
  }
  return offsets;
}

}  // namespace

Run run_at(const std::string& path, std::vector<std::string>& notes) {
  Runs runs = find_runs({path}, false);
  std::erase_if(runs.last,
                [](const Run& run) { return run.traces.empty() && run.unreadable.empty(); });
  require(!runs.last.empty(), path,
          " holds no trace; record with `--keep-every 1` to keep healthy steps");
  require(runs.last.size() == 1, path, " holds ", runs.last.size(),
          " runs in its folders; name one of them");
  Run& run = runs.last.front();
  require(run.unreadable.empty(), run.unreadable.empty() ? "" : run.unreadable.front());
  if (!runs.earlier.empty()) {
    notes.push_back(cat(path, " holds ", counted(std::ssize(runs.earlier), "earlier run"),
                        " too; this is about its last"));
  }
  std::erase_if(run.traces, [](const TraceFile& file) { return file.summary.is_summary_only; });
  std::ranges::stable_sort(run.traces, [](const TraceFile& left, const TraceFile& right) {
    return left.summary.step != right.summary.step
               ? left.summary.step < right.summary.step
               : strverscmp(left.path.c_str(), right.path.c_str()) < 0;
  });
  return std::move(run);
}

std::vector<std::vector<TracePair>> common_steps(const Both<Run>& runs,
                                                 std::vector<std::string>& notes) {
  if (runs[kA].traces.size() == 1 && runs[kB].traces.size() == 1) {
    const TracePair pair = {runs[kA].traces.data(), runs[kB].traces.data()};
    if (pair[kA]->summary.step != pair[kB]->summary.step) {
      notes.push_back(cat("A's trace is of step ", pair[kA]->summary.step, ", and B's of step ",
                          pair[kB]->summary.step));
    }
    return {{pair}};
  }
  // By step, repetition and rank. `with` blocks count no steps, so many may have one number.
  std::map<std::pair<int64_t, int>, std::map<int64_t, TracePair>> all;
  const Both<int64_t> offsets = offsets_of(runs, notes);
  for (const size_t side : kSides) {
    std::map<std::pair<int64_t, int64_t>, int> repetitions;
    for (const TraceFile& file : runs[side].traces) {
      const Summary& summary = file.summary;
      all[{summary.step + offsets[side], repetitions[{summary.step, summary.rank}]++}][summary.rank]
         [side] = &file;
    }
  }
  std::vector<std::vector<TracePair>> common;
  Both<int64_t> later{};
  for (const auto& [step, ranks] : all) {
    std::vector<TracePair> pairs;
    for (const auto& [rank, pair] : ranks) {
      if (pair[kA] != nullptr && pair[kB] != nullptr) {
        pairs.push_back(pair);
      }
    }
    ++later[ranks.begin()->second[kA] == nullptr ? kB : kA];
    if (!pairs.empty()) {
      common.push_back(std::move(pairs));
      later = {};
    }
  }
  for (const size_t side : kSides) {
    if (later[side] > 0 && !common.empty() && runs[other(side)].traces.size() > 1) {
      notes.push_back(cat(kSideNames[side], " has ", counted(later[side], "later step"), " that ",
                          kSideNames[other(side)], " lacks"));
    }
  }
  return common;
}

std::string kept_steps(const Run& run) {
  std::vector<int64_t> steps;
  for (const TraceFile& file : run.traces) {
    if (steps.empty() || steps.back() != file.summary.step) {
      steps.push_back(file.summary.step);
    }
  }
  return steps.empty() ? "no step" : numbered("step", steps);
}

}  // namespace nanhunt
