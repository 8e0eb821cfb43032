// The table of causes.
#pragma once

#include "causes/scene.h"

namespace nanhunt {

struct Cause {
  std::string_view id;
  std::optional<Explanation> (*recognise)(Scene&);
};

std::span<const Cause> all_causes();

// The cause's page in Markdown; empty if there is no such cause.
std::string_view page_of(std::string_view id);

// The id of the first cause that fits, and what it has to say.
std::pair<std::string, Explanation> name_cause(Scene& scene);

}  // namespace nanhunt
