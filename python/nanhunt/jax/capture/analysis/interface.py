"""What a step's inputs and outputs are, and the phase of each op. None of it needs values."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nanhunt.jax.capture.analysis import gradients
from nanhunt.jax.capture.analysis.grouping import group
from nanhunt.jax.capture.analysis.links import link
from nanhunt.jax.capture.analysis.state import (
    forward_inputs,
    from_backward,
    is_differentiated,
    match_state,
)
from nanhunt.jax.capture.analysis.step_program import NamedVar, StepProgram
from nanhunt.jax.core.program import DataFlow, Fill, Op, Var
from nanhunt.jax.core.trees import NamedArray, Path
from nanhunt.trace.names import UniqueNames


@dataclass
class Declarations:
    """The arrays that the recorder has been told of, or has found in the program's variables."""

    before: list[NamedArray] = field(default_factory=list)
    after: list[NamedArray] = field(default_factory=list)
    # Whether `before` and `after` are a call's arguments and results, as under `watch`, and not all
    # the variables in scope.
    is_call: bool = False
    # Whether all of `after` are results of the step.
    ends_with_after: bool = False
    # Where the caller knows the state: its roles, by paths that `before` and `after` share.
    roles: dict[Path, str] = field(default_factory=dict)
    batch: list[tuple[NamedArray, int]] = field(default_factory=list)
    returned: list[NamedArray] = field(default_factory=list)
    losses: list[NamedArray] = field(default_factory=list)


class StepInput(NamedTuple):
    name: str
    role: str
    var: Var
    batch_axis: int = 0
    is_guess: bool = False


class StepOutput(NamedTuple):
    name: str
    role: str
    var: Var
    # For state: the input that this is the next version of.
    previous: Var | None = None


class StepInterface:
    def __init__(self, step: StepProgram, declared: Declarations) -> None:
        self._step, self._is_call = step, declared.is_call
        self._ends_with_after = declared.is_call or declared.ends_with_after
        batch = [(step.named([entry], True), axis) for entry, axis in declared.batch]
        self._batch = {named: axis for own, axis in batch for named in own}
        returned, losses = step.named(declared.returned, True), step.named(declared.losses, True)
        self._before = self._merged(step.named(declared.before, self._is_call), step.arguments)
        self._before = [old for old in self._before if old.var in step.leaves]
        self._after = self._merged(step.named(declared.after, self._is_call), step.results)
        handed_out = (*self._after, *returned, *losses)
        group(step.program, {named.var for named in handed_out}, step.sources)
        self.flow = flow = DataFlow(step.program)
        link(flow)
        gradients.mark_accumulation(flow)

        batch_vars = {named.var for named in self._batch}
        inputs = [old for old in self._before if old.var not in batch_vars]
        self._roles = declared.roles
        later = {new.path: new for new in self._after}
        known = {
            old: later[old.path] for old in inputs if old.path in self._roles and old.path in later
        }
        self._state = known or match_state(flow, inputs, self._after)
        self._gradients = gradients.find_gradients(flow, self._state, inputs, self._after)
        self.has_gradients = any(op.phase == "backward" for op in flow.steps)
        if not self._gradients:
            # The program has made no update, and keeps the gradients to itself.
            last = [NamedVar(("gradient",), var) for var in gradients.last_gradients(flow)]
            self._gradients = gradients.find_gradients(flow, {}, inputs, last)
        self.parameters = {old.var for old in self._gradients}
        self.declared = {old.var: self._roles[old.path] for old in known}
        self.inputs = self._find_inputs()
        self.losses = [named.var for named in losses] or gradients.find_losses(flow)
        self.outputs = list(self._find_outputs(returned))
        self._mark_optimizer()

    def is_unseen(self, output: StepOutput) -> bool:
        """Whether the step returns an array that it was not given, and that no logged call made."""
        is_loose = output.var in self._step.leaves and not self.flow.readers(output.var)
        return self._is_call and is_loose and all(old.var is not output.var for old in self._before)

    def _merged(self, own: list[NamedVar], compiled: list[NamedVar]) -> list[NamedVar]:
        """One name for each array, from the program's variables (`own`).

        Of several, it takes the one most like the name in a compiled function's signature. That
        name itself serves for an array without a variable.
        """
        if self._is_call:
            return own
        paths = {entry.var: entry.path for entry in compiled}
        sizes = Counter(entry.path[0] for entry in own)

        def fit(entry: NamedVar) -> tuple[bool, bool, int]:
            path = paths.get(entry.var, ())
            return entry.path == path, entry.path[1:] == path[1:] != (), sizes[entry.path[0]]

        best: dict[Var, NamedVar] = {}
        for entry in sorted(own, key=fit, reverse=True):
            best.setdefault(entry.var, entry)
        chosen = [entry for entry in own if best[entry.var] is entry]
        return chosen + [entry for entry in compiled if entry.var not in best]

    def _find_inputs(self) -> list[StepInput]:
        step, flow = self._step, self.flow
        read_forward = flow.ancestors(
            forward_inputs(flow),
            lambda op: op.phase == "forward" and not step.sources.mentions_optimizer(op.source),
        )
        roles: dict[NamedVar, str] = dict.fromkeys(self._gradients, "parameter")
        owned = {old.path[0] for old in (*self._state, *self._gradients)}
        for old in self._before:
            if old in roles or old in self._batch:
                continue
            if old.path in self._roles:
                roles[old] = self._roles[old.path].replace("metric", "buffer")
            elif old.path[0] in owned:
                in_model = old.var in read_forward or not self.has_gradients
                roles[old] = "buffer" if in_model else "optimizer"
        others = [old for old in self._before if old not in roles and old not in self._batch]
        roles.update(dict.fromkeys(self._frozen_weights(others), "parameter"))
        taken = {named.var for named in roles}
        # One argument may hold state and batch, as under Equinox. State is what is returned.
        kept = {named.var for named in (*self._state, *self._after)}
        packed = {old.var for old, role in roles.items() if role == "buffer"} - kept
        batch = self._batch or dict.fromkeys(
            self._guess_batch(taken) or self._guess_batch(taken - packed), 0
        )
        roles.update((named, "batch") for named in batch if named.var in step.leaves)
        if len(batch) > sum(role == "batch" for role in roles.values()):
            step.notes.append("Part of the batch was computed inside the step, so it has no rows.")
        names, guessed = UniqueNames(), batch.keys() - self._batch
        self._names = {named: names.take(named.name) for named in roles}
        return [
            StepInput(self._names[named], role, named.var, batch.get(named, 0), named in guessed)
            for named, role in roles.items()
            if step.is_readable(named.var)
        ]

    def _frozen_weights(self, others: list[NamedVar]) -> list[NamedVar]:
        """The leaves of the trees that are mostly used as weights, unless that leaves no batch."""
        read = [old for old in others if self.flow.readers(old.var)]
        scores_by_tree: Counter[str] = Counter()
        for old in read:
            scores_by_tree[old.path[0]] += old.var.size * (1 if self._is_weight(old.var) else -1)
        weights = [old for old in read if scores_by_tree[old.path[0]] > 0 and old.var.is_inexact]
        return weights if self._batch or len(weights) < len(read) else []

    def _is_weight(self, var: Var) -> bool:
        """Whether a layer uses it as a weight. A product sums over a weight's first axis, but never
        over a batch's.
        """
        for op in self.flow.readers(var) if len(var.shape) > 1 else ():
            for eqn in op.eqns if op.phase == "forward" else ():
                if var in eqn.inputs and eqn.name == "dot_general":
                    return 0 in eqn.params["dimension_numbers"][0][eqn.inputs.index(var)]
                if var in eqn.inputs and eqn.name in ("conv_general_dilated", "gather"):
                    is_table = eqn.name == "gather" and not self._reads_scores(op)
                    return is_table or var is eqn.inputs[1]
        return False

    def _guess_batch(self, taken: set[Var]) -> list[NamedVar]:
        computed_with = {var for op in self.flow.steps if op.kind == "compute" for var in op.inputs}
        rest = [
            old
            for old in self._before
            if old.var not in taken and not computed_with.isdisjoint(self.flow.passed_to(old.var))
        ]
        rest = [old for old in rest if old.var.shape or old.var.is_inexact]
        if self._is_call:
            return rest
        passed = {argument.var for argument in self._step.arguments}
        if passed:
            return [old for old in rest if old.var in passed]
        sizes = Counter(old.var.shape[0] for old in rest if old.var.shape)
        return [
            old for old in rest for size, _ in sizes.most_common(1) if old.var.shape[:1] == (size,)
        ]

    def _find_outputs(self, returned: Sequence[NamedVar]) -> Iterable[StepOutput]:
        outputs = [StepOutput("loss", "loss", loss) for loss in self.losses]
        for old, gradient in self._gradients.items():
            outputs.append(StepOutput(f"grad.{self._names[old]}", "gradient", gradient))
        for old, new_entry in self._state.items():
            outputs.append(StepOutput(f"new.{self._names[old]}", "state", new_entry.var, old.var))
        yield from outputs
        yield from (StepOutput(named.name, "returned", named.var) for named in returned)
        known = {output.var for output in outputs}.union(named.var for named in returned)
        for named in self._after if self._ends_with_after else self._unread_results():
            is_new = named.var not in self._step.leaves and not isinstance(named.var, Fill)
            if named.var not in known and (is_new or named.path[0] == "result"):
                role = "gradient" if gradients.is_gradient(self.flow, named.var) else "returned"
                known.add(named.var)
                yield StepOutput(named.name, role, named.var)
        if not (self._is_call or self._gradients):
            # No variable holds what was differentiated, so the gradients have no names.
            unnamed = [x for x in gradients.last_gradients(self.flow) if x not in known]
            known.update(unnamed)
            yield from (StepOutput("gradient", "gradient", x) for x in unnamed if x.is_inexact)
        # A number counts as read if Python reads a test of it, such as `isfinite(loss)`.
        asked = self.flow.ancestors(self._step.fetched, lambda op: not op.outputs[0].is_inexact)
        tested = [var for op in self.flow.steps for var in op.outputs if var in asked]
        numbers = [var for var in tested if var.size == 1 or not self.has_gradients]
        for var in dict.fromkeys([*self._step.fetched, *numbers, *self._step.stopped]):
            if var.is_inexact and var not in known:
                yield StepOutput("fetched", "fetched", var)

    def _unread_results(self) -> list[NamedVar]:
        """The results of compiled functions that no op reads.

        In a step without gradients, any computed variable counts, or else the last call's results.
        """
        flow, made = self.flow, {result.var for result in self._step.results}
        unread = [x for x in self._after if all(op.kind == "fetch" for op in flow.readers(x.var))]
        if self.has_gradients:
            return [named for named in unread if named.var in made]
        computed = [x for x in unread if x.var in made or flow.producers(x.var)]
        return computed or [NamedVar(("result",), var) for var in self._step.last_results]

    def _mark_optimizer(self) -> None:
        """Sets the phase of the ops after a backward pass that neither read the batch nor feed a
        forward pass, and of those in an optimizer library.
        """
        flow, sources = self.flow, self._step.sources
        batch = [entry.var for entry in self.inputs if entry.role == "batch" and entry.var.shape]
        from_batch = flow.descendants(
            batch, lambda op: op.phase == "forward" and not sources.mentions_optimizer(op.source)
        )
        prepared = flow.ancestors(forward_inputs(flow)) - from_backward(flow)
        has_begun = False
        for op in flow.steps:
            has_begun |= op.phase == "backward" and not op.is_residual
            if op.phase != "forward" or is_differentiated(op) or op.kind == "fetch":
                continue
            is_update = from_batch.isdisjoint(op.inputs) and prepared.isdisjoint(op.outputs)
            if sources.mentions_optimizer(op.source) or (has_begun and is_update):
                op.phase = "optimizer"

    def label_readers(self) -> set[Op]:
        """The gathers that pick each row's score by its label, as a cross-entropy does."""
        readers = set()
        for op in self.flow.steps:
            for eqn in op.eqns if op.phase == "forward" else ():
                picks = eqn.name == "gather" and set(eqn.params["slice_sizes"]) == {1}
                if picks and eqn.inputs[0].is_inexact and self._reads_scores(op):
                    readers.add(op)
        return readers

    def _reads_scores(self, op: Op) -> bool:
        if self._step.sources.mentions_cross_entropy(op.source):
            return True
        scores = [var for var in op.inputs if var.is_inexact]
        sources = self.flow.ancestors(
            scores, lambda op: op.name == "log" or gradients.only_moves(op)
        )
        return any(
            "softmax" in producer.name for var in sources for producer in self.flow.producers(var)
        )
