#include "inspect/replay_job.h"

#include <filesystem>

#include "blame/symptom.h"
#include "compare/step_comparison.h"
#include "finding/wording.h"
#include "session/recording_check.h"
#include "session/verdict.h"
#include "trace/npy.h"

namespace nanhunt {
namespace {

constexpr size_t kMostListed = 1000;

void list_bad_ops(const Replay& replay, ReplayReport& report) {
  const Trace& trace = replay.trace();
  for (int op = 0; op < trace.op_count(); ++op) {
    for (const Result& result : trace.results(op)) {
      const std::optional<Counts>& counts = replay.counts(result.view.value);
      if (counts && counts->bad() > 0) {
        ++report.bad_op_total;
        if (report.bad_ops.size() < kMostListed) {
          report.bad_ops.push_back(summarize(trace, op, *counts, result.view.value));
        }
        break;
      }
    }
  }
}

void list_bad_outputs(const Replay& replay, ReplayReport& report) {
  const Trace& trace = replay.trace();
  for (int index = 0; index < std::ssize(trace.outputs); ++index) {
    const Output& output = trace.outputs[index];
    const std::optional<Counts>& counts = replay.output_counts(index);
    if (counts && counts->bad() > 0) {
      report.bad_outputs.push_back({output.name, name_in(kOutputRoleNames, output.role),
                                    trace.type(output.view), *counts, output.excused});
    }
  }
}

}  // namespace

ReplayReport replay_step(Session& session, const std::string& save_folder) {
  const Trace& trace = session.trace();
  ReplayOptions options = session.replay_options();
  if (!save_folder.empty()) {
    std::error_code error;
    std::filesystem::create_directories(save_folder, error);
    require(!error, "the folder ", save_folder, " cannot be made: ", error.message());
    options.on_output = [&](const Output& output, const Tensor& tensor) {
      write_npy(tensor, save_folder + "/" + npy_file_name(output.name));
    };
  }
  Replay replay(trace, session.backend(), options);
  replay.run();

  ReplayReport report;
  report.trace = trace.path;
  report.step = trace.summary.step;
  report.device = session.backend().name();
  report.ops = tally_ops(trace);
  report.is_partial = trace.is_partial();
  report.loss = loss_of(replay);
  report.notes = notes_on(trace);
  note_other_counts(replay, report.notes);
  if (const Device* device = as_device(session.backend())) {
    report.host_ops = device->host_runs();
  }
  note_host_runs(session.backend(), report.notes);
  list_bad_ops(replay, report);
  list_bad_outputs(replay, report);
  report.disagreements = disagreements(replay);
  report.disagreement_total = static_cast<int>(report.disagreements.size());
  report.disagreements.resize(std::min(report.disagreements.size(), kMostListed));

  // A partial trace does not replay as far as its symptom.
  std::optional<Replay> recorded;
  Replay& judged =
      trace.is_partial() ? recorded.emplace(trace, session.backend(), options) : replay;
  const std::optional<Symptom> symptom = find_symptom(judged);
  if (symptom) {
    report.symptom = (recorded ? "when recorded, it " : "") + describe(judged, *symptom);
  }
  report.verdict = verdict_of(replay, symptom);
  if (const std::optional<Spike>& spike = trace.summary.spike; spike && !symptom) {
    report.symptom = "when recorded, " + describe(*spike);
    report.verdict = Verdict::Found;
  }

  if (!session.settings().second_device.empty()) {
    report.comparison = compare_devices(session, replay, *session.second_backend());
    if (report.comparison->first_fault) {
      report.verdict = Verdict::Found;
    } else if (report.verdict == Verdict::Clean && !report.comparison->symptom.empty()) {
      report.verdict = Verdict::Inconclusive;
    }
  }
  return report;
}

}  // namespace nanhunt
