"""The torch process group of emulated and strict ranks. Its method names and arguments are torch's."""

import socket
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial, wraps
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from coursekit.runtime.emulation.client import BatchHandles, Client, Handle
from coursekit.runtime.emulation.rules import BATCH, SINGLE, WORLD, CallTerms, Message, NcclRuleError
from coursekit.runtime.emulation.tensors import (
    Mover,
    claim,
    dtype_name,
    flat,
    reduction_of,
    require_fit,
    require_no_tag,
    split_rows,
)
from coursekit.runtime.rank import calm_scheduling

_ProcessGroup: Any = dist.ProcessGroup  # its stubs differ between the supported versions of torch
Tensors = Sequence[Tensor]
Method = TypeVar("Method", bound=Callable[..., Any])


def _untimed(method: Method) -> Method:
    @wraps(method)
    def wrapper(self: "CoordinatedGroup", *args: Any, **kwargs: Any) -> Any:
        with self._client.off_the_clock():
            return method(self, *args, **kwargs)

    return cast(Method, wrapper)


class CoordinatedGroup(_ProcessGroup):  # type: ignore[misc]
    def __init__(self, client: Client, gloo: Any, key: str, members: tuple[int, ...], backend: str) -> None:
        self._place, self._ranks = members.index(client.rank), len(members)
        super().__init__(self._place, self._ranks)
        self._backend, self._name, self._description = backend, "", ""
        self._client, self._key, self._members = client, key, members
        self._mover = Mover(gloo, members, self._place)
        self._batch: list[tuple[bool, Tensor, int]] | None = None

    @_untimed
    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> Handle:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        data, reduction = flat(tensors[0]), reduction_of(opts)
        move = partial(self._mover.all_reduce, data, reduction)
        return self._collective("all_reduce", move, _terms([data], reduction=reduction.name), [], tensors)

    @_untimed
    def broadcast(self, tensors: Tensors, opts: Any) -> Handle:
        data, root = flat(tensors[0]), opts.rootRank
        move = partial(self._mover.broadcast, data, root)
        return self._collective("broadcast", move, _terms([data], root), tensors, tensors, fills=root != self._place)

    @_untimed
    def reduce(self, tensors: Tensors, opts: Any) -> Handle:
        data, root, reduction = flat(tensors[0]), opts.rootRank, reduction_of(opts)
        move, terms = partial(self._mover.reduce, data, root, reduction), _terms([data], root, reduction.name)
        return self._collective("reduce", move, terms, tensors, tensors, fills=root == self._place)

    @_untimed
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Handle:
        mine, shards = flat(inputs[0]), outputs[0]
        require_fit("all_gather", shards, mine, self._place, self._ranks, even=False)

        def move() -> None:  # NCCL too gathers a list through a buffer of its own, so any layout will do
            arrivals = [mine.new_empty(shard.numel()) for shard in shards]
            self._mover.all_gather(arrivals, mine)
            for shard, arrival in zip(shards, arrivals, strict=True):
                shard.data.copy_(arrival.view(shard.shape))

        return self._collective("all_gather", move, _terms(shards), inputs, shards)

    @_untimed
    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Handle:
        mine, shards = flat(tensor), flat(output).tensor_split(self._ranks)
        require_fit("all_gather", shards, mine, self._place, self._ranks, even=True)
        move = partial(self._mover.all_gather, shards, mine)
        return self._collective("all_gather", move, _terms(shards), [tensor], [output])

    @_untimed
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Handle:
        mine, shards, reduction = flat(outputs[0]), inputs[0], reduction_of(opts)
        require_fit("reduce_scatter", shards, mine, self._place, self._ranks, even=False)

        def move() -> None:
            self._mover.reduce_scatter(mine, [shard.data.contiguous().view(-1) for shard in shards], reduction)

        return self._collective("reduce_scatter", move, _terms(shards, reduction=reduction.name), shards, outputs)

    @_untimed
    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Handle:
        mine, shards, reduction = flat(output), flat(tensor).tensor_split(self._ranks), reduction_of(opts)
        require_fit("reduce_scatter", shards, mine, self._place, self._ranks, even=True)
        move = partial(self._mover.reduce_scatter, mine, shards, reduction)
        return self._collective("reduce_scatter", move, _terms(shards, reduction=reduction.name), [tensor], [output])

    @_untimed
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Handle:
        mine, root, whole = flat(inputs[0]), opts.rootRank, outputs[0] if outputs else []
        move = partial(self._mover.exchange, {root: mine}, self._at_root("gather", whole, mine, root))
        return self._collective("gather", move, _terms([mine], root), inputs, whole)

    @_untimed
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Handle:
        mine, root, whole = flat(outputs[0]), opts.rootRank, inputs[0] if inputs else []
        move = partial(self._mover.exchange, self._at_root("scatter", whole, mine, root), {root: mine})
        return self._collective("scatter", move, _terms([mine], root), whole, outputs)

    @_untimed
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Handle:
        if not len(outputs) == len(inputs) == self._ranks:
            raise NcclRuleError(f"all_to_all needs two lists of {self._ranks} tensors, one for each rank.")
        return self._all_to_all(list(map(flat, outputs)), list(map(flat, inputs)), outputs, inputs)

    @_untimed
    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, rows_in: Sequence[int], rows_out: Sequence[int], opts: Any = None
    ) -> Handle:
        incoming, outgoing = split_rows(output, rows_in, self._ranks), split_rows(tensor, rows_out, self._ranks)
        return self._all_to_all(incoming, outgoing, [output], [tensor])

    @_untimed
    def barrier(self, opts: Any = None) -> Handle:
        return self._collective("barrier", lambda: None, CallTerms(elements=(0,)), [], [])

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Handle:
        return self._joined([self.allreduce([tensor], opts) for tensor in tensors], tensors)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Handle:
        return self._joined([self.all_gather_single(*pair) for pair in zip(outputs, inputs, strict=True)], outputs)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Handle:
        pairs = zip(outputs, inputs, strict=True)
        return self._joined([self.reduce_scatter_single(output, tensor, opts) for output, tensor in pairs], outputs)

    # The names before torch 2.13.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    # torch's C++ keeps these in a group's backend, and a Python group has none.
    def getBackendName(self) -> str:
        return self._backend

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Handle:
        return self._point_to_point(True, tensors[0], peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Handle:
        return self._point_to_point(False, tensors[0], peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> NoReturn:
        raise NcclRuleError("this receive names no sender, and NCCL cannot receive from any rank. Pass src=.")

    def _start_coalescing(self, device: torch.device | None = None) -> None:
        self._batch = []

    @_untimed
    def _end_coalescing(self, device: torch.device | None = None) -> Handle:
        batch, self._batch = self._batch, None
        return self._messages(BATCH, batch) if batch else self._joined([], [])

    @_untimed
    def _point_to_point(self, sending: bool, tensor: Tensor, peer: int, tag: int) -> Handle:
        require_no_tag(tag)
        if not 0 <= peer < self._ranks:
            raise NcclRuleError(f"there is no rank {peer} in a group of {self._ranks}. In a ring, wrap round with %.")
        if self._batch is None:
            return self._messages(SINGLE, [(sending, tensor, peer)])
        self._batch.append((sending, tensor, peer))
        return self._joined([], [])

    def _messages(self, kind: str, parts: Sequence[tuple[bool, Tensor, int]]) -> Handle:
        flats = [(sending, flat(tensor), peer) for sending, tensor, peer in parts]
        to_self = iter([data for sending, data, peer in flats if sending and peer == self._place])

        def move(sending: bool, data: Tensor, peer: int) -> Sequence[Any]:
            if peer != self._place:
                return self._mover.start(sending, data, peer)
            if not sending:
                data.copy_(next(to_self))
            return []

        messages = tuple(self._message(*part) for part in flats)
        moves = [partial(move, *part) for part in flats]
        call = self._client.post(kind, self._key, self._members, moves, messages=messages)
        inputs, outputs = ([tensor for sending, tensor, _ in parts if sending is wanted] for wanted in (True, False))
        if call.request.by_learner:
            claim(call.request.number, kind if kind == BATCH else "isend" if inputs else "irecv", inputs, outputs)
        return Handle(self._client, [call], outputs)

    def _message(self, sending: bool, data: Tensor, peer: int) -> Message:
        return Message(sending, self._members[peer], data.numel(), dtype_name(data), data.nbytes)

    def _all_to_all(self, incoming: Tensors, outgoing: Tensors, outputs: Tensors, inputs: Tensors) -> Handle:
        sides = ((True, outgoing), (False, incoming))
        messages = tuple(
            self._message(sending, data, peer) for sending, side in sides for peer, data in enumerate(side)
        )
        move = partial(self._mover.exchange, dict(enumerate(outgoing)), dict(enumerate(incoming)))
        return self._collective("alltoall", move, CallTerms(), inputs, outputs, messages=messages)

    def _at_root(self, kind: str, whole: Tensors, mine: Tensor, root: int) -> dict[int, Tensor]:
        if self._place != root:
            return {}
        require_fit(kind, whole, mine, self._place, self._ranks, even=True)
        return dict(enumerate(map(flat, whole)))

    def _collective(
        self,
        kind: str,
        move: Callable[[], None],
        terms: CallTerms,
        inputs: Tensors,
        outputs: Tensors,
        *,
        fills: bool = True,
        messages: tuple[Message, ...] = (),
    ) -> Handle:
        if terms.root is not None and not 0 <= terms.root < self._ranks:
            raise NcclRuleError(f"the root of {kind} must be one of the group's {self._ranks} ranks, not {terms.root}.")
        call = self._client.post(kind, self._key, self._members, [move], terms=terms, messages=messages)
        if call.request.by_learner:
            claim(call.request.number, kind, inputs, outputs if fills else [])
        return Handle(self._client, [call], outputs)

    def _joined(self, handles: Sequence[Handle], outputs: Tensors) -> Handle:
        return Handle(self._client, [call for handle in handles for call in handle.calls], outputs)


def _terms(buffers: Tensors, root: int | None = None, reduction: str = "") -> CallTerms:
    first = buffers[0]
    return CallTerms(dtype_name(first), first.element_size(), tuple(part.numel() for part in buffers), root, reduction)


def join_coordinated(
    store: Any, channel: socket.socket, rank: int, ranks: int, *, paced: bool, timeout: timedelta
) -> Client:
    calm_scheduling()
    client = Client(channel, rank, ranks, paced=paced)
    gloo = dist.ProcessGroupGloo(dist.PrefixStore("data/", store), rank, ranks, timeout)  # type: ignore[attr-defined]
    backend = "emulated" if paced else "strict"

    def create(options: Any, backend_options: Any) -> CoordinatedGroup:
        members = tuple(options.global_ranks_in_group)
        key = f"{options.group_id} {members}" if members else WORLD
        return CoordinatedGroup(client, gloo, key, members or tuple(range(ranks)), backend)

    dist.Backend.register_backend(backend, create, extended_api=True, devices=["cpu"])
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
    # torch settles both of these before a process group hears of them.
    for name, adapt in (("batch_isend_irecv", _as_one_call), ("monitored_barrier", _refused)):
        replacement = adapt(getattr(dist, name))
        for module in (dist, distributed_c10d):
            setattr(module, name, replacement)
    if paced:
        time.sleep = client.sleep  # type: ignore[assignment]
    return client


def _as_one_call(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def batch_isend_irecv(p2p_op_list: Any) -> Any:
        distributed_c10d._check_p2p_op_list(p2p_op_list)
        group: Any = p2p_op_list[0].group or dist.group.WORLD
        if not isinstance(group, CoordinatedGroup):
            return original(p2p_op_list)
        with group._client.off_the_clock():
            group._start_coalescing()
            try:
                original(p2p_op_list)
                return BatchHandles(group._end_coalescing(), len(p2p_op_list))
            finally:
                group._batch = None

    return batch_isend_irecv


def _refused(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def monitored_barrier(group: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(group or dist.group.WORLD, CoordinatedGroup):
            raise NcclRuleError(
                "NCCL has no monitored_barrier. Use dist.barrier(); the run's timeout finds a stuck rank."
            )
        return original(group, *args, **kwargs)

    return monitored_barrier
