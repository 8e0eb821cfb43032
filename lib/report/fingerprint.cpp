#include "report/fingerprint.h"

#include <algorithm>
#include <iomanip>

#include "report/source_root.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

// 64-bit FNV-1a.
std::string hash_of(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : text) {
    hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  }
  return cat(std::hex, std::setw(16), std::setfill('0'), hash);
}

std::string subject_of(const Finding& finding) {
  if (!finding.tensor.empty()) {
    return finding.tensor;
  }
  if (!finding.gradient_of.empty() || !finding.op) {
    return finding.gradient_of;
  }
  return finding.op->name;
}

}  // namespace

std::string fingerprint_of(const std::string& cause, const std::string& subject,
                           const std::optional<Frame>& location) {
  const Frame frame = location.value_or(Frame{});
  const std::string file = frame.file.substr(frame.file.find_last_of("/\\") + 1);
  const std::string line = frame.code.empty() ? std::to_string(frame.line) : bare_code(frame);
  return hash_of(cat(cause, '\n', subject, '\n', file, '\n', frame.function, '\n', line));
}

void add_fingerprints(Report& report) {
  std::vector<Finding*> in_order;
  for (Finding& finding : report.findings) {
    if (finding.fingerprint.empty()) {
      in_order.push_back(&finding);
    }
  }
  std::ranges::stable_sort(in_order, {}, [](const Finding* finding) {
    return finding->location ? finding->location->line : 0;
  });
  std::map<std::string, int> seen;
  for (Finding* finding : in_order) {
    const std::string hash =
        fingerprint_of(finding->cause, subject_of(*finding), finding->location);
    const int earlier = seen[hash]++;
    finding->fingerprint = earlier == 0 ? hash : cat(hash, "-", earlier + 1);
  }
}

}  // namespace nanhunt
