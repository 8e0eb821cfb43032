#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <filesystem>
#include <regex>
#include <set>

#include "finding/wording.h"
#include "trace/file_kind.h"
#include "trace/runs.h"

namespace nanhunt {
namespace {

namespace fs = std::filesystem;

template <typename Parse>
auto with_path_in_errors(const std::string& path, const Parse& parse) {
  try {
    return parse();
  } catch (const Error& error) {
    fail(path, " ", error.what());
  }
}

Shard open_shard(const fs::path& path) {
  refuse_unreadable_kind(path, kind_of(path));
  const InputFile file(path);
  Shard shard{path, path.filename(), file.stamp(), file.size()};
  const std::string start = file.text(0, std::min(file.size(), kSizeFieldBytes));
  const int64_t size = with_path_in_errors(path, [&] { return header_size(start, file.size()); });
  const std::string header = file.text(kSizeFieldBytes, size);
  shard.data_start = kSizeFieldBytes + size;
  shard.entries = with_path_in_errors(
      path, [&] { return parse_header(header, file.size() - shard.data_start); });
  return shard;
}

WeightMap read_index(const fs::path& path) {
  refuse_unreadable_kind(path, kind_of(path));
  const InputFile file(path);
  require(file.size() <= kMaxHeaderBytes, path.string(),
          " is too large for an index: the limit is ", kMaxHeaderBytes, " bytes");
  const std::string text = file.text(0, file.size());
  return with_path_in_errors(path, [&] { return parse_index(text); });
}

void require_present(const fs::path& index, const std::set<std::string>& names) {
  std::vector<std::string> missing;
  for (const std::string& name : names) {
    std::error_code ignored;
    if (fs::status(index.parent_path() / name, ignored).type() == fs::file_type::not_found) {
      missing.push_back(in_quotes(name));
    }
  }
  const bool is_blob = fs::absolute(index).parent_path().filename() == "blobs";
  require(missing.empty(), index.string(), " lacks ", missing.size(), " of its ",
          counted(std::ssize(names), "shard"), ": ", listed(missing, 3),
          is_blob ? "; in a Hugging Face cache, name the link to it in snapshots/" : "");
}

// Shards are looked up beside the path as given, without resolving links: in a Hugging Face cache
// the index links into blobs/, where the shards have other names.
std::vector<Shard> open_index(const fs::path& index) {
  WeightMap unseen = read_index(index);
  std::set<std::string> names;
  for (const auto& [tensor, name] : unseen) {
    names.insert(name);
  }
  require_present(index, names);
  const std::string disagrees = index.string() + " disagrees with its shards: it ";
  std::vector<Shard> shards;
  for (const std::string& name : names) {
    Shard& shard = shards.emplace_back(open_shard(index.parent_path() / name));
    shard.name = name;
    for (const HeaderEntry& entry : shard.entries) {
      const auto indexed = unseen.extract(entry.name);
      if (!indexed || indexed.mapped() != name) {
        fail(disagrees, "does not put ", in_quotes(entry.name), " in ", in_quotes(name),
             ", which holds it");
      }
    }
  }
  if (!unseen.empty()) {
    const auto& [tensor, name] = *unseen.begin();
    fail(disagrees, "puts ", in_quotes(tensor), " in ", in_quotes(name), ", which lacks it");
  }
  return shards;
}

// For model-00002-of-00005.safetensors: its path with a * for the 00002, and 5.
std::pair<std::string, int> series_of(const fs::path& path) {
  static const std::regex numbered(R"((.*-)\d{5,6}(-of-(\d{5,6})\D.*))");
  const std::string name = path.filename();
  std::smatch parts;
  if (!std::regex_match(name, parts, numbered)) {
    return {path, 1};
  }
  return {path.parent_path() / (parts.str(1) + "*" + parts.str(2)), std::stoi(parts.str(3))};
}

// The index is written last, so a save that was interrupted leaves some shards and no index.
void require_whole_series(const std::vector<std::string>& paths,
                          const std::vector<Shard>& indexed) {
  std::map<std::pair<std::string, int>, int> present;
  for (const std::string& path : paths) {
    ++present[series_of(path)];
  }
  for (const Shard& shard : indexed) {
    present.erase(series_of(shard.path));
  }
  for (const auto& [series, count] : present) {
    require(count >= series.second, series.first, " lacks ", series.second - count, " of its ",
            series.second, " shards");
  }
}

Checkpoint open_folder(const std::string& folder) {
  const CheckpointFiles files = checkpoint_files(folder);
  const auto name_of = [&](const fs::path& path) { return path.lexically_relative(folder); };
  Checkpoint checkpoint;
  std::set<fs::path> seen;
  const auto add = [&](Shard shard) {
    if (seen.insert(fs::canonical(shard.path)).second) {
      shard.name = name_of(shard.path);
      checkpoint.shards.push_back(std::move(shard));
    }
  };
  for (const std::string& index : files.indexes) {
    for (Shard& shard : open_index(index)) {
      add(std::move(shard));
    }
  }
  require_whole_series(files.safetensors, checkpoint.shards);
  for (const std::string& path : files.safetensors) {
    if (std::error_code ignored; !seen.contains(fs::canonical(path, ignored))) {
      add(open_shard(path));
    }
  }
  if (checkpoint.shards.empty() && !files.unreadable.empty()) {
    refuse_unreadable_kind(files.unreadable.front(), kind_of(files.unreadable.front()));
  }
  const auto note = [&](const char* what, const std::vector<std::string>& paths) {
    std::vector<std::string> names;
    std::ranges::transform(paths, std::back_inserter(names), name_of);
    if (!names.empty()) {
      checkpoint.notes.push_back(cat(what, " were not checked: ", listed(names)));
    }
  };
  note("pickles", files.unreadable);
  note("linked or unreadable folders", files.unentered);
  require(!checkpoint.shards.empty(), folder, " holds no safetensors file");
  return checkpoint;
}

}  // namespace

bool means_checkpoint(const std::string& path) {
  if (std::error_code ignored; !fs::is_directory(path, ignored)) {
    return is_checkpoint(kind_of(path));
  }
  const auto has_traces = [](const Run& run) { return !run.traces.empty(); };
  return !checkpoint_files(path).empty() &&
         std::ranges::none_of(find_runs({path}, true).last, has_traces);
}

Checkpoint open_checkpoint(const std::string& path) {
  if (std::error_code ignored; fs::is_directory(path, ignored)) {
    return open_folder(path);
  }
  if (kind_of(path) == FileKind::ShardIndex) {
    return {open_index(path), {}};
  }
  Checkpoint checkpoint;
  checkpoint.shards.push_back(open_shard(path));
  if (const int total = series_of(path).second; total > 1) {
    checkpoint.notes.push_back(
        cat("this is one of ", total, " shards; name their folder or index to check them all"));
  }
  return checkpoint;
}

}  // namespace nanhunt
