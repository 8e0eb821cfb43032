#include "trace/read.h"

#include <algorithm>
#include <cerrno>
#include <future>

#include "graph/limits.h"
#include "trace/file_kind.h"
#include "trace/graph_reading.h"
#include "trace/hash.h"
#include "trace/hdf5_file.h"
#include "trace/readers.h"

namespace nanhunt {
namespace {

constexpr int64_t kBytesPerThread = int64_t{32} << 20;

void require_json(const MappedFile& file) {
  const std::string_view text = file.text();
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    throw NotATrace("is UTF-16 text; save it as UTF-8");
  }
  const size_t start = text.find_first_not_of("\xEF\xBB\xBF \t\r\n");
  if (start == std::string_view::npos || text[start] != '{') {
    throw NotATrace("is not a nanhunt trace: it is neither an HDF5 file nor a JSON object");
  }
}

template <typename Read>
auto with_path_in_errors(const std::string& path, Read read) {
  const MappedFile file(path);
  const FileKind kind = kind_of(path);
  refuse_unreadable_kind(path, kind);
  if (is_checkpoint(kind)) {
    throw NotATrace(path + " is a checkpoint, not a trace; `nanhunt show` checks its tensors");
  }
  const std::string_view packing = has_hdf5_signature(file) ? "" : packing_of(file.text());
  require(packing.empty(), path, " is not a nanhunt trace, but packed with ", packing,
          "; unpack it first");
  errno = 0;
  try {
    return read(file);
  } catch (const NotATrace& error) {
    throw NotATrace(cat(path, " ", error.what()));
  } catch (const NewerFormat& error) {
    fail(path, " ", error.what());
  } catch (const Error& error) {
    // The HDF5 library fails in the same way for lack of memory as for damage.
    require(errno != ENOMEM, "there is not enough memory to read ", path);
    fail(path,
         has_hdf5_signature(file) ? " is damaged: " : " is not a valid trace: ", error.what());
  }
}

Trace read_either_form(const MappedFile& file) {
  if (has_hdf5_signature(file)) {
    return read_hdf5_form(file);
  }
  require_json(file);
  return read_text_form(file.text());
}

}  // namespace

Trace read_trace(const std::string& path) {
  Trace whole = with_path_in_errors(path, [](const MappedFile& file) {
    Trace trace = read_either_form(file);
    trace.path = file.path;
    validate(trace);
    return trace;
  });
  require_tensors_fit(whole, machine_memory());
  return whole;
}

Summary read_summary(const std::string& path) {
  return with_path_in_errors(path, [](const MappedFile& file) {
    return has_hdf5_signature(file) ? read_hdf5_summary(file) : read_either_form(file).summary;
  });
}

void verify_tensor(const Trace& trace, int tensor) {
  const auto& [data, hash, excerpt] = trace.tensors[tensor];
  const uint8_t* bytes = data.data<uint8_t>();
  require(!hash || *hash == hash_bytes(bytes, data.bytes()), trace.path, " is damaged: tensor ",
          tensor, " does not match its hash");
  require(data.dtype != DType::Bool ||
              std::all_of(bytes, bytes + data.size(), [](uint8_t byte) { return byte <= 1; }),
          trace.path, " is damaged: the bool tensor ", tensor, " holds more than 0 and 1");
}

void verify_tensors(const Trace& trace) {
  const auto verify_share = [&](int first, int step) {
    for (int tensor = first; tensor < std::ssize(trace.tensors); tensor += step) {
      verify_tensor(trace, tensor);
    }
  };
  int64_t bytes = 0;
  for (const StoredTensor& stored : trace.tensors) {
    bytes += stored.tensor.bytes();
  }
  const int cores = static_cast<int>(std::max(std::thread::hardware_concurrency(), 1U));
  const int threads = static_cast<int>(std::clamp<int64_t>(bytes / kBytesPerThread, 1, cores));
  std::vector<std::future<void>> others;
  for (int thread = 1; thread < threads; ++thread) {
    others.push_back(std::async(verify_share, thread, threads));
  }
  verify_share(0, threads);
  for (std::future<void>& other : others) {
    other.get();
  }
}

}  // namespace nanhunt
