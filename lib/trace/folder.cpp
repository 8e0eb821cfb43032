#include "trace/folder.h"

#include <algorithm>
#include <filesystem>
#include <tuple>

#include "tensor/error.h"
#include "trace/read.h"

namespace nanhunt {
namespace {

namespace fs = std::filesystem;

constexpr const char* kDefaultFile = "trace.h5";
constexpr const char* kDefaultFolder = "nanhunt-traces";

std::vector<std::string> candidates_in(const std::string& folder) {
  std::vector<std::string> paths;
  std::error_code error;
  fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied,
                                         error);
  for (; !error && entry != fs::end(entry); entry.increment(error)) {
    if (entry->path().extension() == ".h5" && !entry->path().filename().string().starts_with('.')) {
      paths.push_back(entry->path().string());
    }
  }
  require(!error, folder, " cannot be read: ", error.message());
  std::ranges::sort(paths);
  return paths;
}

fs::file_time_type last_written(const std::string& path) {
  std::error_code ignored;
  return fs::last_write_time(path, ignored);
}

void add_last_run(const std::string& folder, TraceList& list) {
  std::vector<TraceFile> all;
  for (const std::string& path : candidates_in(folder)) {
    try {
      all.push_back({path, read_summary(path)});
    } catch (const NotATrace&) {
      continue;  // Checkpoints end in .h5 too.
    } catch (const Error& error) {
      list.unreadable.emplace_back(error.what());
    }
  }
  const auto last = std::ranges::max_element(all, {}, [](const TraceFile& file) {
    return std::pair(file.summary.started, last_written(file.path));
  });
  for (const TraceFile& file : all) {
    if (file.summary.run == last->summary.run) {
      list.files.push_back(file);
    }
  }
}

TraceList default_traces() {
  TraceList list;
  if (fs::is_directory(kDefaultFolder)) {
    add_last_run(kDefaultFolder, list);
  }
  const auto is_newer = [](const TraceFile& file) {
    return last_written(file.path) > last_written(kDefaultFile);
  };
  if (fs::exists(kDefaultFile) && std::ranges::none_of(list.files, is_newer)) {
    return {{{kDefaultFile, read_summary(kDefaultFile)}}, {}};
  }
  return list;
}

}  // namespace

TraceList find_traces(const std::vector<std::string>& paths, bool allow_empty) {
  TraceList list = paths.empty() ? default_traces() : TraceList{};
  for (const std::string& path : paths) {
    std::error_code error;
    if (fs::is_directory(path, error)) {
      add_last_run(path, list);
    } else if (!allow_empty || fs::exists(path, error) || error) {
      list.files.push_back({path, read_summary(path)});
    }
  }
  if (list.files.empty() && !list.unreadable.empty()) {
    fail(list.unreadable.front());
  }
  if (list.files.empty() && !allow_empty) {
    require(!paths.empty(), "no trace was named, and there is none at ./", kDefaultFile,
            " or in ./", kDefaultFolder);
    fail(paths.front(), " holds no trace");
  }
  std::ranges::stable_sort(list.files, {}, [](const TraceFile& file) {
    return std::tuple(file.summary.step, file.summary.rank);
  });
  return list;
}

const TraceFile& most_telling(const TraceList& list) {
  const auto failed = std::ranges::find_if(
      list.files, [](const TraceFile& file) { return file.summary.symptom.has_value(); });
  const TraceFile& found = failed == list.files.end() ? list.files.back() : *failed;
  if (found.summary.world_size == 1) {
    return found;
  }
  return *std::ranges::min_element(list.files, {}, [&](const TraceFile& file) {
    const Summary& summary = file.summary;
    return std::tuple(summary.step != found.summary.step, !summary.failed_first(), !summary.symptom,
                      summary.is_outline);
  });
}

}  // namespace nanhunt
