// The distinct values that two steps compute, by number.
#pragma once

#include <deque>
#include <map>
#include <unordered_map>

#include "diff/sketch.h"
#include "finding/run_diff.h"

namespace nanhunt {

// Float64 results of the same mathematics are nearer than this, relative to their norm.
inline constexpr double kFloat64Tolerance = 1e-11;

// A flat tensor, with writes to parts of it that are not made yet. A loop that fills a buffer would
// else copy it in each pass.
class PatchedBuffer {
 public:
  PatchedBuffer() = default;
  explicit PatchedBuffer(Tensor whole) : whole_(std::move(whole)) {}

  explicit operator bool() const { return static_cast<bool>(whole_); }
  int64_t bytes() const { return whole_.bytes(); }
  PatchedBuffer with(const Layout& place, Tensor elements) const;
  const Tensor& whole(Backend& cpu);

 private:
  Tensor whole_;
  std::shared_ptr<std::vector<std::pair<Layout, Tensor>>> patches_;  // Later versions add to it.
  size_t patch_count_ = 0;
};

class ValueTable {
 public:
  struct Entry {
    Both<int> first{kNone, kNone};  // The first value of each trace that has this number.
    int group = kNone;  // One number for all that have the same elements in another layout.
    Both<bool> group_is_in{};
    std::optional<Sketch> sketch{};
    // How far it may be from the exact value, since it comes from something rounded.
    double slack = 0;
    bool is_shared_roughly = false;  // The two sides' values were only within their slack.
    PatchedBuffer buffer{};
    int64_t uses = 0;  // Reads that are still to come.
    bool is_waiting = false;

    bool is_shared() const { return first[kA] != kNone && first[kB] != kNone; }
  };

  Entry& operator[](int number) { return entries_[number]; }
  const Entry& operator[](int number) const { return entries_[number]; }

  // kNone for a signature that was not seen.
  int find(uint64_t signature) const;
  int add();
  void remember(uint64_t signature, int number) { by_signature_[signature] = number; }

  // The number of a value with these elements, or a new one.
  int find_or_add(const Sketch& sketch, size_t side, double slack);
  // Gives a new value the group of any that equals it in this order of its elements.
  void group_by(int number, const Sketch& in_order);

  // Frees the buffer after its last use. One that only one side has met is kept while there is
  // room.
  void release(int number);
  void drop_buffers();

 private:
  struct Indexed {
    int number;
    std::shared_ptr<const Sketch> reordered;  // Null for the entry's own.
  };
  using Index = std::multimap<std::pair<int64_t, double>, Indexed>;
  template <typename Visit>
  void for_each_near(const Sketch& sketch, double tolerance, Visit&& visit) const;

  std::vector<Entry> entries_;
  std::unordered_map<uint64_t, int> by_signature_;
  Index by_sketch_;
  double most_slack_ = 0;
  std::deque<int> waiting_;
  int64_t waiting_bytes_ = 0;
};

}  // namespace nanhunt
