// Paths as a repository knows them.
#pragma once

#include <filesystem>
#include <optional>

#include "graph/site.h"

namespace nanhunt {

class SourceRoot {
 public:
  // With no folder: the Git checkout around the working folder, else the CI job's workspace, else
  // the working folder.
  explicit SourceRoot(const std::string& folder);

  // Empty for a file that is not in the repository. A trace from another checkout is matched by
  // the end of its path, if the file there holds the frame's line.
  std::optional<std::string> relative(const Frame& frame) const;
  // The same, or else the path as it was recorded.
  std::string shown(const Frame& frame) const { return relative(frame).value_or(frame.file); }
  const std::filesystem::path& folder() const { return root_; }

 private:
  std::filesystem::path root_;
};

// The frame's line without its indentation.
std::string bare_code(const Frame& frame);

}  // namespace nanhunt
