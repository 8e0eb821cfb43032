// Where an op came from.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace nanhunt {

inline constexpr int kNone = -1;

// Each enum has a table of the names that traces and reports use, in the enum's order.

// In the order of time, so phases may be compared.
enum class Phase : uint8_t { Input, Forward, Backward, Optimizer };
inline constexpr std::array<std::string_view, 4> kPhaseNames = {"input", "forward", "backward",
                                                                "optimizer"};

enum class OpKind : uint8_t { Compute, Opaque, External, Fetch };
inline constexpr std::array<std::string_view, 4> kOpKindNames = {"compute", "opaque", "external",
                                                                 "fetch"};

enum class Gradient : uint8_t { None, Rule, Custom, Accumulate, Recompute };
inline constexpr std::array<std::string_view, 5> kGradientNames = {"none", "rule", "custom",
                                                                   "accumulate", "recompute"};

template <typename Enum, size_t kCount>
std::string name_in(const std::array<std::string_view, kCount>& names, Enum value) {
  return std::string(names[static_cast<size_t>(value)]);
}

struct Statement;

// One level of a Python stack.
struct Frame {
  std::string file;
  int64_t line = 0;
  std::string function;
  std::string code;
  // The bytes of `code` that made the call; both 0 where unknown.
  int64_t begin = 0;
  int64_t end = 0;
  bool user = true;
  // Null unless the recorder parsed the line. One of the expressions in `calls` made the call.
  std::shared_ptr<const Statement> statement{};
  std::vector<int> calls{};
  // Set by Trace::full_location(): the innermost line, in a library such as transformers, that this
  // line calls into.
  std::shared_ptr<const Frame> library{};
};

enum class MapKind : uint8_t { Vmap, Pmap, Replica };
inline constexpr std::array<std::string_view, 3> kMapKindNames = {"vmap", "pmap", "replica"};

// An op under vmap or the like either runs for all members at once, along `axis` of its results, or
// for the one member `index`.
struct Mapping {
  MapKind kind = MapKind::Vmap;
  int axis = kNone;
  int index = kNone;
};

// What all runs of one call in the source have in common.
struct Site {
  std::string name;
  Phase phase = Phase::Forward;
  OpKind kind = OpKind::Compute;
  Gradient gradient = Gradient::None;
  int stack = kNone;
  std::string scope;
  std::string arguments;
  std::string label;
  std::vector<std::string> operand_names;
  std::vector<Mapping> maps{};
  int region = kNone;  // The compiled region that its ops belong to.

  bool is_stored() const { return kind == OpKind::Opaque || kind == OpKind::External; }
};

}  // namespace nanhunt
