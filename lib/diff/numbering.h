// Value numbering over two steps at once: values that are equal get one number.
//
// Ops that do the same to the same numbers give the same number, and are computed once or not at
// all. Other results are computed in float64, and take the number of any value that they equal. So
// each part in which the two graphs differ starts from the same operands, and is judged alone.
//
//   A: h = x * 0.5  (1)    y = relu(h)  (2)    loss = mean(y)  (3)
//   B: h = x / 2    (1)    y = relu(h)  (2)    loss = sum(y)   (4)
//
// The two h are computed, and found equal. The two y then get one number by their op alone. The
// losses read the same number and give different ones, so the graphs fork there.
#pragma once

#include <set>
#include <unordered_set>

#include "diff/signature.h"
#include "diff/step_pair.h"
#include "diff/value_table.h"

namespace nanhunt {

// When two values count as equal. Each includes the one before.
enum class Equality : uint8_t {
  SameOps,
  SameOpsButCasts,
  SameInFloat64,
  SameButConstants,  // Those that were rounded to float32 may move the result that far.
};

// A change that should take a difference away.
struct Substitution {
  std::unordered_map<int, int> results{};    // In place of this result of B's, that value of A's.
  Both<std::unordered_set<int>> bypassed{};  // These ops pass on their first operand.
  std::vector<Both<ValueRef>> leaves{};      // B reads A's.
  Both<int> ones{kNone, kNone};              // These scalars are 1.
};

enum class Agreement : uint8_t { Unknown, Agrees, Differs };

class Numbering {
 public:
  Numbering(const StepPair& step, Equality equality, Substitution substitution = {});

  // Goes on until `is_settled` gives true for a pair of outputs, or to the end.
  void run(const std::function<bool(size_t output)>& is_settled = {});

  // A run with a further substitution, from the start of the update on. Empty unless run() got
  // there and the substitution changes nothing before it.
  std::optional<Numbering> resumed_with(const Substitution& substitution) const;

  // Keeps only the numbers, so it can compute no more.
  void drop_tensors(bool stays_resumable = false);

  // For a pair of outputs, by its place in the pairing.
  Agreement agreement(size_t output) const;

  // kNone for a value that was not reached.
  int number(size_t side, int value) const { return sides_[side].numbers[value]; }
  int group(size_t side, int value) const { return table_[number(side, value)].group; }
  // Whether the other step has the value too, in any layout.
  bool is_shared(size_t side, int value) const;
  // The first value of the side `in` with its number, or kNone.
  int counterpart(size_t side, int value, size_t in) const;
  // Whether many operands would give this same value, as with zeros and masks.
  bool is_trivial(size_t side, int value) const;
  // Where an op could not be computed.
  const std::optional<Stop>& stop(size_t side) const { return sides_[side].stop; }

 private:
  struct Side {
    int next = 0;  // Op.
    int end = 0;
    std::vector<int> numbers;
    std::vector<int> reads;          // By value, among the ops that are computed.
    std::vector<bool> is_only_base;  // By value: only the next write to it reads it.
    std::unordered_multimap<int, size_t> outputs;
    std::vector<std::optional<Sketch>> output_sketches;
    std::unordered_map<uint64_t, std::set<int>> stored_calls;  // The ops with each signature.
    std::optional<Stop> stop;
  };

  // What an op's result is, as far as that is known without computing it.
  struct Lookup {
    uint64_t signature;
    int number;
  };

  bool computes() const { return equality_ >= Equality::SameInFloat64; }
  bool computes(size_t side, int op) const;
  void count_reads(size_t side);
  void count_substituted_reads();
  void number_leaves();
  int number_for(size_t side, const Tensor& buffer, double slack);
  int number_of_one(size_t side);
  void number_own_leaf(size_t side, int value, bool is_shared);
  void number_shared_leaf(int value, std::span<const Both<ValueRef>> pairs);

  // Takes the side's next op, unless it would have to be computed and that is not allowed.
  bool advance(size_t side, bool may_compute);
  bool advance_to(Both<int> ends, const std::function<bool(size_t)>& is_settled);
  bool finish_without_computing();
  std::vector<Lookup> look_up(size_t side, int op);
  void compute(size_t side, int op, std::vector<Lookup>& results);
  std::vector<PatchedBuffer> run_op(size_t side, int op);
  double slack_of(size_t side, int op) const;
  double slack_of_constants() const;
  void assign(size_t side, int value, int number);
  void finish_read(size_t side, int value);
  void sketch_outputs(size_t side, int value);

  const StepPair* step_;
  Equality equality_;
  Substitution substitution_;
  BodySignatures signatures_;
  ValueTable table_;
  Both<Side> sides_;
  std::shared_ptr<const Numbering> before_update_;
  std::vector<size_t> new_outputs_;  // The pairs that `is_settled` has not seen as they are now.
};

}  // namespace nanhunt
