// An activation that nothing bounds. It overflows an exponential, or drives a softmax or a sigmoid
// to exactly 0 or 1 ahead of a log, a root or a division.
#include <algorithm>

#include "audit/layers.h"
#include "audit/other_batches.h"
#include "audit/singular.h"
#include "audit/traps.h"

namespace nanhunt::traps {
namespace {

constexpr double kGrowthStep = 4;
constexpr double kMostBatchGrowth = 1024;
constexpr double kMostLayerGrowth = 1 << 20;
// Activations grow up to this many times the argument at which exp overflows. That leaves room for
// a temperature, and stops long before plain arithmetic overflows or loses all its digits.
constexpr double kMostOverflows = 24;
constexpr size_t kMostGrownInputs = 4;
constexpr int64_t kMostSampled = 4096;

Range range_of_sample(const Tensor& tensor) {
  Range range{HUGE_VAL, -HUGE_VAL};
  const int64_t step = (tensor.size() / kMostSampled) | 1;
  for (int64_t at = 0; at < tensor.size(); at += step) {
    range = {std::fmin(range.low, tensor.at(at)), std::fmax(range.high, tensor.at(at))};
  }
  return range;
}

// Values of one sign, such as distances, may be so on purpose, and must not be negated.
bool has_both_signs(Range range) {
  return range.low < 0 && range.high > 0;
}

bool saturates_or_overflows(const RiskyNode& risky) {
  const auto is_bounded = [&](const View& view) {
    const Range& range = risky.auditor.ranges[view.value];
    return std::isfinite(range.high - range.low) && is_float(risky.trace.type(view).dtype);
  };
  const bool is_own_exponential =
      risky.node.primitive == Primitive::Pow &&
      !is_constant(risky.auditor.base, {risky.place.op, risky.node.args[1]});
  return is_exponential(risky.node) || is_own_exponential ||
         risky.has_node_behind(is_exponential) || std::ranges::any_of(risky.sources, is_bounded);
}

// For a model without layers, such as a * x + b: where the batch is multiplied by what is trained.
std::vector<View> weighted_sources(const RiskyNode& risky) {
  const Auditor& auditor = risky.auditor;
  const auto is_weight = [&](const View& view) {
    return auditor.varies[view.value] && !auditor.from_batch[view.value];
  };
  const auto multiplies = [](const Node& node) {
    return node.primitive == Primitive::Mul || sums_products(node);
  };
  std::vector<View> weighted = risky.sources;
  std::erase_if(weighted, [&](const View& view) {
    const int op = risky.trace.producer(view.value);
    return op == kNone || !has_node(risky.trace.body(op), multiplies) ||
           std::ranges::none_of(risky.trace.operands(op), is_weight);
  });
  return weighted;
}

// Tensors that are scaled together.
struct Scaling {
  std::vector<View> views;
  double most = 1;
  bool may_negate = false;
};

class GrowthSearch {
 public:
  explicit GrowthSearch(RiskyNode& risky)
      : risky_(risky),
        auditor_(risky.auditor),
        activations_(risky.layers.empty() ? weighted_sources(risky) : risky.layers) {}

  bool triggers() {
    // The layers are near the op, so they tell at little cost whether any batch could do it.
    const Scaling layers = growth_of_layers();
    const std::vector<double> factors = factors_that_hit(layers);
    if (!layers.views.empty() && factors.empty()) {
      return false;
    }
    const auto batch_triggers = [&](const Scaling& input) {
      return triggers_with(input, factors_that_hit(input));
    };
    return std::ranges::any_of(growths_of_batch(), batch_triggers) ||
           triggers_with(layers, factors);
  }

 private:
  // Scales the results of all layers at once, as larger weights would, so that two runs of one
  // layer still agree.
  Scaling growth_of_layers() const {
    const auto is_signed = [&](const View& layer) {
      const int weights = weights_of_layer(auditor_.base, auditor_.trace.producer(layer.value));
      return has_both_signs(range_of_sample(auditor_.base.buffer(weights)));
    };
    return {risky_.layers, kMostLayerGrowth, std::ranges::all_of(risky_.layers, is_signed)};
  }

  // Data within [0, 1] is taken for pixels, probabilities or flags, and is not scaled.
  std::vector<Scaling> growths_of_batch() const {
    std::vector<Scaling> growths;
    for (const Input* input : batch_behind(auditor_.trace, activations_)) {
      const Range range = range_of_sample(auditor_.base.read(input->view));
      if (is_float(auditor_.trace.type(input->view).dtype) && (range.low < 0 || range.high > 1) &&
          growths.size() < kMostGrownInputs) {
        growths.push_back({{input->view}, kMostBatchGrowth, has_both_signs(range)});
      }
    }
    return growths;
  }

  Perturbation grown(const Scaling& growth, double factor) const {
    Perturbation perturbation;
    for (const View& view : growth.views) {
      perturbation.add(auditor_.perturbation(view.value, auditor_.trace.layout(view),
                                             [&](double value) { return value * factor; }));
    }
    perturbation.description =
        cat(auditor_.names_of(perturbation), perturbation.buffers.size() > 1 ? " are " : " is ",
            factor < 0 ? "negated and " : "", number(std::fabs(factor)), " times as large");
    return perturbation;
  }

  bool is_too_large(Replay& preview) const {
    const DType dtype = auditor_.trace.body(risky_.place.op)->type(risky_.place.slot).dtype;
    const double limit = kMostOverflows * std::log(info(dtype).largest);
    try {
      return std::ranges::any_of(activations_, [&](const View& view) {
        return preview.backend().scan(preview.read(view)).max_abs > limit;
      });
    } catch (const Unavailable&) {
      return true;
    }
  }

  // The factors that make the op fail in a preview: for each sign the least, and then the greatest.
  std::vector<double> factors_that_hit(const Scaling& growth) const {
    std::vector<double> least;
    std::vector<double> greatest;
    for (const double sign : {1, -1}) {
      if (growth.views.empty() || (sign < 0 && !growth.may_negate)) {
        continue;
      }
      std::vector<double> hits;
      for (int power = 1; std::pow(kGrowthStep, power) <= growth.most; ++power) {
        const double factor = sign * std::pow(kGrowthStep, power);
        Replay preview = auditor_.preview(grown(growth, factor));
        if (is_too_large(preview)) {
          break;
        }
        if (risky_.is_hit(preview)) {
          hits.push_back(factor);
        }
      }
      if (!hits.empty()) {
        least.push_back(hits.front());
      }
      if (hits.size() > 1) {
        greatest.push_back(hits.back());
      }
    }
    least.insert(least.end(), greatest.begin(), greatest.end());
    return least;
  }

  bool triggers_with(const Scaling& growth, const std::vector<double>& factors) {
    risky_.allow_replays(std::ssize(factors));
    return std::ranges::any_of(
        factors, [&](double factor) { return risky_.triggers(grown(growth, factor)); });
  }

  RiskyNode& risky_;
  Auditor& auditor_;
  std::vector<View> activations_;
};

}  // namespace

bool activation_is_large(RiskyNode& risky) {
  return saturates_or_overflows(risky) && GrowthSearch(risky).triggers();
}

}  // namespace nanhunt::traps
