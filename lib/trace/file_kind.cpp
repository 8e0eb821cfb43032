#include "trace/file_kind.h"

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
// Nobody writes a larger trace as text, but data sets are larger.
constexpr size_t kMostSearchedBytes = size_t{32} << 20;
constexpr std::string_view kBlank = "\xEF\xBB\xBF \t\r\n";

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
    // PyTorch's zip files have one folder, which is called as the file is.
    if (names_a_trace(name.substr(name.rfind('/') + 1))) {
      return true;
    }
    rest.remove_prefix(at + kNameAt);
  }
  return false;
}

FileKind kind_of_archive(const std::string& name, std::string_view bytes) {
  if (packing_of(bytes) == "zip") {
    return zip_lists_a_trace(bytes) ? FileKind::PackedTrace : FileKind::Other;
  }
  return names_a_trace(name) ? FileKind::PackedTrace : FileKind::Packed;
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
    if (has_hdf5_signature(file)) {
      return FileKind::Candidate;
    }
    if (!packing_of(file.text()).empty()) {
      return kind_of_archive(name, file.text());
    }
    if (is_json_lines) {
      return looks_like_run_log(name, file.text()) ? FileKind::RunLog : FileKind::Other;
    }
    return looks_like_text_trace(file.text()) ? FileKind::Candidate : FileKind::Other;
  } catch (const Error&) {
    // It is empty or cannot be read, so only the name is left to go by.
    if (is_json_lines && name.starts_with("run-")) {
      return FileKind::RunLog;
    }
    return has_h5_suffix(name) || name.ends_with(".hdf5") ? FileKind::Candidate : FileKind::Other;
  }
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
