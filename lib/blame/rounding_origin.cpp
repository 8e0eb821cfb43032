// Finds the rounding that made an element wrong, by comparing with a replay in a wider type.
#include <algorithm>

#include "blame/origin.h"
#include "graph/chunks.h"
#include "replay/edits.h"

namespace nanhunt {
namespace {

// Whether a pin differs widely from what its op computes, as one that an audit has changed does.
// Widening that op would undo the change.
bool is_overridden(Replay& replay, int value) {
  const Trace& trace = replay.trace();
  const int op = trace.producer(value);
  if (!replay.is_pinned(value) || trace.body(op) == nullptr || trace.results(op).size() != 1) {
    return false;
  }
  const Tensor pinned = replay.read(trace.result_of(value).view);
  const double typical = typical_size(pinned);
  const auto differ = [&](double computed, double kept) {
    return std::fabs(computed - kept) > std::max(std::fabs(computed), typical / 8) / 2;
  };
  BodyValues values(replay, op);
  const int slot = replay.body(op)->outputs()[0];
  return values.in_any_block([&] {
    const std::optional<Box> part = values.output_part(values.block(), 0);
    return part && any_pair(values.at(slot), part_of(pinned, *part), differ);
  });
}

// The ops that copied the element, the op that made it, and all ops that this one depends on, as
// far as the trace has their tensors.
std::vector<int> with_ancestors(Elements& elements, Element element) {
  Replay& replay = elements.replay;
  const Trace& trace = elements.trace;
  std::vector<int> ops;
  while (elements.node(element) != nullptr) {
    const std::optional<Element> source = elements.copied_from(element);
    if (!source) {
      break;
    }
    ops.push_back(element.place.op);
    element = *source;
  }
  const int last = element.place.op;
  std::vector<bool> needed(trace.op_count());
  if (last != kNone) {
    needed[last] = true;
  }
  for (int op = last; op >= 0; --op) {
    if (needed[op]) {
      ops.push_back(op);
      trace.for_each_read(op, [&](int value) {
        if (!trace.is_leaf(value) && !needed[trace.producer(value)] &&
            !trace.extent_of_op(trace.producer(value)).is_empty() &&
            !is_overridden(replay, value)) {
          needed[trace.producer(value)] = true;
        }
      });
    }
  }
  return ops;
}

// Arithmetic in float32 is the norm and gets no blame. A narrower type does, and so does a cast to
// float32 from a type with more digits.
bool is_avoidable_rounding(const Body& body, int slot) {
  const DType dtype = body.type(slot).dtype;
  if (is_narrow_float(dtype)) {
    return true;
  }
  const Node& node = body.node(slot);
  if (node.primitive != Primitive::Convert || dtype != DType::Float32) {
    return false;
  }
  return info(body.type(node.args[0]).dtype).bytes == 8 ||
         body.type(node.args[0]).dtype == DType::Int32;
}

std::optional<DType> wider_type(const Trace& trace, const std::vector<int>& ops) {
  std::optional<DType> wide;
  for (const int op : ops) {
    const Body* body = trace.body(op);
    for (int slot = body == nullptr ? 0 : body->input_count();
         body != nullptr && slot < body->slot_count(); ++slot) {
      if (is_narrow_float(body->type(slot).dtype)) {
        return DType::Float32;
      }
      wide = is_avoidable_rounding(*body, slot) ? DType::Float64 : wide;
    }
  }
  return wide;
}

class RoundingFinder {
 public:
  RoundingFinder(Elements& real, Elements& wide) : real_(real), wide_(wide) {}

  OriginSearch run(const WrongElement& start, int most_steps) {
    OriginPath path{OriginKind::Rounding, {start}};
    while (std::ssize(path.elements) <= most_steps) {
      const Element element = path.elements.back().element;
      if (real_.node(element) == nullptr) {
        return {};
      }
      const std::optional<Element> earlier = inherits_error_from(element);
      if (!earlier) {
        if (!is_avoidable_rounding(*real_.replay.body(element.place.op), element.place.slot)) {
          return {};
        }
        path.exact = wide_.at(element);
        std::ranges::reverse(path.elements);
        return {std::move(path), false};
      }
      path.elements.push_back(start.moved_to(*earlier));
    }
    return {std::nullopt, true};
  }

 private:
  // The argument that brings most of the element's error; none if its own rounding makes most.
  std::optional<Element> inherits_error_from(const Element& element) {
    const Node& node = *real_.node(element);
    if (info(node.primitive).family != Family::Element) {
      const std::optional<Element> copied = real_.copied_from(element);
      return copied ? copied : least_exact_source(element);
    }
    std::vector<double> args;
    for (size_t index = 0; index < node.args.size(); ++index) {
      args.push_back(real_.at(real_.arg(element, index)));
    }
    const double unrounded = evaluate(element, args);
    double largest = std::fabs(real_.at(element) - unrounded);
    std::optional<Element> source;
    for (size_t index = 0; index < args.size(); ++index) {
      std::vector<double> mended = args;
      mended[index] = wide_.at(real_.arg(element, index));
      const double effect = std::fabs(evaluate(element, mended) - unrounded);
      if (mended[index] != args[index] && !(effect <= largest)) {
        largest = effect;
        source = real_.arg(element, index);
      }
    }
    return source;
  }

  std::optional<Element> least_exact_source(const Element& element) {
    const auto error = [](double real, double wide) {
      return real == wide ? 0 : std::fabs(real - wide) / std::max(std::fabs(real), std::fabs(wide));
    };
    // Terms that are merely rounded do not explain a sum that is far off, unless they cancel.
    double largest =
        is_narrow_float(real_.dtype(element)) ? error(real_.at(element), wide_.at(element)) / 2 : 0;
    std::optional<Element> source;
    for (size_t index = 0; index < real_.node(element)->args.size(); ++index) {
      const Tensor real = real_.arg_tensor(element, index);
      const Tensor wide = wide_.arg_tensor(element, index);
      std::optional<int64_t> worst;
      for (const int64_t at : real_.sources(element, index)) {
        if (error(real.at(at), wide.at(at)) > largest) {
          largest = error(real.at(at), wide.at(at));
          worst = at;
        }
      }
      source = worst ? real_.arg(element, index, *worst) : source;
    }
    return source;
  }

  // Computes the element's node from these arguments, with floats in float64.
  double evaluate(const Element& element, const std::vector<double>& args) {
    const Body& body = *real_.replay.body(element.place.op);
    const auto widest = [](DType dtype) { return is_float(dtype) ? DType::Float64 : dtype; };
    Node node = *real_.node(element);
    std::vector<TensorType> types;
    std::vector<Tensor> tensors;
    for (size_t index = 0; index < args.size(); ++index) {
      tensors.push_back(
          Tensor::from_values(widest(body.type(node.args[index]).dtype), {}, {args[index]}));
      types.push_back(tensors.back().type());
      node.args[index] = static_cast<int>(index);
    }
    node.dtype = widest(node.dtype);
    Body alone(types);
    const int slot = alone.add(std::move(node));
    return real_.replay.backend().evaluate(alone, slot, tensors).at(0);
  }

  Elements& real_;
  Elements& wide_;
};

bool reads_complex(const Trace& trace, const std::vector<int>& ops) {
  return std::ranges::any_of(ops, [&](int op) {
    return std::ranges::any_of(trace.results(op), [&](const Result& result) {
      return is_complex(trace.type(result.view).dtype);
    });
  });
}

}  // namespace

OriginSearch find_rounding(Elements& elements, const WrongElement& start, int most_steps) {
  if (elements.node(start.element) == nullptr || start.kind == WrongElement::Kind::TooLarge) {
    return {};
  }
  const std::vector<int> ops = with_ancestors(elements, start.element);
  const std::optional<DType> dtype = wider_type(elements.trace, ops);
  if (!dtype || reads_complex(elements.trace, ops)) {
    return {};
  }
  WhatIf what_if = elements.replay.edits();
  Editor(elements.trace, what_if).widen(ops, *dtype);
  Replay replay(elements.replay.root(), std::move(what_if));
  Elements wide(replay);  // Widening keeps the slots' numbers.
  const double exact = wide.at(start.element);
  const double real = elements.at(start.element);
  const bool is_fine = start.kind == WrongElement::Kind::TooSmall
                           ? std::isfinite(exact) && exact != 0 && real == 0
                           : start.excess(exact) <= 0 && exact != real;
  return is_fine ? RoundingFinder(elements, wide).run(start, most_steps) : OriginSearch{};
}

}  // namespace nanhunt
