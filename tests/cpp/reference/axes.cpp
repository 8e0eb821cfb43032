#include <algorithm>
#include <numeric>

#include "kernels/attributes.h"
#include "kernels/functor_table.h"
#include "reference/evaluation.h"

namespace nanhunt::reference {
namespace {

// The elements that differ only along the node's axes.
template <typename Wide>
struct Line {
  std::vector<int64_t> positions;
  std::vector<Wide> values;
};

template <typename Wide>
std::vector<Line<Wide>> split_into_lines(const Evaluation& eval) {
  const Tensor& input = eval.args[0];
  Shape kept = input.shape();
  for (const int64_t axis : eval.node.axes) {
    kept[axis] = 1;
  }
  std::vector<Line<Wide>> lines(element_count(kept));
  const Layout line_of = Layout::row_major(kept).broadcast_to(input.shape());
  for (int64_t i = 0; i < input.size(); ++i) {
    Line<Wide>& line = lines[line_of.locate(i)];
    line.positions.push_back(i);
    line.values.push_back(eval.read<Wide>(input, i));
  }
  return lines;
}

template <typename Wide>
std::vector<Wide> running_totals(const Node& node, std::vector<Wide> values) {
  visit_combiner(node.combine, node.ignore_nan, [&]<typename Functor>(Functor functor) {
    if constexpr (std::invocable<Functor, Wide, Wide>) {
      for (size_t i = 1; i < values.size(); ++i) {
        values[i] = functor(values[i - 1], values[i]);
      }
    }
  });
  return values;
}

template <OrderedValue Wide>
int64_t extreme_position(const Node& node, const std::vector<Wide>& values) {
  const auto beats = [&](Wide x, Wide y) {
    if (is_nan(x) != is_nan(y)) {
      return is_nan(x) != node.ignore_nan;
    }
    return node.combine == Combine::Max ? x > y : x < y;
  };
  return std::ranges::min_element(values, beats) - values.begin();
}

template <OrderedValue Wide>
std::vector<int64_t> sorted_positions(const Node& node, const std::vector<Wide>& values) {
  std::vector<int64_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int64_t first, int64_t second) {
    const Wide x = values[node.descending ? second : first];
    const Wide y = values[node.descending ? first : second];
    return x < y || (is_nan(y) && !is_nan(x));
  });
  return order;
}

template <typename Wide, typename Value>
void write_line(const Evaluation& eval, const Line<Wide>& line, const std::vector<Value>& values) {
  for (size_t i = 0; i < values.size(); ++i) {
    eval.write(line.positions[i], values[i]);
  }
}

template <typename Wide>
void run_line(const Evaluation& eval, const Line<Wide>& line, int64_t number) {
  const Node& node = eval.node;
  if (node.primitive == Primitive::Scan) {
    write_line(eval, line, running_totals(node, line.values));
  } else if (node.primitive == Primitive::Reduce && line.values.empty()) {
    copy_element(empty_reduction(node.combine, eval.result.dtype), 0, eval.result, number);
  } else if (node.primitive == Primitive::Reduce) {
    eval.write(number, running_totals(node, line.values).back());
  } else if constexpr (OrderedValue<Wide>) {
    if (node.primitive == Primitive::ArgReduce) {
      eval.write(number, extreme_position(node, line.values));
    } else {
      write_line(eval, line, sorted_positions(node, line.values));
    }
  }
}

}  // namespace

void run_axes(const Evaluation& eval) {
  visit_wide(eval.args[0].dtype, [&]<typename Wide>(Wide) {
    int64_t number = 0;
    for (const Line<Wide>& line : split_into_lines<Wide>(eval)) {
      run_line(eval, line, number++);
    }
  });
}

}  // namespace nanhunt::reference
