// What unsafe-where and masked-multiply share: a bad value that was meant to be discarded.
#pragma once

#include "causes/scene.h"

namespace nanhunt {

// Where the scene's elements meet a discarding zero, if all of them do so on their way. Else null.
const Meeting* discarding_meeting(const Scene& scene);

// Points at the meeting, and has the proof scrub it.
Explanation explain_discarded(Scene& scene, const Meeting& meeting);

// The forward op that made the bad value, or that first read it.
int first_op_on_branch(const Scene& scene);

}  // namespace nanhunt
