// Finding the safetensors files that a path means, and reading their headers.
#pragma once

#include "checkpoint/header.h"
#include "checkpoint/input_file.h"

namespace nanhunt {

struct Shard {
  std::string path;
  std::string name;  // Relative to the checkpoint's folder.
  InputFile::Stamp stamp{};
  int64_t bytes = 0;
  int64_t data_start = 0;
  std::vector<HeaderEntry> entries{};
};

struct Checkpoint {
  std::vector<Shard> shards;
  std::vector<std::string> notes;  // Which files are not checked, and why.
};

// Whether the path is a checkpoint rather than a trace. A folder that holds both means its trace.
bool means_checkpoint(const std::string& path);

// Takes a file, an index or a folder. All headers are checked here, so that a damaged checkpoint is
// refused before its data is read.
Checkpoint open_checkpoint(const std::string& path);

}  // namespace nanhunt
