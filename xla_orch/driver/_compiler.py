"""Gets a program onto a mesh's workers with as few compiles as can be: none, or one."""

import collections
import dataclasses
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from xla_orch._errors import ProgramError
from xla_orch.cache._key import Key, make_key
from xla_orch.cache._store import Cache, warn
from xla_orch.driver._inbox import faults_of
from xla_orch.driver._stream import Stream
from xla_orch.protocol._instructions import COMPILE, LOAD
from xla_orch.protocol._programs import Binary, Program
from xla_orch.protocol._wire import blob

if TYPE_CHECKING:
    from xla_orch.driver._mesh import Mesh

_RECENT = 32  # programs that stay loaded though no function refers to them


class Held:
    """Something that workers keep under an id for as long as this lives."""

    def __init__(self, held_id: int, free: Callable[[int], None]) -> None:
        self.id = held_id
        weakref.finalize(self, free, held_id).atexit = False


@dataclasses.dataclass(frozen=True)
class Executable:
    """A program that every rank of a mesh has loaded."""

    held: Held
    binary: Binary  # without its data


class Compiler:
    def __init__(self, stream: Stream, cache: Cache) -> None:
        self.cache_hits = 0
        self._stream = stream
        self._cache = cache
        self._lock = threading.Lock()
        self._loaded: weakref.WeakValueDictionary[Any, Executable] = weakref.WeakValueDictionary()
        self._recent: collections.deque[Executable] = collections.deque(maxlen=_RECENT)
        self._loading: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
        self._warned = False

    def load(self, mesh: "Mesh", programs: Mapping[int, Program], callbacks: Any) -> Executable:
        """`programs` has each rank's, which differ only if the workers traced them.

        `callbacks` is None, a parcel of host callbacks, or the id of the workers' own trace.
        """
        members = self._stream.members
        chips = [members[rank].target.chip for rank in mesh.ranks]
        made: dict[Any, Key] = {}
        keys = {}
        for rank in mesh.ranks:
            program, target = programs[rank], dataclasses.replace(members[rank].target, chip=())
            if (alike := (program.digest, target)) not in made:
                made[alike] = make_key(program, mesh._spec, target, chips)
            keys[rank] = made[alike]
        first = programs[mesh.ranks[0]]
        if callbacks is not None and (first.calls_python or not first.cacheable):
            return self._load(mesh, programs, keys, callbacks)  # equal code, other Python
        name = (mesh._spec, first.name, tuple(key.digest for key in made.values()))
        with self._lock:
            turn = self._loading.setdefault(name, threading.Condition())
        with turn:
            if (executable := self._loaded.get(name)) is None:
                executable = self._loaded[name] = self._load(mesh, programs, keys, callbacks)
                self._recent.append(executable)
            return executable

    def _load(
        self, mesh: "Mesh", programs: Mapping[int, Program], keys: dict[int, Key], callbacks: Any
    ) -> Executable:
        with self._stream.order:
            held = Held(self._stream.reserve(), mesh._group.freed.append)
        by_key: dict[str, list[int]] = {}
        for rank, key in keys.items():
            by_key.setdefault(key.digest, []).append(rank)
        binaries = [
            _Load(self, mesh, held.id, programs[ranks[0]], callbacks).onto(ranks, keys[ranks[0]])
            for ranks in by_key.values()
        ]
        if len({(binary.inputs, binary.outputs) for binary in binaries}) > 1:
            raise ProgramError(
                f"{programs[mesh.ranks[0]].name} compiles to different shardings on different "
                "ranks. Name them in in_shardings and out_shardings.",
                mesh.ranks,
            )
        return Executable(held, dataclasses.replace(binaries[0], data=None))


class _Load:
    """One program on its way to ranks that can share a binary."""

    def __init__(
        self, compiler: Compiler, mesh: "Mesh", program_id: int, program: Program, callbacks: Any
    ) -> None:
        self._compiler = compiler
        self._stream = compiler._stream
        self._mesh = mesh
        self._id = program_id
        self._program = program
        self._callbacks = callbacks

    def onto(self, ranks: list[int], key: Key) -> Binary:
        cache, program = self._compiler._cache, self._program
        # A TPU binary may halt a core when it is loaded on part of a slice.
        portable = self._mesh._target.platform != "tpu" or self._mesh.size == len(
            self._stream.members
        )
        if not portable:
            return self._compile_on_each(ranks)
        if program.cacheable and (binary := cache.get(key)):
            if not (faults := self._load(ranks, binary, {})):
                self._compiler.cache_hits += 1
                return binary
            cache.discard(key)
            warn(f"The cached binary of {program.name} does not load: {faults[0].error}")
        binary, compiled = self._compile(ranks[:1])
        if binary.data is not None or len(ranks) == 1:
            if not (faults := self._load(ranks, binary, compiled)):
                cache.put(key, program, binary)
                return binary
            if any(fault.rank in compiled for fault in faults):
                raise self._stream.blame.error(faults)
        if not self._compiler._warned:
            self._compiler._warned = True
            warn("This back end cannot load a compiled program, so every worker compiles.")
        return self._compile_on_each(ranks, compiled)

    def _compile_on_each(self, ranks: list[int], done: dict[int, Held] | None = None) -> Binary:
        binary, compiled = self._compile([rank for rank in ranks if rank not in (done or {})])
        if faults := self._load(ranks, binary, {**(done or {}), **compiled}):
            raise self._stream.blame.error(faults)
        return binary

    def _compile(self, ranks: list[int]) -> tuple[Binary, dict[int, Held]]:
        group = self._stream.group(ranks)
        request = self._stream.ask(
            group, COMPILE, (self._mesh._spec, self._program, self._callbacks)
        )
        held = Held(request.seq, group.freed.append)
        return self._stream.replies(request)[ranks[0]], dict.fromkeys(ranks, held)

    def _load(self, ranks: list[int], binary: Binary, compiled: dict[int, Held]) -> list[Any]:
        """Returns the faults. A rank that compiled the program loads nothing."""
        program = dataclasses.replace(self._program, module=b"")
        bare = dataclasses.replace(binary, data=None)
        whole = dataclasses.replace(binary, data=binary.data and blob(binary.data))

        def fields(rank: int) -> tuple[Any, ...]:
            own = compiled.get(rank)
            sent = bare if own else whole
            return self._id, self._mesh._spec, program, sent, self._callbacks, own and own.id

        request = self._stream.ask(self._stream.group(ranks), LOAD, fields)
        self._stream.wait(request)
        return faults_of(request)
