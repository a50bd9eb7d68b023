"""A run's checkpoints on disk, under DeePMD-kit's names."""

import errno
import fcntl
import logging
import math
import os
import re
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from glob import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dptrain.config.input import Input
from dptrain.config.training import TrainingConfig, of_the_average
from dptrain.errors import UserError
from dptrain.files import drop_partial, replacing, set_aside
from dptrain.formats.any_model import POINTER
from dptrain.formats.checkpoint import Checkpoint, DamagedCheckpointError, read_checkpoint, write_checkpoint
from dptrain.train.early_stopping import AVERAGE, kinds_of
from dptrain.train.optim import averaged

log = logging.getLogger(__name__)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """The system holds the lock for this process alone, and drops it however the process ends."""
    folder = path.parent.resolve()
    while True:
        with path.open("a+", encoding="utf-8", errors="replace") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    file.seek(0)
                    raise UserError(
                        f"Another job ({file.read(200) or 'just starting'}) is training in {folder}. "
                        "Wait for it to end, or train in another folder."
                    ) from None
                log.warning(f"The file system of {folder} has no locks, so run one job at a time there.")
            # The last holder may have removed the file between our opening and locking it.
            if not path.exists() or not os.path.samestat(path.stat(), os.fstat(file.fileno())):
                continue
            try:
                file.truncate(0)
                os.write(file.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())
                yield
            finally:
                path.unlink(missing_ok=True)
            return


def named_by(pointer: Path) -> Path | None:
    """Return the path that a file such as `checkpoint` holds, or None if there is no such file."""
    return Path(pointer.read_text(encoding="utf-8", errors="replace").strip()) if pointer.is_file() else None


class CheckpointStore:
    """`NAME-STEP.pt` for each step kept, a link `NAME.pt` to the newest, and the file `checkpoint`.

    Attributes:
        interim: The steps that were saved because of the time or a stop. They take no place among the
            `max_ckpt_keep` others, and go once there are two later checkpoints.
    """

    def __init__(self, config: TrainingConfig, *, of_average: bool = False) -> None:
        """The store `of_average` has other names, and leaves the file `checkpoint` alone."""
        self._config, self._of_average = config, of_average
        start = of_the_average(config.save_ckpt) if of_average else Path(config.save_ckpt)
        self.link, self._name = Path(f"{start}.pt"), start.name
        self._folder = self.link.parent if config.save_dir is None else Path(config.save_dir)
        self._damaged: list[Path] = []
        self.interim: list[int] = []

    def saved(self) -> dict[int, Path]:
        """The numbered checkpoints, by rising step, less those that were found damaged."""
        pattern = re.compile(re.escape(self._name) + r"-([0-9]+)\.pt")
        matches = ((pattern.fullmatch(path.name), path) for path in self._folder.glob("*.pt"))
        return dict(
            sorted((int(match[1]), path) for match, path in matches if match and path not in self._damaged)
        )

    def describe_last(self) -> str:
        saved = list(self.saved().values())
        return f"The last good checkpoint is {saved[-1]}." if saved else "No checkpoint has been saved."

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make sure that checkpoints can be saved, and that no other job does so meanwhile."""
        with ExitStack() as stack:
            try:
                pointer, own = Path(POINTER).resolve(), self._folder.resolve()
                if pointer in (own, *own.parents) or pointer.is_dir():
                    raise OSError(f"the name {POINTER} is needed for a file")
                stack.enter_context(locked(Path(".dptrain.lock")))
                for folder in {self._folder.resolve(), self.link.parent.resolve()}:
                    folder.mkdir(parents=True, exist_ok=True)
                    # A folder of checkpoints may serve several runs, under different names.
                    stack.enter_context(locked(folder / f".dptrain-{self._name}.lock"))
                    with TemporaryDirectory(dir=folder) as scratch:
                        Path(scratch, "link").symlink_to("target")
                    for name in (self._name, of_the_average(self._name).name):
                        drop_partial(folder, re.escape(name) + r"(-[0-9]+)?\.pt")
                drop_partial(Path(), POINTER)
            except OSError as error:
                raise UserError(
                    f"Checkpoints cannot be saved in {self._folder}: {error}. "
                    "Change training.save_ckpt or save_dir."
                ) from error
            yield

    def newest(self) -> tuple[Path, Checkpoint] | None:
        """The sound checkpoint with the highest step."""
        found = []
        # The link may have been copied, and so become a file, or may lead into an earlier `save_dir`.
        saved = self.saved().values()
        apart = self.link.exists() and not (self.link.is_symlink() and any(map(self.link.samefile, saved)))
        for candidates in (reversed(saved), [self.link] * apart):
            for path in candidates:
                try:
                    found.append((path, read_checkpoint(path)))
                    break
                except DamagedCheckpointError as error:
                    log.warning(error)
                    self._damaged.append(path)
        if self._damaged and not found:
            raise UserError("No checkpoint of this run is sound. Move them away to start afresh.")
        return max(found, key=lambda each: each[1].steps, default=None)

    def was_last(self) -> bool:
        """Whether no run of another name has saved in this folder since this one did."""
        if (named := named_by(Path(POINTER))) is None:
            return True
        # Runs may differ in their folders alone. After a change of `save_dir`, the link leads to the old one.
        is_elsewhere = named.parent.resolve() not in (self._folder.resolve(), self.link.resolve().parent)
        return named.name.rpartition("-")[0] == self._name and not (is_elsewhere and named.exists())

    def resume(self, path: Path, interim: list[int]) -> None:
        """Go on from `path`, the newest. A job may have been killed before it pointed to that."""
        for each in self._damaged:
            set_aside(kept := Path(f"{each}.damaged"))
            each.rename(kept)
            log.info(f"{each} is kept as {kept}.")
        self._damaged, self.interim = [], interim
        if not self.was_last():
            set_aside(Path(POINTER))
        if path != self.link:
            self._point_to(path)

    def save(self, checkpoint: Checkpoint, n_steps: int) -> None:
        step = checkpoint.steps
        if step % self._config.save_freq and step < n_steps and step not in self.interim:
            self.interim.append(step)
        if checkpoint.run:
            checkpoint.run["interim"] = self.interim
        path = self._path_of(step)
        write_checkpoint(path, checkpoint)
        self._point_to(path)

        keep, ratio = self._config.max_ckpt_keep, self._config.ckpt_keep_ratio
        if self._of_average and self._config.ema_ckpt_keep is not None:
            keep = self._config.ema_ckpt_keep
        elif ratio is not None:
            keep = max(1, math.ceil(ratio * math.ceil(n_steps / self._config.save_freq)))
        saved = self.saved()
        regular = [each for each in saved if each not in self.interim]
        kept = {*regular[-max(keep, 0) :], *list(saved)[-1 if keep == 1 else -2 :]}
        for old in saved.keys() - kept:
            saved[old].unlink()
        self.interim = [each for each in self.interim if each in kept]

    def restore(self, checkpoint: Checkpoint) -> Path:
        """Return the file of an earlier state, which is written if it is not among those kept."""
        path = self._path_of(checkpoint.steps)
        if not path.exists():
            write_checkpoint(path, checkpoint)
        return path

    def _path_of(self, step: int) -> Path:
        return self._folder / f"{self._name}-{step}.pt"

    def _point_to(self, path: Path) -> None:
        with replacing(self.link) as scratch:
            scratch.symlink_to(os.path.relpath(path.resolve(), self.link.parent.resolve()))
        if not self._of_average:
            with replacing(Path(POINTER)) as scratch:
                scratch.write_text(str(path), encoding="utf-8")


class BestFiles:
    """`NAME-STEP.t-RANK.pt` and a link `NAME.pt`.

    The name is `best.ckpt` or `best_ema.ckpt`. A run with a `save_ckpt` of its own, which may share a
    folder with another, has that in place of `ckpt`.
    """

    def __init__(self, config: Input, kind: str) -> None:
        own = Path(config.training.save_ckpt)
        self.name = f"best{'_ema' * (kind == AVERAGE)}.{'ckpt' if own.name == 'model.ckpt' else own.name}"
        self.link = own.with_name(f"{self.name}.pt")
        self.folder = Path(config.validating.save_best_dir or own.parent)

    def files(self, step: int | None = None) -> list[Path]:
        return sorted(self.folder.glob(f"{escape(self.name)}-{step or '[0-9]*'}.t-*.pt"))

    def files_after(self, step: int) -> list[Path]:
        start = len(self.name) + 1
        return [path for path in self.files() if int(path.name[start:].partition(".")[0]) > step]

    def drop_partial(self) -> None:
        drop_partial(self.folder, re.escape(self.name) + r"(-[0-9]+\.t-[0-9]+)?\.pt")

    def update(self, standing: Mapping[str, Any], step: int, content: Callable[[], Checkpoint]) -> None:
        """Bring the files into line with the `standing` at `step`. Doing so again changes nothing."""
        kept = []
        for rank, (_, ranked) in enumerate(standing["ranked"], 1):
            path = self.folder / f"{self.name}-{ranked}.t-{rank}.pt"
            if ranked == step and not self.files(step):
                write_checkpoint(path, content())
            kept += [each.replace(path) for each in self.files(ranked)[:1]]
        if kept:
            if not self.link.is_symlink():
                set_aside(self.link)
            with replacing(self.link) as scratch:
                scratch.symlink_to(os.path.relpath(kept[0].resolve(), self.link.parent.resolve()))
        for dropped in standing["dropped"]:
            for path in self.files(dropped):
                path.unlink()


class CheckpointManager:
    """The ordinary checkpoint is the record, and comes first. All else can be made again from it."""

    def __init__(self, config: Input) -> None:
        self.store, self._options = CheckpointStore(config.training), config.training
        self._averages = CheckpointStore(config.training, of_average=True)
        kinds = kinds_of(config.validating) if config.validating.save_best else []
        self._best = {kind: BestFiles(config, kind) for kind in kinds}

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make sure that the files can be saved, and that no other job does so meanwhile."""
        with self.store.claimed(), ExitStack() as stack:
            for best in self._best.values():
                best.folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(best.folder / f".dptrain-{best.name}.lock"))
                best.drop_partial()
            yield

    def refuse_foreign(self, own: Checkpoint | None) -> None:
        """`own` is the newest checkpoint of this folder, if the job goes on from it."""
        judged = own is not None and own.run["judge"].get("step")
        found = [] if judged else [path for best in self._best.values() for path in best.files()]
        if own is None and self._options.enable_ema:
            found += self._averages.saved().values()
        if found:
            raise UserError(
                f"{found[-1]} belongs to an earlier run, and could be overwritten. Move such files away, "
                "choose another training.save_ckpt, or train in another folder."
            )

    def save(self, checkpoint: Checkpoint, n_steps: int) -> None:
        self.store.save(checkpoint, n_steps)
        self._follow_up(checkpoint, n_steps)

    def resume(self, path: Path, checkpoint: Checkpoint, n_steps: int) -> None:
        """Go on from the newest checkpoint. The job that saved it may have been killed before the rest."""
        self.store.resume(path, checkpoint.run["interim"])
        self._follow_up(checkpoint, n_steps)

    def go_back(self, checkpoint: Checkpoint, n_steps: int) -> None:
        """Make an earlier state the newest. The files of later steps are kept as `NAME.diverged`."""
        path = self.store.restore(checkpoint)
        later = [
            best_path for best in self._best.values() for best_path in best.files_after(checkpoint.steps)
        ]
        for store in (self._averages, self.store):
            later += [saved for step, saved in store.saved().items() if step > checkpoint.steps]
        for old in later:
            set_aside(kept := Path(f"{old}.diverged"))
            old.rename(kept)
        if later:
            log.info(f"The checkpoints after step {checkpoint.steps} are kept as NAME.diverged.")
        self.resume(path, checkpoint, n_steps)
        for best in self._best.values():
            if not best.link.exists():
                best.link.unlink(missing_ok=True)

    def _follow_up(self, checkpoint: Checkpoint, n_steps: int) -> None:
        average = cache(lambda: averaged(checkpoint))
        for kind, standing in checkpoint.run["judge"].get("standings", {}).items():
            if kind in self._best:
                self._best[kind].update(
                    standing, checkpoint.steps, average if kind == AVERAGE else lambda: checkpoint
                )
        if checkpoint.run["average"] and self._options.enable_ema:
            regular, interval = self.store.saved().keys() - set(self.store.interim), self._options.save_freq
            self._averages.interim = [
                step for step in self._averages.saved() if step % interval and step not in regular
            ]
            self._averages.save(average(), n_steps)

    def describe(self) -> str:
        """Where the models are, other than the last."""
        links = {"Its moving average": self._averages.link} if self._options.enable_ema else {}
        links |= {f"The best{' average' * (kind == AVERAGE)}": best.link for kind, best in self._best.items()}
        return "".join(f" {name} is {link}." for name, link in links.items() if link.exists())
