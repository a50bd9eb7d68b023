"""A run's checkpoints on disk, under DeePMD-kit's names: the numbered ones, their averages and the best."""

import errno
import fcntl
import logging
import math
import os
import re
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from glob import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from dptrain.config.input import Input
from dptrain.config.training import TrainingConfig, ema_path
from dptrain.errors import UserError
from dptrain.files import drop_partial, replacing, set_aside
from dptrain.formats.any_model import POINTER
from dptrain.formats.checkpoint import Checkpoint, DamagedCheckpointError, read_checkpoint, write_checkpoint
from dptrain.model.sharing import linked_models, trained_weights
from dptrain.train.early_stopping import AVERAGE, Ranking, validated_kinds

log = logging.getLogger(__name__)


class SavedCheckpoint(NamedTuple):
    """A checkpoint and the file that it was read from."""

    path: Path
    checkpoint: Checkpoint


class CheckpointManager:
    """Keeps all the checkpoints of a run in line with its state. Only the main rank writes through it.

    The ordinary checkpoint is the record, and is written first. All other files can be made again from it.

    Attributes:
        store: The ordinary checkpoints.
    """

    def __init__(self, config: Input) -> None:
        self.store = CheckpointStore(config.training)
        self._options = config.training
        self._averages = CheckpointStore(config.training, of_average=True)
        kinds = validated_kinds(config.validating) if config.validating.save_best else []
        self._best = {kind: BestFiles(config, kind) for kind in kinds}

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make sure that the files can be saved, and that no other job does so meanwhile."""
        with self.store.claimed(), ExitStack() as locks:
            for best in self._best.values():
                best.folder.mkdir(parents=True, exist_ok=True)
                locks.enter_context(locked(best.folder / f".dptrain-{best.name}.lock"))
                best.drop_partial()
            yield

    def refuse_foreign(self, own: Checkpoint | None) -> None:
        """Refuse to overwrite the best checkpoints or the averages of another run.

        Args:
            own: The newest checkpoint of this folder, if the job goes on from it.
        """
        has_validated = own is not None and own.state["judge"]["step"] > 0
        foreign = [] if has_validated else [path for best in self._best.values() for path in best.files()]
        if own is None and self._options.enable_ema:
            foreign += self._averages.saved().values()
        if foreign:
            raise UserError(
                f"{foreign[-1]} belongs to an earlier run, and could be overwritten. Move such files away, "
                "choose another training.save_ckpt, or train in another folder."
            )

    def saved_last(self) -> bool:
        """Tell whether no run of another name has saved in this folder since this one did."""
        return self.store.saved_last()

    def save(self, checkpoint: Checkpoint, n_steps: int) -> None:
        """Write the checkpoint of a run of `n_steps` steps, and all that follows from it."""
        self.store.save(checkpoint, n_steps)
        self._update_other_files(checkpoint, n_steps)

    def resume(self, path: Path, checkpoint: Checkpoint, n_steps: int) -> None:
        """Go on from the newest checkpoint. The job that saved it may have been killed before the rest."""
        self.store.load_state_dict(checkpoint.state["interim"])
        self.store.resume(path)
        self._update_other_files(checkpoint, n_steps)

    def go_back(self, checkpoint: Checkpoint, n_steps: int) -> None:
        """Make an earlier state the newest. The files of later steps are kept as `NAME.diverged`."""
        path = self.store.write_if_missing(checkpoint)
        later = [file for best in self._best.values() for file in best.files_after(checkpoint.steps)]
        for store in (self._averages, self.store):
            later += [file for step, file in store.saved().items() if step > checkpoint.steps]
        for file in later:
            _keep_as(file, "diverged")
        if later:
            log.info(f"The checkpoints after step {checkpoint.steps} are kept as NAME.diverged.")
        self.resume(path, checkpoint, n_steps)
        for best in self._best.values():
            if not best.link.exists():  # it may lead to a file that has just been renamed
                best.link.unlink(missing_ok=True)

    def describe_last(self) -> str:
        """Return a sentence that says where the newest checkpoint is."""
        saved = list(self.store.saved().values())
        return f"The last good checkpoint is {saved[-1]}." if saved else "No checkpoint has been saved."

    def describe_others(self) -> str:
        """Return sentences, each after a space, that say where the average and the best models are."""
        links = {"Its moving average": self._averages.link} if self._options.enable_ema else {}
        for kind, best in self._best.items():
            links["The best average" if kind == AVERAGE else "The best"] = best.link
        return "".join(f" {name} is {link}." for name, link in links.items() if link.exists())

    def _update_other_files(self, checkpoint: Checkpoint, n_steps: int) -> None:
        average = cache(lambda: averaged(checkpoint))
        for kind, stored in checkpoint.state["judge"]["standings"].items():
            if kind in self._best:
                content = average if kind == AVERAGE else lambda: checkpoint
                self._best[kind].update(Ranking.from_stored(stored), checkpoint.steps, content)
        if checkpoint.state["average"] and self._options.enable_ema:
            # The averages hold no run, so which of them are interim follows from the ordinary checkpoints.
            regular = self.store.saved().keys() - set(self.store.state_dict())
            off_schedule = [step for step in self._averages.saved() if step % self._options.save_freq]
            self._averages.load_state_dict([step for step in off_schedule if step not in regular])
            self._averages.save(average(), n_steps)


def averaged(checkpoint: Checkpoint) -> Checkpoint:
    """Return the models of a checkpoint with their average weights, and without the state of the run."""
    configs = {name: model.config for name, model in checkpoint.models.items()}
    models = linked_models(configs, checkpoint.links)
    for name, model in checkpoint.models.items():
        models[name].load_state_dict(model.state_dict())
    for name, weight in trained_weights(models).items():
        weight.detach().copy_(checkpoint.state["average"][name])
    branches = {name: replace(stored, model=models[name]) for name, stored in checkpoint.branches.items()}
    return Checkpoint(branches, links=checkpoint.links)


class CheckpointStore:
    """Keeps `NAME-STEP.pt` for some steps, a link `NAME.pt` to the newest, and the file `checkpoint`.

    Its state is the list of interim steps, which were saved only because of the time or a stop. They take no
    place among the `max_ckpt_keep` others, and go once there are two later checkpoints.
    """

    def __init__(self, config: TrainingConfig, *, of_average: bool = False) -> None:
        """Make a store. The one `of_average` has other names, and leaves the file `checkpoint` alone."""
        prefix = ema_path(config.save_ckpt) if of_average else Path(config.save_ckpt)
        self.link = Path(f"{prefix}.pt")
        self._config = config
        self._of_average = of_average
        self._name = prefix.name
        self._folder = self.link.parent if config.save_dir is None else Path(config.save_dir)
        self._damaged: list[Path] = []
        self._interim: list[int] = []

    def saved(self) -> dict[int, Path]:
        """Return the numbered checkpoints by rising step, less those that were found damaged."""
        pattern = re.compile(re.escape(self._name) + r"-([0-9]+)\.pt")
        found = []
        for path in self._folder.glob("*.pt"):
            if (match := pattern.fullmatch(path.name)) and path not in self._damaged:
                found.append((int(match[1]), path))
        return dict(sorted(found))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make sure that checkpoints can be saved, and that no other job does so meanwhile."""
        with ExitStack() as locks:
            try:
                pointer = Path(POINTER).resolve()
                own_folder = self._folder.resolve()
                if pointer in (own_folder, *own_folder.parents) or pointer.is_dir():
                    raise OSError(f"the name {POINTER} is needed for a file")
                locks.enter_context(locked(Path(".dptrain.lock")))
                for folder in {own_folder, self.link.parent.resolve()}:
                    folder.mkdir(parents=True, exist_ok=True)
                    # A folder of checkpoints may serve several runs, under different names.
                    locks.enter_context(locked(folder / f".dptrain-{self._name}.lock"))
                    with TemporaryDirectory(dir=folder) as scratch:  # some file systems have no links
                        Path(scratch, "link").symlink_to("target")
                    for name in (self._name, ema_path(self._name).name):
                        drop_partial(folder, re.escape(name) + r"(-[0-9]+)?\.pt")
                drop_partial(Path(), POINTER)
            except OSError as error:
                raise UserError(
                    f"Checkpoints cannot be saved in {self._folder}: {error}. "
                    "Change training.save_ckpt or save_dir."
                ) from error
            yield

    def newest(self) -> SavedCheckpoint | None:
        """Read the sound checkpoint with the highest step."""
        numbered = list(self.saved().values())
        candidates = [self._first_sound(reversed(numbered))]
        # The link may have been copied, and so become a file, or may lead into an earlier `save_dir`.
        if self.link.exists() and not (self.link.is_symlink() and any(map(self.link.samefile, numbered))):
            candidates.append(self._first_sound([self.link]))
        found = [candidate for candidate in candidates if candidate is not None]
        if self._damaged and not found:
            raise UserError("No checkpoint of this run is sound. Move them away to start afresh.")
        return max(found, key=lambda saved: saved.checkpoint.steps, default=None)

    def saved_last(self) -> bool:
        """Tell whether no run of another name has saved in this folder since this one did."""
        if (named := named_by(Path(POINTER))) is None:
            return True
        # Runs may differ in their folders alone. After a change of `save_dir`, the link leads to the old one.
        is_elsewhere = named.parent.resolve() not in (self._folder.resolve(), self.link.resolve().parent)
        return named.name.rpartition("-")[0] == self._name and not (is_elsewhere and named.exists())

    def resume(self, path: Path) -> None:
        """Go on from `path`, the newest. A job may have been killed before it pointed to that."""
        for damaged in self._damaged:
            kept = _keep_as(damaged, "damaged")
            log.info(f"{damaged} is kept as {kept}.")
        self._damaged = []
        if not self.saved_last():
            set_aside(Path(POINTER))
        if path != self.link:
            self._point_to(path)

    def save(self, checkpoint: Checkpoint, n_steps: int) -> None:
        """Write a checkpoint of a run of `n_steps` steps, and delete the older ones that are not kept."""
        step = checkpoint.steps
        is_regular = step % self._config.save_freq == 0 or step >= n_steps
        if not is_regular and step not in self._interim:
            self._interim.append(step)
        if checkpoint.run:
            checkpoint.run["interim"] = self.state_dict()
        path = self._path_of(step)
        write_checkpoint(path, checkpoint)
        self._point_to(path)
        self._delete_old(self._n_to_keep(n_steps))

    def write_if_missing(self, checkpoint: Checkpoint) -> Path:
        """Return the file of an earlier state, which is written if it is not among those kept."""
        path = self._path_of(checkpoint.steps)
        if not path.exists():
            write_checkpoint(path, checkpoint)
        return path

    def state_dict(self) -> list[int]:
        return self._interim

    def load_state_dict(self, interim: list[int]) -> None:
        self._interim = interim

    def _first_sound(self, paths: Iterable[Path]) -> SavedCheckpoint | None:
        for path in paths:
            try:
                return SavedCheckpoint(path, read_checkpoint(path))
            except DamagedCheckpointError as error:
                log.warning(error)
                self._damaged.append(path)
        return None

    def _n_to_keep(self, n_steps: int) -> int:
        config = self._config
        if self._of_average and config.ema_ckpt_keep is not None:
            return config.ema_ckpt_keep
        if config.ckpt_keep_ratio is not None:
            return max(1, math.ceil(config.ckpt_keep_ratio * math.ceil(n_steps / config.save_freq)))
        return config.max_ckpt_keep

    def _delete_old(self, n_to_keep: int) -> None:
        """Delete all but the last `n_to_keep` regular checkpoints and the last one or two of any kind.

        A number that is not positive keeps all the regular ones.
        """
        saved = self.saved()
        regular = [step for step in saved if step not in self._interim]
        kept = set(regular[-n_to_keep:] if n_to_keep > 0 else regular)
        n_newest = 1 if n_to_keep == 1 else 2
        kept.update(list(saved)[-n_newest:])
        for step in saved.keys() - kept:
            saved[step].unlink()
        self._interim = [step for step in self._interim if step in kept]

    def _path_of(self, step: int) -> Path:
        return self._folder / f"{self._name}-{step}.pt"

    def _point_to(self, path: Path) -> None:
        _link(self.link, path)
        if not self._of_average:
            with replacing(Path(POINTER)) as scratch:
                scratch.write_text(str(path), encoding="utf-8")


class BestFiles:
    """Keeps the best checkpoints of one kind of weights as `NAME-STEP.t-RANK.pt`, and a link `NAME.pt`.

    The name is `best.ckpt` or `best_ema.ckpt`. A run with a `save_ckpt` of its own, which may share a
    folder with another, has that in place of `ckpt`.
    """

    def __init__(self, config: Input, kind: str) -> None:
        save_ckpt = Path(config.training.save_ckpt)
        stem = "best_ema" if kind == AVERAGE else "best"
        ending = "ckpt" if save_ckpt.name == "model.ckpt" else save_ckpt.name
        self.name = f"{stem}.{ending}"
        self.link = save_ckpt.with_name(f"{self.name}.pt")
        self.folder = Path(config.validating.save_best_dir or save_ckpt.parent)

    def files(self, step: int | None = None) -> list[Path]:
        """Return the files of one step, or of all."""
        return sorted(self.folder.glob(f"{escape(self.name)}-{step or '[0-9]*'}.t-*.pt"))

    def files_after(self, step: int) -> list[Path]:
        return [path for path in self.files() if self._step_of(path) > step]

    def drop_partial(self) -> None:
        """Delete what a killed job has left half written."""
        drop_partial(self.folder, re.escape(self.name) + r"(-[0-9]+\.t-[0-9]+)?\.pt")

    def update(self, ranking: Ranking, step: int, content: Callable[[], Checkpoint]) -> None:
        """Bring the files into line with the ranking at `step`. Doing so again changes nothing.

        Args:
            content: Gives the checkpoint of that step, if it has to be written.
        """
        kept = []
        for rank, score in enumerate(ranking.ranked, 1):
            path = self.folder / f"{self.name}-{score.step}.t-{rank}.pt"
            if score.step == step and not self.files(step):
                write_checkpoint(path, content())
            if existing := self.files(score.step):
                kept.append(existing[0].replace(path))
        if kept:
            if not self.link.is_symlink():
                set_aside(self.link)
            _link(self.link, kept[0])
        for dropped in ranking.dropped:
            for path in self.files(dropped):
                path.unlink()

    def _step_of(self, path: Path) -> int:
        return int(path.name.removeprefix(f"{self.name}-").partition(".")[0])


def named_by(pointer: Path) -> Path | None:
    """Return the path that a file such as `checkpoint` holds, or None if there is no such file."""
    return Path(pointer.read_text(encoding="utf-8", errors="replace").strip()) if pointer.is_file() else None


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a lock file, or refuse if another job does. The system drops the lock however the process ends."""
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


def _link(link: Path, target: Path) -> None:
    """Make or replace a link in one step. It is relative, so that the folder can be moved."""
    with replacing(link) as scratch:
        scratch.symlink_to(os.path.relpath(target.resolve(), link.parent.resolve()))


def _keep_as(path: Path, suffix: str) -> Path:
    """Rename a file to `NAME.suffix`, without overwriting an earlier one of that name."""
    kept = Path(f"{path}.{suffix}")
    set_aside(kept)
    return path.rename(kept)
