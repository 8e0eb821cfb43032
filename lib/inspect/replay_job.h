#pragma once

#include "finding/replay_report.h"
#include "session/session.h"

namespace nanhunt {

// Runs the step once. With a `save_folder`, writes each output there as a .npy file.
ReplayReport replay_step(Session& session, const std::string& save_folder);

}  // namespace nanhunt
