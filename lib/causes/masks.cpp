#include "causes/masks.h"

namespace nanhunt {

void relate_masks(const Scene& scene, Explanation& explanation) {
  for (const Event& event : scene.trail.events) {
    if (!is_deliberate(scene.replay, event)) {
      continue;
    }
    if (event.kind != Event::Kind::Leaf) {
      scene.relate(explanation.related, "mask", event.place.op, "puts the infinity in");
    } else if (const Input* input = input_of(scene.trace, event.value)) {
      explanation.notes.push_back("the infinity comes from `" + input->name + "`");
    }
    return;
  }
}

}  // namespace nanhunt
