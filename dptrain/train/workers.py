"""Processes that read and pack batches while the model computes.

Threads would not do. Packing takes hundreds of small operations, and each hands Python's lock around. A GPU
would wait for them through most of the step of a small model.

A worker is forked, and so has the tasks and their data. It never calls CUDA. It gets the numbers of some
frames through a pipe, and writes their tensors to a file in memory, from which the trainer reads them
straight into pinned memory. That file needs no room in /dev/shm, of which containers have little.
"""

import ctypes
import gc
import io
import logging
import os
import pickle
import signal
import warnings
import weakref
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Pipe
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from dptrain import stop
from dptrain.job import OWN_CPUS
from dptrain.train.parcel import Parcel, Place
from dptrain.train.task import BatchRequest, LabelledBatch, Task

log = logging.getLogger(__name__)


class _Written(NamedTuple):
    """A batch that a worker has made.

    Attributes:
        offset, places: Where its tensors begin in the file, and where each lies from there.
        rest: All else that it holds, pickled.
    """

    offset: int
    places: tuple[Place, ...]
    rest: bytes


def start_workers(tasks: Sequence[Task], count: int) -> "list[Worker]":
    """Start up to `count` workers. A job may have too little memory for them all, or too few processes."""
    workers: list[Worker] = []
    try:
        while len(workers) < count:
            workers.append(Worker(tasks))
    except OSError as error:
        log.warning(f"Only {len(workers)} of {count} processes for batches have started ({error.strerror}).")
    return workers


class Worker:
    """A process that makes the batches of one request at a time.

    What it fails to make, the trainer makes by itself. So an error in the data is raised where it always is,
    and a worker that dies costs only time.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        # Both processes have these objects, so a message only names them.
        self._known = [*tasks, *(system for task in tasks for system in task.training.systems)]
        self._numbers = _numbered(self._known)
        self._memory = _file_in_memory()
        self._pipe, workers_end = Pipe()
        with warnings.catch_warnings():
            # The other threads belong to CUDA, `stop` and `threads`, and hold no lock that a worker takes.
            warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
            process = os.fork()
        if not process:
            self._pipe.close()
            self._pipe = workers_end
            self._serve()
        workers_end.close()
        self._end = weakref.finalize(self, _end_process, process)

    def begin(self, request: BatchRequest) -> None:
        """Hand a request to the process, which must have finished the one before."""
        if self._end.alive:
            try:
                self._pipe.send_bytes(_dumps(request, self._numbers))
            except OSError:
                self._give_up()

    def finish(self, task: Task) -> list[LabelledBatch] | None:
        """Wait for the batches of the last request, which was for `task`. None means that it failed."""
        if not self._end.alive:
            return None
        try:
            answer = self._pipe.recv()
        except (EOFError, OSError):
            self._give_up()
            return None
        return None if answer is None else [self._read(task, part) for part in answer]

    def _read(self, task: Task, written: _Written) -> LabelledBatch:
        device = task.model.device
        parcel = Parcel.empty(written.places, device)
        self._memory.seek(written.offset)
        unread = parcel.buffer.numpy().data
        while unread:  # one call reads at most 2 GB
            unread = unread[self._memory.readinto(unread) :]
        batch: LabelledBatch = _loads(written.rest, [task, *map(torch.from_numpy, parcel.arrays())])
        return batch if device.type == "cpu" else batch._replace(parcel=parcel)

    def _give_up(self) -> None:
        log.warning("A process that made batches has ended. Training goes on without it, and may be slower.")
        self._end()

    def _serve(self) -> NoReturn:
        """Answer requests until the trainer has gone. This runs in the worker."""
        try:
            gc.freeze()  # freeing the trainer's garbage could call CUDA
            for number in stop.SIGNALS:  # schedulers signal every process, and the trainer decides
                signal.signal(number, signal.SIG_IGN)
            torch.set_num_threads(1)
            os.sched_setaffinity(0, OWN_CPUS)  # the thread that has forked may be bound to one
            while True:
                request: BatchRequest = _loads(self._pipe.recv_bytes(), self._known)
                try:
                    answer = self._write(request.make_batches(with_parcel=False))
                except Exception:
                    answer = None
                self._pipe.send(answer)
        finally:
            os._exit(0)  # the trainer's handlers of exit are not this process's

    def _write(self, batches: Sequence[LabelledBatch]) -> list[_Written]:
        """Write the tensors of each batch to the file."""
        answer = []
        offset = 0
        for batch in batches:
            tensors = batch.tensors.flatten()
            parcel = Parcel.pack(tensors, torch.device("cpu"))
            self._memory.seek(offset)
            unwritten = parcel.buffer.numpy().data
            while unwritten:
                unwritten = unwritten[self._memory.write(unwritten) :]
            rest = _dumps(batch, _numbered([batch.task, *tensors]))
            answer.append(_Written(offset, parcel.places, rest))
            offset += len(parcel.buffer)
        return answer


def _file_in_memory() -> io.FileIO:
    # The Python of conda-forge has no `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"batches", 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.set_inheritable(descriptor, False)
    return io.FileIO(descriptor, "r+")


def _end_process(process: int) -> None:
    os.kill(process, signal.SIGKILL)
    os.waitpid(process, 0)


def _numbered(objects: Sequence[object]) -> dict[int, int]:
    return {id(each): number for number, each in enumerate(objects)}


def _dumps(value: object, numbers: Mapping[int, int]) -> bytes:
    """Pickle a value, with a number in place of each object whose id is in `numbers`."""
    file = io.BytesIO()
    _Pickler(file, numbers).dump(value)
    return file.getvalue()


def _loads(content: bytes, objects: Sequence[object]) -> Any:
    """Undo `_dumps`, with `objects` in place of the numbers."""
    return _Unpickler(io.BytesIO(content), objects).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, numbers: Mapping[int, int]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._numbers = numbers

    def persistent_id(self, value: object) -> int | None:
        return self._numbers.get(id(value))

    def reducer_override(self, value: object) -> Any:
        """Send a tensor as an array, since torch would write a small archive for each."""
        return (torch.from_numpy, (value.numpy(),)) if isinstance(value, Tensor) else NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, objects: Sequence[object]) -> None:
        super().__init__(file)
        self._objects = objects

    def persistent_load(self, number: int) -> object:
        return self._objects[number]
