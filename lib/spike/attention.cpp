#include "spike/attention.h"

#include <algorithm>
#include <set>

#include "finding/wording.h"
#include "spike/row_shares.h"
#include "spike/statistics.h"

namespace nanhunt {
namespace {

constexpr size_t kLongestChain = 24;
constexpr double kSaturatedWeight = 0.99;

// A node, and the argument by which a chain of them goes on.
struct Link {
  Place place;
  size_t arg = 0;
};

struct AttentionLayer {
  Link mixing;  // The product of the weights with the values.
  Place exp;
  Place scores;               // The product of the queries with the keys.
  std::vector<Link> scaling;  // From the exp back to the scores.
};

class AttentionSearch {
 public:
  explicit AttentionSearch(Replay& replay)
      : replay_(replay),
        trace_(replay.trace()),
        from_batch_(computed_from(trace_, InputRole::Batch)),
        from_parameters_(computed_from(trace_, InputRole::Parameter)) {}

  std::vector<AttentionLayer> layers() const {
    std::vector<AttentionLayer> found;
    for (int op = 0; op < trace_.op_count(); ++op) {
      const Body* body = trace_.body(op);
      if (trace_.site(op).phase != Phase::Forward || !has_node(body, Primitive::Dot) ||
          trace_.site(op).gradient != Gradient::None) {
        continue;
      }
      for (int slot = body->input_count(); slot < body->slot_count(); ++slot) {
        if (body->node(slot).primitive == Primitive::Dot && mixes_values({op, slot})) {
          for (const size_t arg : activations({op, slot})) {
            add_layer({{op, slot}, arg}, found);
          }
        }
      }
    }
    return found;
  }

  double largest_score(const AttentionLayer& layer) {
    BodyValues scores(replay_, layer.scores.op);
    double largest = 0;
    for (const int block : scores.blocks()) {
      scores.open(block);
      largest = std::max(largest, replay_.backend().scan(scores.at(layer.scores.slot)).max_abs);
    }
    for (auto link = layer.scaling.rbegin(); link != layer.scaling.rend(); ++link) {
      largest = scaled(largest, *link);
    }
    return largest;
  }

  double saturated_share(const AttentionLayer& layer) {
    BodyValues values(replay_, layer.mixing.place.op);
    double rows = 0;
    double saturated = 0;
    for (const int block : values.blocks()) {
      values.open(block);
      const Tensor& weights = values.arg(layer.mixing.place.slot, layer.mixing.arg);
      if (weights.size() == 0) {
        continue;
      }
      const int64_t keys = std::ssize(weights.shape()) - 1 - static_cast<int64_t>(layer.mixing.arg);
      const Floats peaks = reduced(weights, Combine::Max, keys);
      const Floats sums = reduced(weights, Combine::Sum, keys);
      for (int64_t row = 0; row < sums.size(); ++row) {
        rows += sums[row] > 0 ? 1 : 0;
        saturated += sums[row] > 0 && peaks[row] >= kSaturatedWeight * sums[row] ? 1 : 0;
      }
    }
    return saturated / std::max(rows, 1.0);
  }

  // The weights of the queries and keys: goes back from the scores as far as the nearest products.
  std::vector<const Input*> projections(const AttentionLayer& layer) const {
    std::vector<const Input*> found;
    std::set<int> pending;
    const Place mixing = layer.mixing.place;
    // In a fused op, the values are no source of the scores.
    const int skipped =
        mixing.op == layer.scores.op
            ? operand_behind(*trace_.body(mixing.op), node_at(mixing).args[1 - layer.mixing.arg])
            : kNone;
    for (int operand = 0; operand < trace_.ops[layer.scores.op].operand_count; ++operand) {
      if (operand != skipped) {
        pending.insert(trace_.operands(layer.scores.op)[operand].value);
      }
    }
    while (!pending.empty()) {
      const int value = pending.extract(std::prev(pending.end())).value();
      const Input* input = trace_.is_leaf(value) ? input_of(trace_, value) : nullptr;
      if (input != nullptr && input->role == InputRole::Parameter &&
          trace_.type(input->view).shape.size() > 1) {
        found.push_back(input);
      } else if (const int op = trace_.producer(value); op != kNone) {
        const bool projects = has_node(trace_.body(op), sums_products);
        for (const View& operand : trace_.operands(op)) {
          if (!projects || !from_batch_[operand.value]) {
            pending.insert(operand.value);
          }
        }
      }
    }
    // Drop the biases, which may have several axes too but are far smaller.
    const auto size_of = [&](const Input* input) { return trace_.layout(input->view).size(); };
    const int64_t largest = found.empty() ? 0 : size_of(std::ranges::max(found, {}, size_of));
    std::erase_if(found, [&](const Input* input) { return size_of(input) * 8 < largest; });
    return found;
  }

 private:
  const Node& node_at(const Place& place) const { return trace_.body(place.op)->node(place.slot); }

  // Both factors must come from the batch, and the result must be a matrix. That rules out a
  // classifier's softmax, which is multiplied by labels or a table.
  bool mixes_values(const Place& dot) const {
    const std::vector<bool> of_batch = slots_from(trace_, dot.op, from_batch_);
    const Shape& shape = trace_.body(dot.op)->type(dot.slot).shape;
    return std::ranges::all_of(node_at(dot).args, [&](int arg) { return of_batch[arg]; }) &&
           shape[shape.size() - 2] * shape.back() > 1;
  }

  // The float arguments that depend on both the batch and the parameters, which a mask does not.
  std::vector<size_t> activations(const Place& place) const {
    const std::vector<bool> of_batch = slots_from(trace_, place.op, from_batch_);
    const std::vector<bool> of_parameters = slots_from(trace_, place.op, from_parameters_);
    std::vector<size_t> args;
    for (size_t arg = 0; arg < node_at(place).args.size(); ++arg) {
      const int slot = node_at(place).args[arg];
      if (of_batch[slot] && of_parameters[slot] &&
          is_float(trace_.body(place.op)->type(slot).dtype)) {
        args.push_back(arg);
      }
    }
    return args;
  }

  // Follows the first activation back through element primitives, and adds them to the chain.
  std::optional<Place> back_to(Primitive wanted, Link link, std::vector<Link>& chain) const {
    while (chain.size() < kLongestChain) {
      const Source source = source_of_arg(replay_, link.place, link.arg);
      if (source.node == nullptr) {
        break;
      }
      if (source.node->primitive == wanted) {
        return source.place;
      }
      const std::vector<size_t> args = activations(source.place);
      if (args.empty() || !is_elementwise_or_move(source.node->primitive)) {
        break;
      }
      link = chain.emplace_back(Link{source.place, args.front()});
    }
    return std::nullopt;
  }

  void add_layer(const Link& mixing, std::vector<AttentionLayer>& found) const {
    std::vector<Link> weighting;
    std::vector<Link> scaling;
    const std::optional<Place> exp = back_to(Primitive::Exp, mixing, weighting);
    const std::optional<Place> scores =
        exp ? back_to(Primitive::Dot, {*exp, 0}, scaling) : std::nullopt;
    // An exp that is not normalised is an activation function.
    const auto normalises = [&](const Link& link) {
      const Primitive primitive = node_at(link.place).primitive;
      return (primitive == Primitive::Div || primitive == Primitive::Sub) &&
             activations(link.place).size() == 2;
    };
    if (exp && scores &&
        (std::ranges::any_of(weighting, normalises) || std::ranges::any_of(scaling, normalises))) {
      found.push_back({mixing, *exp, *scores, scaling});
    }
  }

  double scaled(double largest, const Link& link) {
    const Primitive primitive = node_at(link.place).primitive;
    if (primitive == Primitive::Tanh) {
      return std::tanh(largest);
    }
    if (primitive != Primitive::Mul && primitive != Primitive::Div) {
      return largest;
    }
    BodyValues values(replay_, link.place.op);
    values.open(values.blocks().front());
    const double other = replay_.backend().scan(values.arg(link.place.slot, 1 - link.arg)).max_abs;
    return other == 0 ? largest : primitive == Primitive::Mul ? largest * other : largest / other;
  }

  Floats reduced(const Tensor& tensor, Combine combine, int64_t axis) {
    Body body({tensor.type()});
    const int slot =
        body.add({.primitive = Primitive::Reduce, .args = {0}, .axes = {axis}, .combine = combine});
    return {replay_.backend(), replay_.backend().evaluate(body, slot, std::span(&tensor, 1))};
  }

  Replay& replay_;
  const Trace& trace_;
  std::vector<bool> from_batch_;
  std::vector<bool> from_parameters_;
};

}  // namespace

std::optional<Attention> find_sharpest_attention(Replay& replay) {
  AttentionSearch search(replay);
  std::optional<AttentionLayer> sharpest;
  double largest = 0;
  for (const AttentionLayer& layer : search.layers()) {
    if (const double score = search.largest_score(layer); score > largest) {
      largest = score;
      sharpest = layer;
    }
  }
  if (!sharpest) {
    return std::nullopt;
  }
  return Attention{sharpest->exp.op, sharpest->scores.op, largest,
                   search.saturated_share(*sharpest), search.projections(*sharpest)};
}

}  // namespace nanhunt
