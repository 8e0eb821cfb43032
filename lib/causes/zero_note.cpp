#include "causes/zero_note.h"

#include "blame/zeros.h"

namespace nanhunt {

void explain_zero(RuleContext& context, Explanation& explanation) {
  const std::optional<size_t> zero = context.zero_at_pole();
  if (!zero) {
    return;
  }
  std::vector<ZeroOrigin> origins;
  try {
    origins =
        origins_of_zero(context.replay, context.arg_place(*zero), context.arg_position(*zero));
  } catch (const Omitted&) {
    return;  // The cause stands without the note.
  }
  for (const ZeroOrigin& origin : origins) {
    BodyValues values(context.replay, origin.place);
    const Node& node = values.body().node(origin.place.slot);
    if (node.primitive == Primitive::Gather && node.out_of_range == OutOfRange::Fill) {
      explanation.notes.push_back(cat("the zero comes from ",
                                      op_and_location(context.trace, origin.place.op),
                                      ", which reads 0 for an index that is out of range"));
      return;
    }
    if (origin.place.op != context.op && info(node.primitive).family == Family::Element &&
        node.primitive != Primitive::Select && node.primitive != Primitive::Convert) {
      explanation.notes.push_back(
          cat("the zero comes from ", op_and_location(context.trace, origin.place.op), ", where ",
              expression_at(values, origin.place.slot, origin.position), " is 0"));
      return;
    }
  }
}

}  // namespace nanhunt
