// What the rule of a cause gets to look at, and what it returns.
#pragma once

#include "blame/symptom.h"
#include "blame/wrong_element.h"
#include "finding/wording.h"
#include "replay/edits.h"

namespace nanhunt {

// A search stopped at its limit, so that a rule can say neither that it fits nor that it does not.
class LimitMet : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The event that broke the step, seen at its first bad element.
class RuleContext {
 public:
  RuleContext(Replay& on, const Trail& whole_trail, const Event& at);

  Replay& replay;
  const Trace& trace;
  const Trail& trail;
  const Event& event;
  const int op;            // kNone for a leaf.
  const int64_t position;  // In the event's place.

  const Site& site() const { return trace.site(op); }
  int written_op() const { return nanhunt::written_op(trace, op); }
  bool in_gradient() const;

  // Null where the event has no node.
  const Node* node() const;
  bool is(Primitive primitive) const { return node() != nullptr && node()->primitive == primitive; }
  bool is_birth() const { return event.kind == Event::Kind::Birth && node() != nullptr; }
  bool is_birth_at(std::initializer_list<Primitive> primitives) const;

  // The functions below need a node. Those that take an index need an element primitive.
  const Maths& maths() const { return info(node()->primitive).maths; }
  BodyValues& values() { return *values_; }
  DType dtype() const { return values_->body().type(event.place.slot).dtype; }
  std::complex<double> result() { return values().at(event.place.slot).complex_at(position); }
  std::complex<double> arg(size_t index);
  Place arg_place(size_t index) const { return event.place.with_slot(node()->args[index]); }
  int64_t arg_position(size_t index) const;
  // The operand that the argument merely views or converts, or kNone.
  int operand_of_arg(size_t index) const;
  // The argument that is zero where the node has a pole, as a divisor is.
  std::optional<size_t> zero_at_pole();
  // Whether the first argument lies where the node is not defined, other than at its pole.
  bool left_domain();
  // Whether a finite result was too large for its type.
  bool overflowed();

  // The finite element that the birth failed on, if there is one.
  std::optional<WrongElement> wrong_element();

  // As in "log(0) is -Inf".
  std::string what_happened();
  // For a gradient op whose forward op works by element: that op's expression and value here.
  struct ForwardValue {
    std::string expression;
    double value = 0;
  };
  std::optional<ForwardValue> forward_value();

  // How the trace's framework spells `where`, as in "torch.where".
  const char* where_function() const;
  // Adds the op's line to `related`, if it has one.
  void relate(std::vector<Related>& related, const std::string& role, int other,
              const std::string& label) const;

 private:
  std::optional<BodyValues> values_;
};

// A change to the user's program. It is called verified only if a replay with it ends finite.
struct Repair {
  std::string summary;
  std::function<bool(Editor&)> apply;
  bool must_keep_loss = false;
  // It changes the data and not the program, so the report names it only if it works.
  bool replaces_rows = false;
  // It only hides the fault, so it is never given as the fix.
  bool is_stopgap = false;
  // It computes the same function in a way that cannot fail, so it cures whatever the values are.
  bool is_exact = false;
  // It computes the same in a wider type.
  bool widens = false;
  // The op whose line is to change; kNone for the line of the finding.
  int op = kNone;
  // The same change in the user's source; empty if no safe patch is known.
  std::vector<SourceEdit> edits{};
  // It changes a setting of the whole training, so it applies even to an op inside a library.
  bool is_global = false;
};

// A finding's origin, with what can be done about it.
struct OriginExplanation {
  Origin origin;
  std::string advice;  // What to change there.
  // For the proof: puts an ordinary value at the origin. If unset, `origin.confirmed` says why.
  std::function<bool(Editor&)> make_ordinary{};
  std::vector<Repair> repairs{};
  // The value is legitimate, so a guard on the line that reads it is a cure too.
  bool may_be_guarded = false;
  // The value is legitimate but large, so a wider type is a cure too.
  bool may_be_widened = false;
};

// What a rule leaves for the proofs.
struct ProofPlan {
  std::vector<Repair> repairs{};  // The best first.

  // The element to look for the origin of; or the origin, where the rule knows it.
  std::optional<WrongElement> wrong_element{};
  std::optional<OriginExplanation> at_origin{};

  // Where the report points and whose rows it gives, if that is not the event itself.
  std::optional<Event> shown{};
  // Ops whose bad results are to be made harmless for the proof, besides those that were born bad.
  std::vector<int> also_scrub{};
  // Why no proof can be tried, if so.
  std::string unprovable{};
};

// What a rule gives if it fits. The first part becomes part of the finding.
struct Explanation : Description, ProofPlan {};

// As in "sqrt(-0.25)" or "3 / 0". For a node that does not work by element, its name in words.
std::string expression_at(BodyValues& values, int slot, int64_t position);

}  // namespace nanhunt
