// A body: how one op is computed from primitives.
#pragma once

#include <complex>
#include <optional>
#include <string>
#include <vector>

#include "graph/primitive.h"

namespace nanhunt {

enum class Combine : uint8_t { Set, Sum, Prod, Max, Min, LogSumExp };
enum class OutOfRange : uint8_t { Raise, Clamp, Fill, Drop };

// A primitive with its arguments. It reads only the attributes that docs/primitives.md gives it.
struct Node {
  Primitive primitive = Primitive::Constant;
  std::vector<int> args{};  // Slots of the body.

  DType dtype = DType::Float32;
  std::complex<double> value{};
  std::optional<int64_t> integer{};  // `value` where it is whole; a double cannot hold every int64.
  Shape shape{};                     // For iota and nonzero, {size}.
  Shape strides{};
  int64_t offset = 0;
  Shape axes{};  // For the primitives with one `axis`, {axis}.
  Shape low{};
  Shape high{};
  Shape dilations{};
  int64_t groups = 1;
  int64_t blank = 0;
  Combine combine = Combine::Sum;
  OutOfRange out_of_range = OutOfRange::Raise;
  bool wrap = false;
  bool labels = false;
  bool ignore_nan = false;
  bool descending = false;
  bool saturate = false;
  bool upper = false;
  bool unit_diagonal = false;
  bool full = false;
  bool inverse = false;
  bool tf32 = false;
  std::string message{};

  int64_t axis() const { return axes.front(); }
  // The slot in `args` at which the indexes of a gather or scatter begin.
  size_t first_index() const { return primitive == Primitive::Scatter ? 2 : 1; }
};

// Whether running the node can throw KernelFault, as the framework's kernel would raise.
inline bool can_raise(const Node& node) {
  const Raises raises = info(node.primitive).raises;
  return raises == Raises::Sometimes ||
         (raises == Raises::OnBadIndex && node.out_of_range == OutOfRange::Raise);
}

// Checks the node against its arguments and gives its result's type. Throws Error.
TensorType infer_type(const Node& node, ArgTypes args);

// A slot is a tensor of the body: the inputs come first, then the result of each node. A Body is
// valid by construction.
class Body {
 public:
  Body() = default;
  explicit Body(std::vector<TensorType> inputs)
      : types_(std::move(inputs)), input_count_(static_cast<int>(types_.size())) {}

  // Gives the new slot. Throws Error if the node is malformed.
  int add(Node node);
  void add_output(int slot);

  // A cache key: it changes whenever the body does.
  uint64_t id() const { return id_; }
  int input_count() const { return input_count_; }
  int slot_count() const { return static_cast<int>(types_.size()); }
  bool is_input(int slot) const { return slot < input_count_; }
  const Node& node(int slot) const { return nodes_[slot - input_count_]; }
  const std::vector<Node>& nodes() const { return nodes_; }
  const TensorType& type(int slot) const { return types_[slot]; }
  const std::vector<int>& outputs() const { return outputs_; }

  bool flush_denormals = false;

 private:
  static uint64_t fresh_id();

  uint64_t id_ = fresh_id();
  std::vector<TensorType> types_;
  int input_count_ = 0;
  std::vector<Node> nodes_;
  std::vector<int> outputs_;
};

}  // namespace nanhunt
