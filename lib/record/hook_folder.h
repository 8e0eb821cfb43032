// A temporary folder with a sitecustomize.py. Python imports that at start-up, so each Python of
// the recorded command loads nanhunt's hooks before the user's code.
#pragma once

#include <filesystem>

namespace nanhunt {

class HookFolder {
 public:
  HookFolder();
  ~HookFolder();
  HookFolder(const HookFolder&) = delete;
  HookFolder& operator=(const HookFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  // For the processes that are started from now on.
  void put_first_on_python_path() const;

 private:
  std::filesystem::path path_;
};

}  // namespace nanhunt
