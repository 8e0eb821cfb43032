#include <fnmatch.h>

#include <algorithm>

#include "finding/wording.h"
#include "inspect/inspect.h"

namespace nanhunt {
namespace {

// `layers.1` takes in `layers.1.mlp`, but not `layers.10`.
bool is_within(const std::string& scope, const std::string& pattern) {
  return std::ranges::any_of(std::array{"", ".*", "/*"}, [&](const std::string& below) {
    const bool literally = below.empty() ? scope == pattern : scope.starts_with(pattern + below[0]);
    return literally || fnmatch((pattern + below).c_str(), scope.c_str(), 0) == 0;
  });
}

bool passes(const Site& site, const OpFilter& filter) {
  return (filter.scope.empty() || is_within(site.scope, filter.scope)) &&
         (filter.phase.empty() || filter.phase == name_in(kPhaseNames, site.phase)) &&
         site.name.find(filter.name) != std::string::npos;
}

}  // namespace

OpList list_ops(Session& session, const OpFilter& filter) {
  const Trace& trace = session.trace();
  Replay replay(trace, session.backend(), session.replay_options());
  const auto lacks_counts = [&](const Result& result) {
    return !result.recorded && is_inexact(trace.type(result.view).dtype);
  };
  if (filter.nonfinite && std::ranges::all_of(trace.extents.of_ops, &Extent::is_whole) &&
      std::ranges::any_of(trace.all_results, lacks_counts)) {
    replay.run();
  }

  OpList list{trace.path, trace.op_count(), replay.has_run(), {}};
  for (int op = 0; op < trace.op_count(); ++op) {
    if (!passes(trace.site(op), filter)) {
      continue;
    }
    OpSummary summary = summarize(trace, op);
    for (const Result& result : trace.results(op)) {
      const Counts counts = replay.known_counts(result.view.value).value_or(Counts{});
      if (counts.bad() > summary.counts.bad()) {
        summary = summarize(trace, op, counts, result.view.value);
      }
    }
    if (!filter.nonfinite || summary.counts.bad() > 0) {
      list.ops.push_back(std::move(summary));
    }
  }
  return list;
}

ScopeList count_by_scope(const OpList& list) {
  ScopeList scopes{list.trace, {}};
  std::map<std::string, size_t> rows;
  for (const OpSummary& op : list.ops) {
    const auto [row, is_new] = rows.emplace(op.scope, scopes.scopes.size());
    if (is_new) {
      scopes.scopes.push_back({op.scope});
    }
    ++scopes.scopes[row->second].ops;
    scopes.scopes[row->second].bad_ops += op.counts.bad() > 0 ? 1 : 0;
  }
  return scopes;
}

}  // namespace nanhunt
