// Telling traces and run logs from other files, by a cheap look at their content.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace nanhunt {

enum class FileKind : uint8_t {
  Other,
  Candidate,  // A trace, or something that only read_summary can tell from one.
  RunLog,
  PackedTrace,  // An archive that names a trace.
  Packed,       // An archive that does not say what it holds.
};

FileKind kind_of(const std::string& path);

// Whether it is a trace, even a damaged or packed one, or a run log.
bool is_trace_or_log(const std::string& path);
bool is_reduced_trace(const std::string& path);

// As in "gzip". Empty if the bytes begin no archive.
std::string_view packing_of(std::string_view bytes);

// In any letter case.
bool has_h5_suffix(std::string_view path);

}  // namespace nanhunt
