#include "report/source_root.h"

#include <algorithm>
#include <fstream>

namespace nanhunt {
namespace {

namespace fs = std::filesystem;

fs::path default_root() {
  std::error_code ignored;
  fs::path here = fs::current_path(ignored);
  for (fs::path folder = here; folder.has_relative_path(); folder = folder.parent_path()) {
    if (fs::exists(folder / ".git", ignored)) {
      return folder;
    }
  }
  for (const char* name : {"GITHUB_WORKSPACE", "CI_PROJECT_DIR"}) {
    if (const char* workspace = std::getenv(name); workspace != nullptr && *workspace != '\0') {
      return workspace;
    }
  }
  return here;
}

fs::path resolved(const fs::path& path) {
  std::error_code error;
  const fs::path real = fs::weakly_canonical(fs::absolute(path, error), error);
  return error ? path.lexically_normal() : real;
}

bool stays_inside(const fs::path& relative) {
  return !relative.empty() && *relative.begin() != "..";
}

bool holds_line(const fs::path& path, const std::string& code) {
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored)) {
    return false;
  }
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.find(code) != std::string::npos) {
      return true;
    }
  }
  return false;
}

}  // namespace

SourceRoot::SourceRoot(const std::string& folder)
    : root_(resolved(folder.empty() ? default_root() : fs::path(folder))) {}

std::optional<std::string> SourceRoot::relative(const Frame& frame) const {
  std::string spelled = frame.file;
  std::ranges::replace(spelled, '\\', '/');
  const fs::path file = fs::path(spelled).lexically_normal();
  std::error_code ignored;
  if (file.is_absolute() || fs::exists(file, ignored)) {
    if (const fs::path inside = resolved(file).lexically_relative(root_); stays_inside(inside)) {
      return inside.string();
    }
  }
  const std::vector<fs::path> parts(file.begin(), file.end());
  for (size_t first = file.is_absolute() ? 1 : 0; frame.user && first < parts.size(); ++first) {
    fs::path tail;
    for (size_t part = first; part < parts.size(); ++part) {
      tail /= parts[part];
    }
    if (stays_inside(tail) && holds_line(root_ / tail, bare_code(frame))) {
      return tail.string();
    }
  }
  return file.is_relative() && stays_inside(file) ? std::optional(file.string()) : std::nullopt;
}

std::string bare_code(const Frame& frame) {
  return frame.code.substr(std::min(frame.code.find_first_not_of(" \t"), frame.code.size()));
}

}  // namespace nanhunt
