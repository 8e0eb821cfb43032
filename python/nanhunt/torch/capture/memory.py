"""Turns storages, which change, into values, which do not.

`x.add_(1)` reads the current value of x's storage and makes a new one. `x[0] = 1` makes a new value
too, with the old one as its `base`. The first read of a storage from before the step makes a leaf.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from nanhunt.step.recorder import RecorderOptions
from nanhunt.torch import internals
from nanhunt.torch.core import tensors
from nanhunt.torch.core.log import CallSite, Lowered, Observed, OpCall, Ref, Value, Written
from nanhunt.torch.core.measure import measure
from nanhunt.torch.core.tensors import Metadata
from nanhunt.torch.lowering import lower_allocation, lower_reinterpretation, lower_resolution
from nanhunt.trace.counts import Counts
from nanhunt.trace.dtypes import DType
from nanhunt.trace.layout import Layout

_OUTSIDE_WRITE = Lowered("write from outside PyTorch", "external")
_UNSEEN = Lowered("computed out of sight of the recorder", "external")
_KERNEL = Lowered("kernel launched outside PyTorch", "opaque")
UNINITIALISED = Lowered("aten.empty", "opaque")
UNCOUNTED = Counts()

# A storage above this size, of which a small share is read, is taken for a dataset. It is neither
# copied nor checked for outside writes.
DATASET_BYTES = 16 << 20
_DATASET_SHARE = 1 / 8
_MAX_FIRST_LAYOUTS = 8
# The GPU memory that the log may hold for results and draws. Any more go to the host.
_HELD_ON_GPU_BYTES = 16 << 20


class StorageView(NamedTuple):
    """Where a tensor's elements are. Unlike the tensor, it survives an assignment to `.data`."""

    storage: torch.UntypedStorage
    layout: Layout

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "StorageView":
        tensor = internals.local_part(tensor)
        return cls(tensor.untyped_storage(), tensors.layout_of(tensor))


@dataclass(slots=True, eq=False)
class Slot:
    """What is known of one storage."""

    # For `internals.strong_storage`.
    storage: object
    value: Value | None = None
    # The contents from before the step, if the storage is that old and has been read.
    leaf: Value | None = None
    fingerprint: int | None = None
    is_dataset: bool = False
    # Made in the step by `torch.tensor` or `from_numpy`.
    is_literal: bool = False
    # Where `torch.empty` made it, until its first use.
    allocated_at: CallSite | None = None
    # The op that is receiving into it from another rank, and a callback for its first read.
    awaited: tuple[Lowered, Callable[[OpCall], None]] | None = None
    # Where it was handed out: the best guess at where an outside write came from.
    exported_at: CallSite | None = None
    # The operands of a kernel outside PyTorch that may write to it: see `launches.py`.
    sources: Callable[[], list[Ref]] | None = None
    # The launch that was last given its address.
    launch: object = None
    # The first views of the leaf that the step used. One of them may be the batch.
    first_layouts: tuple[Layout, ...] = ()


class Memory:
    def __init__(self, options: RecorderOptions, here: Callable[[], CallSite]) -> None:
        self.calls: list[OpCall] = []
        self.slots: dict[int, Slot] = {}
        # The results of deferred calls, which get a slot only on demand. A slot's weak reference is
        # a small allocation between large ones, and so slows the allocator.
        self._fresh: dict[int, OpCall] = {}
        # If true, every result gets a slot at once. Otherwise only those of one element do.
        self.may_be_inference = options.counts
        # Only a copy is safe from an outside write.
        self.copies_leaves = options.outside_writes
        self._exposed_leaf_bytes = self._held_on_gpu_bytes = 0
        self._options = options
        self._here = here

    def __del__(self) -> None:
        # Breaking the cycles frees the log and its tensors at once, without the garbage collector.
        for call in self.calls:
            call.results, call.site.call = [], None

    def slot(self, storage: torch.UntypedStorage) -> Slot:
        key = internals.storage_key(storage)
        slot = self.slots.get(key)
        if slot is None:
            slot = self.slots[key] = Slot(internals.weak_storage(storage))
            if key in self._fresh:
                slot.value = result_of(self._fresh.pop(key))
        return slot

    def was_used(self, tensor: torch.Tensor) -> bool:
        tensor = internals.local_part(tensor)
        return tensors.is_plain(tensor) and self._knows(tensor.untyped_storage())

    def _knows(self, storage: torch.UntypedStorage) -> bool:
        key = internals.storage_key(storage)
        return key in self.slots or key in self._fresh

    def is_defined(self, tensor: torch.Tensor) -> bool:
        """False for memory that `torch.empty` made, or that an op has just resized."""
        storage = tensor.untyped_storage()
        slot = self.slot(storage)
        if slot.allocated_at is not None or storage.nbytes() == 0:
            return False
        return slot.value is None or slot.value.size * slot.value.dtype.itemsize >= storage.nbytes()

    def value_in(self, tensor: torch.Tensor) -> Value | None:
        """What the step knows the tensor's storage to hold."""
        tensor = internals.local_part(tensor)
        return self.slot(tensor.untyped_storage()).value if self.was_used(tensor) else None

    def note_view(self, tensor: torch.Tensor) -> None:
        """Notes a tensor that was only viewed."""
        if type(tensor) is torch.nn.Parameter or not internals.has_storage(tensor):
            return
        is_result = internals.storage_key(tensor.untyped_storage()) in self._fresh
        if is_result or not tensors.is_plain(tensor):
            return
        self._log_if_unseen(tensor, tensor.untyped_storage())
        slot = self.slot(tensor.untyped_storage())
        if slot.value is slot.leaf:
            _note_layout(slot, tensors.layout_of(tensor))

    def allocate(self, tensor: torch.Tensor, site: CallSite) -> None:
        """Notes uninitialised memory, which a kernel may fill without a trace."""
        storage = tensor.untyped_storage()
        slot = self.slot(storage)
        slot.allocated_at = site
        self._take_fingerprint(slot, storage)

    def expect(
        self, tensor: torch.Tensor, op: Lowered, site: CallSite, arrived: Callable[[OpCall], None]
    ) -> None:
        """Notes memory that an op fills in the background."""
        slot = self.slot(tensor.untyped_storage())
        slot.allocated_at, slot.awaited, slot.fingerprint = site, (op, arrived), None

    def expose(self, tensor: torch.Tensor, site: CallSite) -> None:
        """Notes memory that may be written from outside, and checks it at each read from now on."""
        if not tensors.is_plain(tensor):
            return
        storage = tensor.untyped_storage()
        slot = self.slot(storage)
        is_watched, slot.exported_at = slot.fingerprint is not None, site
        is_update = site.phase == "optimizer"
        is_only_read = isinstance(tensor, torch.nn.Parameter) and not is_update
        if not (is_watched or slot.allocated_at or is_only_read):
            # A checkpoint hands out all the weights, which must not be copied.
            self._exposed_leaf_bytes += storage.nbytes() * self.read(tensor).value.borrowed
            is_small = self._exposed_leaf_bytes <= DATASET_BYTES
            if slot.value is not slot.leaf or is_small or is_update:
                self._copy_borrowed(slot, storage)
                slot.fingerprint = tensors.fingerprint(storage)

    def before_resize(self, storage: torch.UntypedStorage) -> None:
        self._copy_borrowed(self.slot(storage), storage)

    def forget_contents(self, storage: torch.UntypedStorage) -> None:
        """For a storage whose memory has been freed, or allocated anew."""
        slot = self.slot(storage)
        slot.value, slot.allocated_at, slot.launch, slot.sources = None, self._here(), None, None
        self._take_fingerprint(slot, storage)

    def adopt(
        self,
        tensor: torch.Tensor,
        site: CallSite,
        op: Lowered = _OUTSIDE_WRITE,
        operands: Sequence[Ref] = (),
    ) -> None:
        """Takes a tensor that no recorded op computed as the result of `op`."""
        storage = tensor.untyped_storage()
        slot = self.slot(storage)
        if slot.value is None:
            self._store_op(slot, storage, tensors.DTYPES[tensor.dtype], op, site)
            self.calls[-1].operands += operands

    def alias(self, tensor: torch.Tensor, source: torch.Tensor) -> None:
        """Gives a new tensor the value of `source`, from which it differs only by rounding."""
        slot = self.slot(tensor.untyped_storage())
        slot.value = self.read(source).value
        self._take_fingerprint(slot, tensor.untyped_storage())

    def _log_if_unseen(self, tensor: torch.Tensor, storage: torch.UntypedStorage) -> None:
        """Logs an op for a bad tensor that autograd computed unseen, so the data is not blamed."""
        if not self._knows(storage) and internals.is_computed(tensor):
            tensor = internals.local_part(tensor)
            counts = tensors.count(tensor)
            if counts is not None and counts.bad:
                self.adopt(tensor, self._here(), _UNSEEN)

    def read(self, tensor: torch.Tensor) -> Ref:
        view = StorageView.of(tensor)
        self._log_if_unseen(tensor, view.storage)
        return self.read_view(view)

    def source_of(self, tensor: torch.Tensor, metadata: Metadata) -> OpCall | Value | None:
        """A cheap `read`: the value, or the call that made it. None if a read would log an op."""
        key = internals.storage_key(tensor.untyped_storage())
        producer = self._fresh.get(key)
        if producer is not None:
            made: Metadata = producer.made
            return producer if made.dtype is metadata.dtype and metadata.end <= made.end else None
        slot = self.slots.get(key)
        if slot is None or slot.value is None:
            is_leaf = (slot is None or slot.allocated_at is None) and tensors.is_plain(tensor)
            return self.read(tensor).value if is_leaf else None
        value, layout = slot.value, metadata.layout
        if value.dtype is not layout.dtype or metadata.end > value.size or slot.allocated_at:
            return None
        if slot.fingerprint is not None and self._changed(slot, tensor.untyped_storage()):
            return None
        if value is slot.leaf:
            _note_layout(slot, layout)
        return value

    def add_result(self, call: OpCall, tensor: torch.Tensor, metadata: Metadata) -> bool:
        """Adds a deferred call's result. False, with nothing done, unless that fills new memory."""
        storage = tensor.untyped_storage()
        key = internals.storage_key(storage)
        if key in self._fresh or key in self.slots or not metadata.is_dense:
            return False
        self._fresh[key], call.made = call, metadata
        if self.may_be_inference or metadata.end == 1:
            self.slot(storage)
        return True

    def save_before_write(self, tensor: torch.Tensor) -> bool:
        """Copies a borrowed leaf. False if the storage is hashed: the op cannot be deferred."""
        storage = tensor.untyped_storage()
        if internals.storage_key(storage) in self._fresh:
            return True
        slot = self.slot(storage)
        self._copy_borrowed(slot, storage)
        return slot.fingerprint is None

    def overwrite(self, call: OpCall, tensor: torch.Tensor, metadata: Metadata) -> None:
        """Adds the result of a deferred call that has come through `save_before_write`."""
        storage = tensor.untyped_storage()
        key = internals.storage_key(storage)
        if key in self._fresh and self._fresh[key].made is metadata:
            self._fresh[key], call.made = call, metadata
            return
        slot = self.slot(storage)
        old, layout = slot.value, metadata.layout
        is_whole = old and old.dtype is layout.dtype and old.size == metadata.end
        if is_whole and metadata.is_dense and not slot.allocated_at:
            call.made = metadata
            slot.value = result_of(call)
        else:
            call.results = [self.commit(tensor, self.prepare_write(tensor), call, None)]

    def read_view(self, view: StorageView) -> Ref:
        storage, layout = view
        slot = self.slot(storage)
        value = self._current(slot, view)
        if value is slot.leaf:
            _note_layout(slot, layout)
        if value.dtype is not layout.dtype:
            value = self._reinterpret(value, layout.dtype)
        return Ref(value, layout)

    def observe(self, tensor: torch.Tensor) -> Observed | None:
        part = tensors.plain_part(tensor)
        return None if part is None else Observed(self._read_resolved(part), tensors.count(part))

    def observe_all(self, given: Sequence[torch.Tensor | None]) -> list[Observed | None]:
        """Observes many at once. Unless ops are counted, a finite tensor gets `UNCOUNTED`."""
        if self._options.counts:
            return [None if tensor is None else self.observe(tensor) for tensor in given]
        parts = [None if tensor is None else tensors.plain_part(tensor) for tensor in given]
        bad = measure(((str(at), part) for at, part in enumerate(parts)), is_state=True).bad
        return [
            None
            if part is None
            else Observed(self._read_resolved(part), bad.get(str(at), UNCOUNTED))
            for at, part in enumerate(parts)
        ]

    def _read_resolved(self, part: torch.Tensor) -> Ref:
        ref = self.read(part)
        if part.is_conj() or part.is_neg():
            layout = Layout.row_major(ref.layout.dtype, ref.layout.shape)
            ref = self._derive(lower_resolution(part), ref, layout)
        return ref

    def initial(self, view: StorageView) -> Ref | None:
        """The contents from before the step, or None if the step made this storage."""
        slot = self.slot(view.storage)
        if slot.value is None and slot.allocated_at is None:
            self.read_view(view)
        leaf = slot.leaf
        if leaf is None or leaf.dtype is not view.layout.dtype or view.layout.end > leaf.size:
            return None
        return Ref(leaf, view.layout)

    def prepare_write(self, tensor: torch.Tensor) -> Value | None:
        """Saves the old contents if they are needed, and returns them."""
        view = StorageView.of(tensor)
        slot = self.slot(view.storage)
        if view.storage.nbytes() == 0:
            return None
        is_blank = slot.allocated_at is not None and slot.awaited is None and slot.launch is None
        if is_blank and not self._changed(slot, view.storage):
            return self._allocation(slot, view)
        old = self.read_view(view).value
        self._copy_borrowed(slot, view.storage)
        return old

    def commit(
        self, tensor: torch.Tensor, old: Value | None, call: OpCall, counts: Counts | None
    ) -> Written:
        """Makes `tensor`, just computed by `call`, the current version of its storage."""
        storage, layout = StorageView.of(tensor)
        slot = self.slot(storage)
        capacity = storage.nbytes() // layout.dtype.itemsize
        base = None
        if old is not None and layout.end <= old.size:
            if not (layout.is_dense and layout.size == old.size):
                # An earlier result of the same op may have replaced `old`.
                same_type = slot.value is not None and slot.value.dtype is layout.dtype
                base = slot.value if same_type else old
        elif not layout.is_dense or (slot.allocated_at is not None and layout.size < capacity):
            base = Value(layout.dtype, capacity)
        value = Value(layout.dtype, layout.size if base is None else base.size, call)
        set_flags(value, counts)
        if base is not None:
            value.has_nan |= base.has_nan
            value.has_inf |= base.has_inf
        slot.value, slot.allocated_at = value, None
        slot.sources = slot.launch = None
        self._take_fingerprint(slot, storage)
        return Written(value, layout, base, counts)

    def keep(self, value: Value, storage: torch.UntypedStorage) -> None:
        """Stores a value's contents: as a copy, or else as a reference until the next write."""
        value.borrowed = not self.copies_leaves
        value.contents = storage if value.borrowed else tensors.host_copy(storage)

    def limit_gpu_memory(self, value: Value) -> None:
        """Moves contents that only the log holds to the host, once they are over the limit."""
        if value.borrowed and value.contents is not None and tensors.is_on_gpu(value.contents):
            self._held_on_gpu_bytes += value.contents.nbytes()
            if self._held_on_gpu_bytes > _HELD_ON_GPU_BYTES:
                value.contents, value.borrowed = tensors.host_copy(value.contents), False

    def _copy_borrowed(self, slot: Slot, storage: torch.UntypedStorage) -> None:
        for value in (slot.leaf, slot.value):
            if value is not None and value.borrowed and self._options.keeps_overwritten:
                value.contents, value.borrowed = tensors.host_copy(storage), False

    def _current(self, slot: Slot, view: StorageView) -> Value:
        """The storage's value now. It first logs any write that no op has made."""
        storage, layout = view
        if slot.awaited is not None and slot.allocated_at is not None:
            (lowered, arrived), slot.awaited, slot.value = slot.awaited, None, None
            value = self._store_op(slot, storage, layout.dtype, lowered, slot.allocated_at)
            arrived(self.calls[-1])
            return value
        if slot.allocated_at is not None:
            if slot.fingerprint is not None and not self._changed(slot, storage):
                return self._store_op(slot, storage, layout.dtype, UNINITIALISED, slot.allocated_at)
            site = slot.allocated_at if slot.launch is None else slot.exported_at
            return self._store_write(slot, storage, layout.dtype, site)
        if slot.value is None:
            return self._make_leaf(slot, view)
        known_bytes = slot.value.size * slot.value.dtype.itemsize
        if layout.end * layout.dtype.itemsize > known_bytes or self._changed(slot, storage):
            return self._store_write(slot, storage, slot.value.dtype, slot.exported_at)
        return slot.value

    def _store_write(
        self, slot: Slot, storage: torch.UntypedStorage, dtype: DType, site: CallSite | None
    ) -> Value:
        """Logs a write that no op of PyTorch made."""
        old, sources = slot.value, None if slot.sources is None else slot.sources()
        lowered = _OUTSIDE_WRITE if sources is None else _KERNEL
        value = self._store_op(slot, storage, dtype, lowered, site or self._here())
        self.calls[-1].operands += [ref for ref in sources or () if ref.value is not old]
        return value

    def _allocation(self, slot: Slot, view: StorageView) -> Value | None:
        """The base for a write to a part of new memory. Its contents are never stored."""
        dtype = view.layout.dtype
        capacity = view.storage.nbytes() // dtype.itemsize
        if view.layout.size >= capacity:
            return None
        blank = Ref.whole(Value(dtype, capacity))
        lowered, site = lower_allocation(dtype, capacity), slot.allocated_at
        return self._derive(lowered, blank, blank.layout, site).value

    def _make_leaf(self, slot: Slot, view: StorageView) -> Value:
        storage, layout = view
        leaf = Value(layout.dtype, storage.nbytes() // layout.dtype.itemsize)
        slot.value = slot.leaf = leaf
        large = storage.nbytes() > DATASET_BYTES
        slot.is_dataset = large and layout.size < leaf.size * _DATASET_SHARE
        if slot.is_dataset:
            leaf.contents, leaf.borrowed = storage, True
            return leaf
        self.keep(leaf, storage)
        self._take_fingerprint(slot, storage)
        if self._options.pin_bytes:
            set_flags(leaf, tensors.count(tensors.flat_view(storage, layout.dtype)))
        return leaf

    def _store_op(
        self,
        slot: Slot,
        storage: torch.UntypedStorage,
        dtype: DType,
        lowered: Lowered,
        site: CallSite,
    ) -> Value:
        """Logs an op whose result is whatever the storage holds now."""
        operands = [] if slot.value is None else [Ref.whole(slot.value)]
        call = OpCall(lowered, site, operands, [])
        flat = tensors.flat_view(storage, dtype)
        counts = tensors.count(flat)
        value = Value(dtype, flat.numel(), call, tensors.host_copy(storage))
        set_flags(value, counts)
        call.results.append(Written(*Ref.whole(value), None, counts))
        self.calls.append(call)
        slot.value, slot.allocated_at = value, None
        self._take_fingerprint(slot, storage)
        return value

    def _reinterpret(self, source: Value, dtype: DType) -> Value:
        """A value has one type, so a view of another type reads the result of an op."""
        lowered, used, size = lower_reinterpretation(source.dtype, source.size, dtype)
        operand = Ref(source, Layout.row_major(source.dtype, [used]))
        return self._derive(lowered, operand, Layout.row_major(dtype, [size])).value

    def _derive(
        self, lowered: Lowered, operand: Ref, layout: Layout, site: CallSite | None = None
    ) -> Ref:
        """Logs an op that computed nothing, such as a change of a view."""
        call, source = OpCall(lowered, site or self._here(), [operand], []), operand.value
        value = Value(layout.dtype, layout.size, call)
        value.has_nan, value.has_inf, value.owner = source.has_nan, source.has_inf, source.owner
        call.results.append(Written(value, layout))
        self.calls.append(call)
        return Ref(value, layout)

    def _take_fingerprint(self, slot: Slot, storage: torch.UntypedStorage) -> None:
        if (self._options.outside_writes or slot.fingerprint is not None) and not slot.is_dataset:
            slot.fingerprint = tensors.fingerprint(storage)

    def _changed(self, slot: Slot, storage: torch.UntypedStorage) -> bool:
        return slot.fingerprint is not None and slot.fingerprint != tensors.fingerprint(storage)


def result_of(call: OpCall) -> Value:
    """The value of a deferred call's only result, which is made on demand."""
    if not call.results:
        made: Metadata = call.made
        call.results = [Written(Value(made.layout.dtype, made.end, call), made.layout)]
    return call.results[0].value


def set_flags(value: Value, counts: Counts | None) -> None:
    if counts is not None:
        value.has_nan, value.has_inf = counts.nan > 0, counts.inf > 0


def _note_layout(slot: Slot, layout: Layout) -> None:
    if len(slot.first_layouts) < _MAX_FIRST_LAYOUTS and layout not in slot.first_layouts:
        slot.first_layouts += (layout,)
