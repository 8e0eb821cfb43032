#include "spike/batch.h"

#include <algorithm>
#include <set>

#include "blame/rows.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

int64_t sample_count(const Trace& trace, const Input& input) {
  if (!input.sample_rows.empty()) {
    return std::ssize(input.sample_rows);
  }
  const int64_t rows = row_count(trace, input);
  return input.sample_ids.empty() || std::ssize(input.sample_ids) == rows ? rows : 0;
}

// The inputs that hold the same samples.
struct InputGroup {
  std::vector<const Input*> inputs;
  std::set<int> losses;  // The losses that they feed, as values.
  Shape sample_ids;
};

// A step may have several batches, each with its own loss or its own samples of the data set.
std::vector<InputGroup> groups_of(const Trace& trace) {
  const bool has_one_loss = std::ranges::count(trace.outputs, OutputRole::Loss, &Output::role) < 2;
  std::vector<InputGroup> groups;
  for (const Input& input : trace.inputs) {
    if (input.role != InputRole::Batch || sample_count(trace, input) < 1) {
      continue;
    }
    std::set<int> losses;
    const std::vector<bool> fed =
        has_one_loss ? std::vector<bool>{}
                     : computed_from(trace, [&](const Input* other) { return other == &input; });
    for (const Output& output : trace.outputs) {
      if (!has_one_loss && output.role == OutputRole::Loss && fed[output.view.value]) {
        losses.insert(output.view.value);
      }
    }
    const auto same = std::ranges::find_if(groups, [&](const InputGroup& group) {
      if (!group.sample_ids.empty() && !input.sample_ids.empty()) {
        return group.sample_ids == input.sample_ids;
      }
      return losses.empty() || group.losses.empty() ||
             std::ranges::any_of(losses, [&](int loss) { return group.losses.contains(loss); });
    });
    InputGroup& group = same == groups.end() ? groups.emplace_back() : *same;
    group.inputs.push_back(&input);
    group.losses.merge(losses);
    group.sample_ids = group.sample_ids.empty() ? input.sample_ids : group.sample_ids;
  }
  return groups;
}

// The inputs that have the most common size. A size of 1 comes last, as it may be broadcast.
Batch with_common_size(const Trace& trace, const std::vector<const Input*>& inputs) {
  Batch common;
  std::map<int64_t, std::vector<Batch::Part>> by_size;
  for (const Input* input : inputs) {
    const int64_t size = sample_count(trace, *input);
    std::vector<Batch::Part>& parts = by_size[size];
    parts.push_back({input, trace.layout(input->view), input->batch_axis});
    if (std::pair(size > 1, parts.size()) > std::pair(common.size > 1, common.parts.size())) {
      common = {parts, size};
    }
  }
  return common;
}

// Empty unless the batch's first axis runs over the devices, and its second over their rows.
std::optional<Batch> through_devices(const Trace& trace, Batch batch) {
  int64_t devices = 0;
  for (const Site& site : trace.sites) {
    for (const Mapping& map : site.maps) {
      devices = std::max<int64_t>(devices, map.kind == MapKind::Pmap ? map.index + 1 : 0);
    }
  }
  if (batch.parts.empty() || batch.size != devices) {
    return std::nullopt;
  }
  const Shape first = batch.parts.front().layout.shape;
  for (Batch::Part& part : batch.parts) {
    auto& [shape, strides, offset] = part.layout;
    if (part.axis != 0 || first.size() < 2 || shape.size() < 2 || shape[1] != first[1] ||
        strides[0] != shape[1] * strides[1] || !part.input->sample_rows.empty()) {
      return std::nullopt;
    }
    shape.erase(shape.begin());
    strides.erase(strides.begin());
    shape[0] *= devices;
  }
  batch.size *= first[1];
  batch.remark = cat("the rows are counted through the devices, each of which has ", first[1]);
  return batch;
}

}  // namespace

std::vector<int32_t> Batch::Part::rows() const {
  const Shape& shape = layout.shape;
  std::vector<int32_t> samples;
  for (int32_t sample = 0; std::ssize(samples) < shape[axis]; ++sample) {
    samples.insert(samples.end(), input->sample_rows.empty() ? 1 : input->sample_rows[sample],
                   sample);
  }
  const int64_t stride = row_major_strides(shape)[axis];
  std::vector<int32_t> all(element_count(shape));
  for (int64_t i = 0; i < std::ssize(all); ++i) {
    all[i] = static_cast<int32_t>(first_row) + samples[i / stride % shape[axis]];
  }
  return all;
}

int64_t Batch::Part::row_count() const {
  return input->sample_rows.empty() ? layout.shape[axis] : std::ssize(input->sample_rows);
}

Batch Batch::of(const Trace& trace) {
  const std::vector<InputGroup> groups = groups_of(trace);
  Batch all;
  for (const InputGroup& group : groups) {
    const Batch own = with_common_size(trace, group.inputs);
    if (groups.size() == 1) {
      return through_devices(trace, own).value_or(own);
    }
    all.remark += all.parts.empty() ? "the rows are counted through the step's batches: " : ", ";
    all.remark += cat(own.size, " of `", own.parts.front().input->name, "`");
    for (Part part : own.parts) {
      part.first_row = all.size;
      all.parts.push_back(std::move(part));
    }
    all.size += own.size;
  }
  return all;
}

Batch Batch::along_second_axis(const Trace& trace) const {
  const auto sequence = std::ranges::find_if(parts, [&](const Part& part) {
    return part.axis == 0 && part.input->sample_rows.empty() &&
           trace.type(part.input->view).shape.size() > 1;
  });
  if (sequence == parts.end() || !remark.empty()) {
    return {};
  }
  Batch time_major{{},
                   trace.type(sequence->input->view).shape[1],
                   "the batch is time-major: its rows lie along the second axis"};
  for (const Input& input : trace.inputs) {
    const Shape& shape = trace.type(input.view).shape;
    if (input.role != InputRole::Batch || shape.empty() || !input.sample_rows.empty()) {
      continue;
    }
    if (shape.size() > 1 && shape[0] == size && shape[1] == time_major.size) {
      time_major.parts.push_back({&input, trace.layout(input.view), 1});
    } else if (shape[0] == time_major.size) {
      time_major.parts.push_back({&input, trace.layout(input.view), 0});
    }
  }
  return time_major;
}

Samples Batch::samples(const std::vector<int64_t>& rows) const {
  Samples found{rows};
  std::map<int64_t, int64_t> ids;
  for (const Part& part : parts) {
    const Input& input = *part.input;
    for (const int64_t row : rows) {
      const int64_t own = row - part.first_row;
      if (std::ssize(input.sample_ids) == part.row_count() && own >= 0 && own < part.row_count()) {
        ids[row] = input.sample_ids[own];
      }
    }
    found.are_rows = found.are_rows && input.sample_rows.empty();
    found.guessed_from = input.guessed ? input.name : found.guessed_from;
  }
  if (ids.size() == rows.size()) {
    for (const auto& [row, id] : ids) {
      found.ids.push_back(id);
    }
    std::ranges::sort(found.ids);
  }
  return found;
}

std::optional<WhatIf> Batch::with_rows_replaced(Replay& replay, const std::vector<int64_t>& rows,
                                                const std::vector<int64_t>& replacements) const {
  WhatIf edits;
  Editor editor(replay.trace(), edits);
  for (const Part& part : parts) {
    const auto own_of = [&](const std::vector<int64_t>& all) {
      Shape own;
      for (const int64_t row : all) {
        if (row >= part.first_row && row < part.first_row + part.row_count()) {
          own.push_back(row - part.first_row);
        }
      }
      return own;
    };
    const Shape to = own_of(rows);
    Shape from = own_of(replacements);
    if (!part.input->sample_rows.empty() || (from.empty() && !to.empty())) {
      return std::nullopt;
    }
    for (size_t i = 0; from.size() < to.size(); ++i) {
      from.push_back(Shape::value_type{from[i]});
    }
    if (!to.empty()) {
      editor.copy_rows(replay, part.input->view.value, part.layout, part.axis, from, to);
    }
  }
  return edits;
}

}  // namespace nanhunt
