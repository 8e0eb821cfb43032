// Telling traces, run logs and checkpoints from other files, by a cheap look at their content.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace nanhunt {

enum class FileKind : uint8_t {
  Other,
  Candidate,  // Probably a trace; read_summary decides.
  RunLog,
  PackedTrace,  // An archive that names a trace.
  Packed,       // An archive that does not say what it holds.
  LfsPointer,   // What Git leaves in place of a large file that it has not fetched.
  // Checkpoints, even damaged ones.
  Safetensors,
  ShardIndex,
  Pickle,  // A pickle, or an index of pickled shards.
};

FileKind kind_of(const std::string& path);

inline bool is_checkpoint(FileKind kind) {
  return kind == FileKind::Safetensors || kind == FileKind::ShardIndex || kind == FileKind::Pickle;
}

// For a pickle or a Git LFS pointer, throws NotATrace with what to do about it.
void refuse_unreadable_kind(const std::string& path, FileKind kind);

struct CheckpointFiles {
  std::vector<std::string> indexes;
  std::vector<std::string> safetensors;
  std::vector<std::string> unreadable;  // Pickles, and Git LFS pointers to them.
  std::vector<std::string> unentered;   // Links to folders, and folders that cannot be read.

  bool empty() const { return indexes.empty() && safetensors.empty() && unreadable.empty(); }
};

// The checkpoint files in the folder and below it, except hidden ones.
CheckpointFiles checkpoint_files(const std::string& folder);

// Whether it is a trace, even a damaged or packed one, or a run log.
bool is_trace_or_log(const std::string& path);
bool is_reduced_trace(const std::string& path);

// The archive format, such as "gzip". Empty if the bytes are not an archive.
std::string_view packing_of(std::string_view bytes);

// In any letter case.
bool has_h5_suffix(std::string_view path);

}  // namespace nanhunt
