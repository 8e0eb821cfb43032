#include "kernels/attributes.h"
#include "kernels/conversions.h"
#include "kernels/functor_table.h"
#include "reference/evaluation.h"

namespace nanhunt::reference {
namespace {

void convert_element(const Evaluation& eval, const Tensor& from, int64_t i) {
  visit_dtype(eval.result.dtype, [&]<typename To>(std::type_identity<To>) {
    To& element = eval.result.data<To>()[i];
    if constexpr (std::same_as<To, bool>) {
      element = eval.read<std::complex<double>>(from, i) != 0.0;
    } else if constexpr (std::integral<To>) {
      if (!is_inexact(from.dtype)) {
        element = static_cast<To>(from.integer_at(i));
      } else if (eval.node.saturate) {
        element = truncate_saturating<To>(from.at(i));
      } else {
        element = truncate_as_x86<To>(from.at(i));
      }
    } else if (std::same_as<To, float> && from.dtype == DType::Int64) {
      // By way of a double it would be rounded twice.
      eval.write(i, double{static_cast<float>(from.integer_at(i))});
    } else {
      eval.write(i, eval.read<std::complex<double>>(from, i));
    }
  });
}

// The one primitive whose exact result depends on the type.
double next_in_type(DType dtype, double from, double toward) {
  return visit_dtype(dtype, [&]<typename T>(std::type_identity<T>) -> double {
    if constexpr (kIsNarrowFloat<T>) {
      return next_narrow<T>(from, toward);
    } else if constexpr (std::same_as<T, float>) {
      return functors::Nextafter{}(static_cast<float>(from), static_cast<float>(toward));
    } else {
      return functors::Nextafter{}(from, toward);
    }
  });
}

template <typename Wide>
void apply_functor(const Evaluation& eval, const Tensor& first, const Tensor& second, int64_t i) {
  const auto x = eval.read<Wide>(first, i);
  const auto y = eval.read<Wide>(second, i);
  visit_functor(eval.node, [&]<typename Functor>(Functor functor) {
    if constexpr (std::same_as<Functor, functors::Nextafter> && RealNumber<Wide>) {
      eval.write(i, next_in_type(first.dtype, std::real(x), std::real(y)));
    } else if constexpr (std::invocable<Functor, Wide>) {
      eval.write(i, functor(x));
    } else if constexpr (std::invocable<Functor, Wide, Wide>) {
      eval.write(i, functor(x, y));
    }
  });
}

}  // namespace

void run_source(const Evaluation& eval) {
  const Tensor value = scalar_value(eval.node, eval.result.dtype);
  for (int64_t i = 0; i < eval.result.size(); ++i) {
    if (eval.node.primitive == Primitive::Iota) {
      eval.result.set_integer(i, i);
    } else {
      copy_element(value, 0, eval.result, i);
    }
  }
}

void run_element(const Evaluation& eval) {
  std::vector<Tensor> args;
  for (const Tensor& arg : eval.args) {
    args.push_back(arg.broadcast_to(eval.result.shape()));
  }
  for (int64_t i = 0; i < eval.result.size(); ++i) {
    if (eval.node.primitive == Primitive::Select) {
      copy_element(args[args[0].integer_at(i) != 0 ? 1 : 2], i, eval.result, i);
    } else if (eval.node.primitive == Primitive::Convert) {
      convert_element(eval, args[0], i);
    } else {
      visit_wide(args[0].dtype, [&]<typename Wide>(Wide) {
        apply_functor<Wide>(eval, args.front(), args.back(), i);
      });
    }
  }
}

}  // namespace nanhunt::reference
