#include "trace/file_kind.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <optional>
#include <regex>

#include "trace/hdf5_file.h"
#include "trace/mapped_file.h"
#include "trace/read.h"

namespace nanhunt {
namespace {

using namespace std::string_view_literals;

constexpr size_t kHeadBytes = size_t{1} << 16;
// Text traces are smaller than this. The limit avoids searching a whole JSON data set.
constexpr size_t kMostSearchedBytes = size_t{32} << 20;
constexpr std::string_view kBlank = "\xEF\xBB\xBF \t\r\n";
constexpr const char* kAboutPickles =
    " is saved with pickle, which can run code and is never loaded. For `nanhunt show`, convert "
    "each file: safetensors.torch.save_file({k: v.contiguous().clone() for k, v in "
    "torch.load(FILE, 'cpu', weights_only=True).items()}, 'model.safetensors'). A trainer's file "
    "needs ['state_dict'] or the like before .items(). The legacy format may need "
    "weights_only=False, which is only for a file that you trust";

std::string lower_case(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(),
                         [](unsigned char byte) { return std::tolower(byte); });
  return lower;
}

// The text after the first `"key":` whose value starts with one of these bytes.
std::optional<std::string_view> after_key(std::string_view text, std::string_view key,
                                          std::string_view first_bytes) {
  for (size_t at = 0; (at = text.find(key, at)) != std::string_view::npos;) {
    at += key.size();
    const size_t value = text.find_first_not_of(": \t\r\n", at);
    if (value != std::string_view::npos && first_bytes.find(text[value]) != std::string::npos) {
      return text.substr(value);
    }
  }
  return std::nullopt;
}

bool starts_an_object(std::string_view text) {
  const size_t start = text.substr(0, kHeadBytes).find_first_not_of(kBlank);
  return start != std::string_view::npos && text[start] == '{';
}

bool looks_like_text_trace(std::string_view text) {
  if (!starts_an_object(text)) {
    return false;
  }
  const auto summary = after_key(text.substr(0, kMostSearchedBytes), "\"summary\"", "{");
  return summary && after_key(summary->substr(0, kHeadBytes), "\"format\"", "123456789");
}

// Other tools write run-*.jsonl too. A file of that name that is no JSON may be a damaged log.
bool looks_like_run_log(const std::string& name, std::string_view text) {
  const std::string_view head = text.substr(0, std::min(text.find('\n'), kHeadBytes));
  const bool has_event = after_key(head, "\"event\"", "\"") && after_key(head, "\"process\"", "\"");
  if (!name.starts_with("run-")) {
    return has_event && after_key(head, "\"way\"", "\"");
  }
  return has_event || !starts_an_object(head);
}

// A Keras model is a zip file around model.weights.h5.
bool names_a_trace(std::string_view name) {
  const std::string lower = lower_case(name);
  const auto has = [&](const char* part) { return lower.find(part) != std::string::npos; };
  return ((has(".h5") || has(".hdf5")) && !has("weights") && !has("model")) ||
         has("nanhunt-traces") || lower == "trace.json";
}

bool zip_lists_a_trace(std::string_view bytes) {
  constexpr size_t kNameLengthAt = 28;
  constexpr size_t kNameAt = 46;
  std::string_view rest = bytes.substr(bytes.size() - std::min(bytes.size(), kHeadBytes));
  for (size_t at = 0; (at = rest.find("PK\1\2")) < rest.size() && at + kNameAt < rest.size();) {
    const std::string_view name =
        rest.substr(at + kNameAt, static_cast<uint8_t>(rest[at + kNameLengthAt]));
    // Ignore folders: in a PyTorch zip file, the folder has the checkpoint's own name.
    if (names_a_trace(name.substr(name.rfind('/') + 1))) {
      return true;
    }
    rest.remove_prefix(at + kNameAt);
  }
  return false;
}

bool has_pickle_suffix(std::string_view name) {
  return std::ranges::any_of(std::array{".pt", ".pth", ".bin", ".ckpt"},
                             [&](const char* suffix) { return name.ends_with(suffix); });
}

FileKind kind_of_archive(const std::string& name, std::string_view bytes) {
  const bool is_zip = packing_of(bytes) == "zip";
  if (is_zip ? zip_lists_a_trace(bytes) : names_a_trace(name)) {
    return FileKind::PackedTrace;
  }
  // PyTorch writes a zip file that starts with data.pkl. Its first releases wrote tar files.
  const bool has_pickle = bytes.substr(0, kHeadBytes).find("/data.pkl") != std::string_view::npos;
  if (is_zip ? has_pickle || has_pickle_suffix(name)
             : packing_of(bytes) == "tar" && has_pickle_suffix(name)) {
    return FileKind::Pickle;
  }
  return is_zip ? FileKind::Other : FileKind::Packed;
}

// The format has no signature, only a header's size in 8 bytes and then that JSON object. No text
// has the zeros at the size's upper end.
bool looks_like_safetensors(std::string_view bytes) {
  constexpr size_t kZerosAt = 6;
  const std::string_view rest = bytes.substr(std::min(bytes.size(), kZerosAt));
  return rest.starts_with("\0\0"sv) && starts_an_object(rest.substr(2));
}

// The opcode that states the protocol, which is from 2 to 5.
bool looks_like_pickle(std::string_view bytes) {
  return bytes.size() > 2 && bytes[0] == '\x80' && bytes[1] >= 2 && bytes[1] <= 5;
}

FileKind kind_by_checkpoint_name(std::string_view name) {
  if (name.ends_with(".safetensors.index.json")) {
    return FileKind::ShardIndex;
  }
  return name.ends_with(".safetensors") ? FileKind::Safetensors : FileKind::Other;
}

// For what is no HDF5 file, archive or run log.
FileKind kind_of_plain_file(const std::string& name, std::string_view bytes) {
  if (looks_like_text_trace(bytes)) {
    return FileKind::Candidate;
  }
  if (bytes.starts_with("version https://git-lfs.")) {
    return FileKind::LfsPointer;
  }
  if (looks_like_pickle(bytes)) {
    return FileKind::Pickle;
  }
  const std::string_view head = starts_an_object(bytes) ? bytes.substr(0, kHeadBytes) : "";
  if (const auto shards = after_key(head, "\"weight_map\"", "{")) {
    const auto has = [&](const char* text) { return shards->find(text) != std::string_view::npos; };
    return has(".bin\"") && !has(".safetensors\"") ? FileKind::Pickle : FileKind::ShardIndex;
  }
  return kind_by_checkpoint_name(name);
}

void add_checkpoint_file(const std::filesystem::path& path, CheckpointFiles& files) {
  const std::string name = lower_case(path.filename().string());
  // A file with a checkpoint's name counts as one, so that damage is reported and not skipped.
  const FileKind named = kind_by_checkpoint_name(name);
  const FileKind kind = named == FileKind::Other ? kind_of(path) : named;
  if (kind == FileKind::Safetensors) {
    files.safetensors.push_back(path);
  } else if (kind == FileKind::ShardIndex && name.find(".safetensors.") != std::string::npos) {
    files.indexes.push_back(path);
  } else if (kind == FileKind::Pickle ||
             (kind == FileKind::LfsPointer && has_pickle_suffix(name))) {
    files.unreadable.push_back(path);
  }
}

}  // namespace

std::string_view packing_of(std::string_view bytes) {
  constexpr auto kSignatures = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"PK\3\4", "zip"},
      {"\x1f\x8b\x08", "gzip"},
      {"BZh", "bzip2"},
      {"\xfd\x37zXZ\0"sv, "xz"},
      {"\x28\xb5\x2f\xfd", "zstd"},
      {"7z\xbc\xaf", "7-Zip"},
  });
  for (const auto& [signature, name] : kSignatures) {
    if (bytes.starts_with(signature)) {
      return name;
    }
  }
  constexpr size_t kTarSignatureAt = 257;
  const bool is_tar =
      bytes.size() > kTarSignatureAt && bytes.substr(kTarSignatureAt).starts_with("ustar");
  return is_tar ? "tar" : "";
}

bool has_h5_suffix(std::string_view path) {
  return lower_case(path).ends_with(".h5");
}

FileKind kind_of(const std::string& path) {
  static const std::regex own_log(R"(run-\d{8}-\d{6}-[0-9a-f]{8}\.jsonl)");
  const std::string name = lower_case(std::filesystem::path(path).filename().string());
  const bool is_json_lines = name.ends_with(".jsonl");
  if (is_json_lines && std::regex_match(name, own_log)) {
    return FileKind::RunLog;
  }
  try {
    const MappedFile file(path);
    // First, since a header's size can spell another format's signature.
    if (looks_like_safetensors(file.text())) {
      return FileKind::Safetensors;
    }
    if (has_hdf5_signature(file)) {
      return FileKind::Candidate;
    }
    if (!packing_of(file.text()).empty()) {
      return kind_of_archive(name, file.text());
    }
    if (is_json_lines) {
      return looks_like_run_log(name, file.text()) ? FileKind::RunLog : FileKind::Other;
    }
    return kind_of_plain_file(name, file.text());
  } catch (const Error&) {
    // It is empty or cannot be read, so only the name is left to go by.
    if (is_json_lines && name.starts_with("run-")) {
      return FileKind::RunLog;
    }
    return has_h5_suffix(name) || name.ends_with(".hdf5") ? FileKind::Candidate
                                                          : kind_by_checkpoint_name(name);
  }
}

void refuse_unreadable_kind(const std::string& path, FileKind kind) {
  if (kind == FileKind::LfsPointer) {
    throw NotATrace(path +
                    " is a Git LFS pointer, not the file itself; `git lfs pull` fetches that");
  }
  if (kind == FileKind::Pickle) {
    throw NotATrace(path + kAboutPickles);
  }
}

CheckpointFiles checkpoint_files(const std::string& folder) {
  namespace fs = std::filesystem;
  CheckpointFiles files;
  std::vector<fs::path> paths;
  std::error_code error;
  fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied,
                                         error);
  for (; !error && entry != fs::end(entry); entry.increment(error)) {
    // .git and .cache hold copies and unfinished downloads.
    if (std::error_code ignored; entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (!entry->is_directory(ignored)) {
      paths.push_back(entry->path());
    } else if (entry->is_symlink(ignored) || access(entry->path().c_str(), R_OK) != 0) {
      files.unentered.push_back(entry->path());
    }
  }
  require(!error, folder, " cannot be read: ", error.message());
  // In a Hugging Face cache, this puts a named link before the blob that it points to.
  std::ranges::sort(paths, {}, [](const fs::path& path) {
    return std::pair(!path.has_extension(), std::string_view(path.native()));
  });
  std::ranges::sort(files.unentered);
  for (const fs::path& path : paths) {
    add_checkpoint_file(path, files);
  }
  return files;
}

bool is_trace_or_log(const std::string& path) {
  std::error_code error;
  if (!std::filesystem::is_regular_file(path, error) || std::filesystem::is_empty(path, error)) {
    return false;
  }
  // A link may have any name.
  const FileKind kind = kind_of(std::filesystem::canonical(path, error).string());
  if (kind != FileKind::Candidate) {
    return kind == FileKind::RunLog || kind == FileKind::PackedTrace;
  }
  try {
    read_summary(path);
  } catch (const NotATrace&) {
    return false;
  } catch (const Error&) {
    return true;
  }
  return true;
}

bool is_reduced_trace(const std::string& path) {
  try {
    return read_summary(path).reduced;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace nanhunt
