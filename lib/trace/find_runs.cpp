#include "trace/runs.h"

#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <functional>
#include <tuple>

#include "tensor/error.h"
#include "trace/file_kind.h"
#include "trace/read.h"

namespace nanhunt {
namespace {

namespace fs = std::filesystem;

constexpr const char* kDefaultFile = "trace.h5";
constexpr const char* kDefaultFolder = "nanhunt-traces";

double last_written(const std::string& path) {
  struct stat status {};
  stat(path.c_str(), &status);
  return static_cast<double>(status.st_mtim.tv_sec) +
         static_cast<double>(status.st_mtim.tv_nsec) * 1e-9;
}

double last_written(const Run& run) {
  double time = run.log ? last_written(run.log->path) : 0;
  for (const TraceFile& file : run.traces) {
    time = std::max(time, last_written(file.path));
  }
  return time;
}

// 0 if only the times of its files are known.
double stated_start(const Run& run) {
  double time = 0;
  for (const TraceFile& file : run.traces) {
    time = std::max(time, file.summary.started);
  }
  return run.log ? run.log->started.value_or(time) : time;
}

double start_of(const Run& run) {
  const double time = stated_start(run);
  return time > 0 ? time : last_written(run);
}

fs::path folder_of(const std::string& path) {
  return fs::absolute(path).lexically_normal().parent_path();
}

struct Unreadable {
  std::string path;
  std::string problem;
};

// The files of some folders, before they are sorted into runs.
struct Contents {
  std::vector<RunLog> logs;
  std::vector<TraceFile> traces;
  std::vector<Unreadable> unreadable;

  void add(const std::string& path, FileKind kind) {
    if (kind == FileKind::RunLog) {
      logs.push_back(read_run_log(path));
    } else if (kind == FileKind::Candidate || kind == FileKind::PackedTrace) {
      add_trace(path);
    }
  }

  void add_trace(const std::string& path) {
    try {
      traces.push_back({path, read_summary(path)});
    } catch (const NotATrace&) {
      return;  // Checkpoints are HDF5 files too.
    } catch (const Error& error) {
      unreadable.push_back({path, error.what()});
    }
  }
};

template <typename Iterator>
std::vector<std::string> files_in(const std::string& folder) {
  std::vector<std::string> paths;
  std::error_code error;
  Iterator entry(folder, fs::directory_options::skip_permission_denied, error);
  for (; !error && entry != Iterator(); entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    std::error_code ignored;
    // Such names are those of files that are still being written.
    if (!name.starts_with('.') && !name.ends_with(".part") && !entry->is_directory(ignored)) {
      paths.push_back(entry->path().string());
    }
  }
  require(!error, folder, " cannot be read: ", error.message());
  std::ranges::sort(paths);
  return paths;
}

void add_tree(const std::string& folder, Contents& contents) {
  require(access(folder.c_str(), R_OK | X_OK) == 0, folder,
          " cannot be read: ", std::strerror(errno));
  const std::vector<std::string> paths = files_in<fs::recursive_directory_iterator>(folder);
  bool only_archives = !paths.empty();
  for (const std::string& path : paths) {
    const FileKind kind = kind_of(path);
    only_archives = only_archives && kind == FileKind::Packed;
    contents.add(path, kind);
  }
  if (only_archives) {
    contents.add_trace(paths.front());
  }
}

// Adds the files directly in the folder whose names are wanted. It need not exist.
void add_files(const std::string& folder, Contents& contents,
               const std::function<bool(const std::string&)>& is_wanted) {
  if (std::error_code ignored; fs::is_directory(folder, ignored)) {
    for (const fs::path path : files_in<fs::directory_iterator>(folder)) {
      if (is_wanted(path.filename().string())) {
        contents.add(path.lexically_normal().string(), kind_of(path.string()));
      }
    }
  }
}

bool is_log_name(const std::string& name) {
  return name.ends_with(".jsonl");
}

// Adds the run logs in a folder, and their traces. It may be the user's working folder, so a trace
// counts only if a log names its run.
void add_logged_runs(const std::string& folder, Contents& contents) {
  Contents found;
  add_files(folder, found, is_log_name);
  if (found.logs.empty()) {
    return;
  }
  add_files(folder, found, std::not_fn(is_log_name));
  std::ranges::copy_if(found.traces, std::back_inserter(contents.traces), [&](const auto& file) {
    return std::ranges::count(found.logs, file.summary.run, &RunLog::run) > 0;
  });
  std::ranges::move(found.logs, std::back_inserter(contents.logs));
  std::ranges::move(found.unreadable, std::back_inserter(contents.unreadable));
}

// Of one step's traces, `step-3.h5` was written before `step-3-2.h5`, and that before
// `step-3-10.h5`.
void sort_traces(Run& run) {
  std::ranges::stable_sort(run.traces, {}, [](const TraceFile& file) {
    return std::tuple(file.summary.step, file.summary.rank, file.path.size());
  });
}

// A run may lie in several folders, as when each host has its own.
std::vector<Run> group_by_run(const Contents& contents) {
  std::vector<Run> runs;
  std::multimap<std::string, size_t> positions;
  for (const RunLog& log : contents.logs) {
    positions.emplace(log.run, runs.size());
    runs.emplace_back().log = log;
  }
  for (const TraceFile& file : contents.traces) {
    const std::string& id = file.summary.run;
    const std::string key = id.empty() ? folder_of(file.path).string() : id;
    if (!positions.contains(key)) {
      positions.emplace(key, runs.size());
      runs.emplace_back();
    }
    for (auto [entry, end] = positions.equal_range(key); entry != end; ++entry) {
      runs[entry->second].traces.push_back(file);
    }
  }
  std::ranges::for_each(runs, sort_traces);
  return runs;
}

// The latest of the runs in one folder. A trace that was written during a logged run, as by a
// `with` block, does not supersede that run, so there may be two.
std::vector<Run*> last_of(const std::vector<Run*>& runs) {
  const auto order = [](const Run& run) {
    return std::pair(run.log ? start_of(run) : stated_start(run), last_written(run));
  };
  Run* logged = nullptr;
  Run* other = nullptr;
  for (Run* run : runs) {
    Run*& best = run->log ? logged : other;
    best = best == nullptr || order(*run) > order(*best) ? run : best;
  }
  if (logged == nullptr || other == nullptr) {
    return {logged == nullptr ? other : logged};
  }
  if (start_of(*other) <= start_of(*logged)) {
    return {logged};
  }
  if (last_written(*other) > last_written(*logged)) {
    return {other};
  }
  return {logged, other};
}

void add_unreadable(const Unreadable& file, Run& run) {
  if (!run.log || last_written(file.path) >= run.log->started.value_or(0)) {
    run.unreadable.push_back(file.problem);
  }
}

Runs sort_into_runs(const Contents& contents) {
  std::vector<Run> all = group_by_run(contents);
  std::map<fs::path, std::vector<Run*>> by_folder;
  for (Run& run : all) {
    std::set<fs::path> folders;
    if (run.log) {
      folders.insert(folder_of(run.log->path));
    }
    for (const TraceFile& file : run.traces) {
      folders.insert(folder_of(file.path));
    }
    for (const fs::path& folder : folders) {
      by_folder[folder].push_back(&run);
    }
  }
  std::set<const Run*> current;
  for (auto& [folder, members] : by_folder) {
    members = last_of(members);
    current.insert(members.begin(), members.end());
  }
  Run without_run;
  for (const Unreadable& file : contents.unreadable) {
    const auto neighbours = by_folder.find(folder_of(file.path));
    add_unreadable(file, neighbours == by_folder.end() ? without_run : *neighbours->second.front());
  }
  Runs runs;
  for (Run& run : all) {
    (current.contains(&run) ? runs.last : runs.earlier).push_back(std::move(run));
  }
  if (!without_run.unreadable.empty()) {
    runs.last.push_back(without_run);
  }
  return runs;
}

// Traces named on the command line count as one run, whatever their ids. One whose run was also
// found in a folder joins that run.
void add_named(const std::vector<TraceFile>& files, Runs& runs) {
  Run named;
  for (const TraceFile& file : files) {
    const auto own = std::ranges::find_if(runs.last, [&](const Run& run) {
      return !file.summary.run.empty() && !run.traces.empty() &&
             run.traces.front().summary.run == file.summary.run;
    });
    Run& run = own == runs.last.end() ? named : *own;
    run.traces.push_back(file);
    sort_traces(run);
  }
  if (!named.traces.empty()) {
    runs.last.push_back(named);
  }
}

// Why a recorder could not have written to the folder. Empty if it could.
std::string why_unwritable(const std::string& folder) {
  std::error_code ignored;
  fs::path nearest = folder;
  while (!nearest.empty() && !fs::exists(nearest, ignored) && nearest.has_relative_path()) {
    nearest = nearest.parent_path();
  }
  nearest = nearest.empty() ? "." : nearest;
  if (!fs::is_directory(nearest, ignored)) {
    return nearest.string() + " is not a folder";
  }
  if (access(nearest.c_str(), W_OK | X_OK) != 0) {
    return cat(folder, " holds nothing and cannot be written: ", std::strerror(errno));
  }
  return "";
}

Runs named_runs(const std::vector<std::string>& paths, bool allow_empty) {
  Contents contents;
  std::vector<TraceFile> files;
  std::vector<Run> logged;
  std::string unwritable;
  for (const std::string& path : paths) {
    std::error_code error;
    const size_t before = contents.logs.size() + contents.traces.size();
    if (fs::is_directory(path, error)) {
      add_tree(path, contents);
    } else if (allow_empty && !fs::exists(path, error) && !error) {
      if (has_h5_suffix(path)) {
        add_logged_runs(trace_folder(path), contents);
      }
    } else if (fs::exists(path, error) && kind_of(path) == FileKind::RunLog) {
      logged.push_back(run_of(read_run_log(path), fs::path(path).parent_path() / "."));
      continue;
    } else {
      files.push_back({path, read_summary(path)});
      continue;
    }
    if (unwritable.empty() && contents.logs.size() + contents.traces.size() == before) {
      unwritable = why_unwritable(trace_folder(path));
    }
  }
  Runs runs = sort_into_runs(contents);
  std::ranges::move(logged, std::back_inserter(runs.last));
  add_named(files, runs);
  runs.unwritable = unwritable;
  return runs;
}

Runs default_runs() {
  Contents here;
  add_logged_runs(".", here);
  const bool has_file = fs::exists(kDefaultFile) &&
                        std::ranges::count(here.traces, kDefaultFile, &TraceFile::path) == 0;
  if (has_file && std::ranges::count(here.unreadable, kDefaultFile, &Unreadable::path) == 0) {
    here.add_trace(kDefaultFile);
  }
  Contents below;
  if (fs::is_directory(kDefaultFolder)) {
    add_tree(kDefaultFolder, below);
  }
  Runs newer = sort_into_runs(below);
  Runs older = sort_into_runs(here);
  const auto newest = [](const Runs& runs) {
    double time = 0;
    for (const Run& run : runs.last) {
      time = std::max(time, last_written(run));
    }
    return time;
  };
  if (has_file && last_written(kDefaultFile) >= std::max(newest(newer), newest(older)) &&
      here.logs.empty()) {
    read_summary(kDefaultFile);  // Throws if it is not a trace.
  }
  if (!older.last.empty() && (newer.last.empty() || newest(older) >= newest(newer))) {
    std::swap(newer, older);
  }
  std::ranges::move(older.last, std::back_inserter(newer.earlier));
  if (newer.last.empty()) {
    newer.unwritable = why_unwritable(kDefaultFolder);
  }
  return newer;
}

std::string id_of_run(const Run& run) {
  if (run.log) {
    return run.log->run;
  }
  return run.traces.empty() ? "" : run.traces.front().summary.run;
}

// Larger is worse. A log that checked no step, such as a launcher's, does not count as blind.
auto badness_of(const Run& run) {
  const RunLog* log = run.log ? &*run.log : nullptr;
  const bool may_hide_failure =
      !run.unreadable.empty() ||
      (log != nullptr && (!log->damage.empty() || (!log->why_blind.empty() && log->checked > 0)));
  return std::tuple(run.failed_step().has_value(), may_hide_failure, !run.spikes().empty(),
                    log != nullptr && !log->handled.empty());
}

// One run has several logs if its watchers write to different folders, or if each rank has its own.
// The worst of them stands for the run, so that a newer, healthy one hides no failure.
void prefer_worst_part(Runs& runs) {
  for (Run& chosen : runs.last) {
    const std::string id = id_of_run(chosen);
    for (Run& other : runs.earlier) {
      if (!id.empty() && id_of_run(other) == id && badness_of(other) > badness_of(chosen)) {
        std::swap(chosen, other);
      }
    }
  }
}

void put_in_order(std::vector<Run>& runs) {
  std::vector<std::tuple<bool, double, size_t>> keys;
  keys.reserve(runs.size());
  for (const Run& run : runs) {
    keys.emplace_back(!run.failed_step(), -start_of(run), keys.size());
  }
  std::ranges::sort(keys);
  std::vector<Run> sorted;
  sorted.reserve(runs.size());
  for (const auto& key : keys) {
    sorted.push_back(std::move(runs[std::get<size_t>(key)]));
  }
  runs = std::move(sorted);
}

}  // namespace

Runs find_runs(const std::vector<std::string>& paths, bool allow_empty) {
  Runs runs = paths.empty() ? default_runs() : named_runs(paths, allow_empty);
  prefer_worst_part(runs);
  std::erase_if(runs.last, [&](const Run& run) {
    return allow_empty && run.log && run.log->never_began && run.traces.empty();
  });
  if (runs.last.empty() && !allow_empty) {
    require(!paths.empty(), "no trace was named, and there is none at ./", kDefaultFile,
            " or in ./", kDefaultFolder);
    fail(paths.front(), " holds no trace and no run log",
         checkpoint_files(paths.front()).empty()
             ? ""
             : ", but a checkpoint, which is for `nanhunt show`");
  }
  put_in_order(runs.last);
  put_in_order(runs.earlier);
  return runs;
}

std::string trace_folder(const std::string& path) {
  if (!has_h5_suffix(path)) {
    return path;
  }
  const fs::path parent = fs::path(path).parent_path();
  return parent.empty() ? "." : parent.string();
}

Run run_of(RunLog log, const std::string& path) {
  // Each rank adds to the file's name.
  const std::string stem = has_h5_suffix(path) ? fs::path(path).stem().string() : "";
  Contents contents;
  Run run;
  try {
    add_files(trace_folder(path), contents, [&](const std::string& name) {
      return name.starts_with(stem) && !is_log_name(name);
    });
  } catch (const Error& error) {
    run.unreadable.emplace_back(error.what());
  }
  std::ranges::copy_if(contents.traces, std::back_inserter(run.traces),
                       [&](const TraceFile& file) { return file.summary.run == log.run; });
  sort_traces(run);
  run.log = std::move(log);
  for (const Unreadable& file : contents.unreadable) {
    add_unreadable(file, run);
  }
  return run;
}

std::vector<RunLog> logs_beside(const RunLog& log) {
  Contents found;
  add_files(folder_of(log.path), found, [&](const std::string& name) {
    return is_log_name(name) && name != fs::path(log.path).filename();
  });
  std::erase_if(found.logs, [&](const RunLog& other) { return other.run != log.run; });
  return std::move(found.logs);
}

}  // namespace nanhunt
