// Goes back from a loss to the sums in which the rows meet, and hands its value down on the way.
// For mean(a) + 0.1 * sum(b * mask) / sum(mask) = 3 + 1:
//
//   +    gives 3 to one side and 1 to the other
//   * /  pass all of it to the side that depends on the parameters
//   sum  divides it among the elements of a and of b * mask, each of which has one row
#include "spike/row_shares.h"

#include <algorithm>
#include <numeric>

#include "spike/statistics.h"

namespace nanhunt {
namespace {

// Each takes a pass over the forward graph. A loss made of batch statistics would need hundreds.
constexpr int kMostRounds = 6;

// A node that adds up rows, with the arguments that keep them apart.
struct RowSum {
  Place place;
  double share = 0;
  std::vector<std::pair<int, RowLabels>> args{};
};

bool adds_elements(const Node& node) {
  using enum Primitive;
  return node.primitive == Reduce || node.primitive == Dot || node.primitive == ConvWeightGrad ||
         node.primitive == Scatter || node.primitive == Fold;
}

class SumSearch {
 public:
  SumSearch(Replay& replay, const Batch& batch)
      : replay_(replay),
        trace_(replay.trace()),
        batch_(batch),
        from_batch_(computed_from(trace_, InputRole::Batch)),
        from_parameters_(computed_from(trace_, InputRole::Parameter)) {}

  std::vector<RowSum> run(const std::vector<View>& totals) {
    for (const View& total : totals) {
      const bool is_number = trace_.layout(total).size() == 1;
      propagate_to_value(total.value, is_number ? replay_.read(total).at(0) : 1);
    }
    for (int round = 0; round < kMostRounds && !pending_.empty(); ++round) {
      label(next_sums());
    }
    return std::move(sums_);
  }

 private:
  void propagate_to_value(int value, double share) {
    const int op = trace_.producer(value);
    if (op == kNone || !from_batch_[value]) {
      return;
    }
    if (const Body* body = trace_.body(op)) {
      pending_[{op, body->outputs()[trace_.result_index(value)]}] += share;
    }
  }

  // The float arguments that depend on both the batch and the parameters.
  std::vector<size_t> learned_args(const Place& place) const {
    const Body& body = *trace_.body(place.op);
    const Node& node = body.node(place.slot);
    const std::vector<bool> of_batch = slots_from(trace_, place.op, from_batch_);
    const std::vector<bool> of_parameters = slots_from(trace_, place.op, from_parameters_);
    // The seed of a backward pass need not come from the loss.
    const bool is_gradient = trace_.site(place.op).phase > Phase::Forward;
    std::vector<size_t> args;
    for (size_t arg = 0; arg < node.args.size(); ++arg) {
      const int slot = node.args[arg];
      if (is_float(body.type(slot).dtype) && of_batch[slot] &&
          (of_parameters[slot] || (is_gradient && adds_elements(node)))) {
        args.push_back(arg);
      }
    }
    return args;
  }

  void propagate(const Place& place, double share) {
    const Body& body = *trace_.body(place.op);
    if (body.is_input(place.slot)) {
      propagate_to_value(trace_.operands(place.op)[place.slot].value, share);
      return;
    }
    using enum Primitive;
    const Node& node = body.node(place.slot);
    std::vector<size_t> args = learned_args(place);
    const bool adds = node.primitive == Add || node.primitive == Sub || node.primitive == Concat;
    if (!adds || trace_.site(place.op).phase > Phase::Forward) {
      // A divisor, or a single number beside a tensor, only scales.
      const auto size = [&](size_t arg) { return element_count(body.type(node.args[arg]).shape); };
      if (!adds && args.size() == 2 && (node.primitive == Div || size(0) != size(1))) {
        args = {node.primitive == Div || size(args[0]) > size(args[1]) ? args[0] : args[1]};
      }
      for (const size_t arg : args) {
        pending_[{place.op, node.args[arg]}] += share / static_cast<double>(args.size());
      }
      return;
    }
    BodyValues values(replay_, place.op);
    const double total = Floats(replay_.backend(), values.at(place.slot)).sum();
    for (const size_t arg : total == 0 ? std::vector<size_t>{} : args) {
      const Tensor part = node.primitive == Concat ? values.arg(place.slot, arg)
                                                   : values.aligned_arg(place.slot, arg);
      const double sign = node.primitive == Sub && arg == 1 ? -1 : 1;
      pending_[{place.op, node.args[arg]}] +=
          share * sign * Floats(replay_.backend(), part).sum() / total;
    }
  }

  std::vector<RowSum> next_sums() {
    std::vector<RowSum> found;
    while (!pending_.empty()) {
      const auto entry = pending_.extract(std::prev(pending_.end()));
      const Place place{entry.key().first, entry.key().second};
      const Body& body = *trace_.body(place.op);
      if (!body.is_input(place.slot) && adds_elements(body.node(place.slot))) {
        found.push_back({place, entry.mapped()});
      } else {
        propagate(place, entry.mapped());
      }
    }
    return found;
  }

  void label(std::vector<RowSum> found) {
    std::vector<Place> places;
    for (RowSum& sum : found) {
      for (const size_t arg : learned_args(sum.place)) {
        const int slot = trace_.body(sum.place.op)->node(sum.place.slot).args[arg];
        sum.args.emplace_back(slot, RowLabels{});
        places.push_back(sum.place.with_slot(slot));
      }
    }
    std::vector<RowLabels> labels = label_rows(replay_, batch_, places);
    auto next = labels.begin();
    for (RowSum& sum : found) {
      for (auto& arg : sum.args) {
        arg.second = std::move(*next++);
      }
      std::erase_if(sum.args, [](const auto& arg) { return !arg.second.are_separate(); });
      if (sum.args.empty()) {
        propagate(sum.place, sum.share);
      } else {
        sums_.push_back(std::move(sum));
      }
    }
  }

  Replay& replay_;
  const Trace& trace_;
  const Batch& batch_;
  std::vector<bool> from_batch_;
  std::vector<bool> from_parameters_;
  std::map<std::pair<int, int>, double> pending_;  // By op and slot.
  std::vector<RowSum> sums_;
};

// Adds up term(position) by row.
std::vector<double> by_row(const RowLabels& labels, int64_t rows,
                           const std::function<double(int64_t)>& term) {
  std::vector<double> sums(rows);
  for (int64_t position = 0; position < std::ssize(labels.digits.front()); ++position) {
    if (const int64_t row = labels.at(position); row >= 0) {
      sums[row] += term(position);
    }
  }
  return sums;
}

void add_in_proportion(const std::vector<double>& parts, double share, std::vector<double>& into) {
  const double total = std::accumulate(parts.begin(), parts.end(), 0.0);
  into.resize(parts.size());
  for (size_t row = 0; row < parts.size() && total != 0; ++row) {
    into[row] += share * parts[row] / total;
  }
}

}  // namespace

std::vector<bool> slots_from(const Trace& trace, int op, const std::vector<bool>& values) {
  const Body& body = *trace.body(op);
  std::vector<bool> slots(body.slot_count());
  for (int slot = 0; slot < body.slot_count(); ++slot) {
    slots[slot] = body.is_input(slot) ? values[trace.operands(op)[slot].value]
                                      : std::ranges::any_of(body.node(slot).args,
                                                            [&](int arg) { return slots[arg]; });
  }
  return slots;
}

RowShares shares_of_loss(Replay& replay, const Batch& batch, const std::vector<View>& losses) {
  RowShares shares;
  for (const RowSum& sum : SumSearch(replay, batch).run(losses)) {
    BodyValues values(replay, sum.place);
    const auto& [slot, labels] = sum.args.front();
    const Floats terms(replay.backend(), values.at(slot));
    // A product of two vectors is a weighted sum.
    const Node& node = values.body().node(sum.place.slot);
    std::optional<Floats> weights;
    if (node.primitive == Primitive::Dot && values.at(sum.place.slot).size() == 1) {
      weights.emplace(replay.backend(), values.arg(sum.place.slot, node.args[0] == slot ? 1 : 0));
    }
    const auto term = [&](int64_t at) { return terms[at] * (weights ? (*weights)[at] : 1); };
    const auto counts = [&](int64_t at) { return term(at) != 0 ? 1 : 0; };
    add_in_proportion(by_row(labels, batch.size, term), sum.share, shares.own);
    add_in_proportion(by_row(labels, batch.size, counts), sum.share, shares.if_equal);
  }
  return shares;
}

std::vector<double> shares_of_gradient(Replay& replay, const Batch& batch, const View& gradient) {
  std::vector<double> norms;
  for (const RowSum& sum : SumSearch(replay, batch).run({gradient})) {
    BodyValues values(replay, sum.place);
    // A row adds the outer product of its parts of the arguments.
    std::vector<double> products(batch.size, 1);
    for (const auto& [slot, labels] : sum.args) {
      const Floats terms(replay.backend(), values.at(slot));
      const std::vector<double> squares =
          by_row(labels, batch.size, [&](int64_t at) { return terms[at] * terms[at]; });
      std::ranges::transform(products, squares, products.begin(), std::multiplies<>());
    }
    norms.resize(batch.size);
    std::ranges::transform(norms, products, norms.begin(), [](double norm, double square) {
      return std::hypot(norm, std::sqrt(square));
    });
  }
  return norms;
}

}  // namespace nanhunt
