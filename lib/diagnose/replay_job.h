#pragma once

#include "diagnose/session.h"
#include "finding/replay_report.h"

namespace nanhunt {

// Runs the step once. With a `save_folder`, writes each output there as a .npy file.
ReplayReport replay_step(Session& session, const std::string& save_folder);

}  // namespace nanhunt
