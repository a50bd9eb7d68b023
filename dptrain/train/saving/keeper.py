"""Writing all the files of a saved step, in an order that a kill cannot spoil."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from dptrain.config.input import Input
from dptrain.errors import UserError
from dptrain.files import set_aside
from dptrain.formats.checkpoint import Checkpoint
from dptrain.train.judge import AVERAGE, kinds_of
from dptrain.train.saving.best import BestFiles
from dptrain.train.saving.lock import locked
from dptrain.train.saving.store import CheckpointStore
from dptrain.train.step.moving_average import averaged

log = logging.getLogger(__name__)


class Keeper:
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
