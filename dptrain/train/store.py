"""A run's checkpoints on disk, under DeePMD-kit's names."""

import math
import os
import re
from pathlib import Path
from tempfile import TemporaryDirectory

from dptrain.config.training import TrainingConfig
from dptrain.errors import UserError
from dptrain.files import replacing
from dptrain.formats.any_model import POINTER
from dptrain.formats.checkpoint import Checkpoint, write_checkpoint


class CheckpointStore:
    """`NAME-STEP.pt` for each step kept, a link `NAME.pt` to the newest, and the file `checkpoint`."""

    def __init__(self, config: TrainingConfig) -> None:
        self._config = config
        self._link = Path(f"{config.save_ckpt}.pt")
        self._name = Path(config.save_ckpt).name
        self._folder = self._link.parent if config.save_dir is None else Path(config.save_dir)

    def saved(self) -> dict[int, Path]:
        """The numbered checkpoints, by rising step."""
        pattern = re.compile(re.escape(self._name) + r"-([0-9]+)\.pt")
        matches = ((pattern.fullmatch(path.name), path) for path in self._folder.glob("*.pt"))
        return dict(sorted((int(match[1]), path) for match, path in matches if match))

    def claim(self, restart: Path | None, step: int) -> None:
        """Stop a run that starts at `step` if it could not save, or would replace or prune another's work."""
        self._refuse_to_overwrite(restart, step)
        try:
            if (
                Path(POINTER).resolve() in (self._folder.resolve(), *self._folder.resolve().parents)
                or Path(POINTER).is_dir()
            ):
                raise OSError(f"the name {POINTER} is needed for a file")
            for folder in (self._folder, self._link.parent, Path()):
                folder.mkdir(parents=True, exist_ok=True)
                with TemporaryDirectory(dir=folder) as scratch:
                    Path(scratch, "link").symlink_to("target")
        except OSError as error:
            raise UserError(
                f"Checkpoints cannot be saved in {self._folder}: {error}. "
                "Change training.save_ckpt or save_dir."
            ) from error

    def _refuse_to_overwrite(self, restart: Path | None, step: int) -> None:
        saved = self.saved()
        own = [*saved.values(), *([self._link] if self._link.exists() else [])]
        # A link that was copied has become a checkpoint in its own right.
        allowed = own if self._link.is_symlink() or not self._link.exists() else [self._link]
        if own and (restart is None or not any(restart.samefile(path) for path in allowed)):
            raise UserError(
                f"{own[-1]} belongs to an earlier run, which this one would overwrite. "
                f"Continue that run with --restart {self._config.save_ckpt}, or train in another folder."
            )
        if later := [str(path) for number, path in saved.items() if number > step]:
            raise UserError(
                f"Restarting from {restart} at step {step} would overwrite {', '.join(later)}. "
                "Restart from the newest checkpoint, move the later ones away, or train in another folder."
            )

    def save(self, checkpoint: Checkpoint, n_steps: int) -> Path:
        path = self._folder / f"{self._name}-{checkpoint.stored.steps}.pt"
        write_checkpoint(path, checkpoint)
        with replacing(self._link) as scratch:
            scratch.symlink_to(os.path.relpath(path.resolve(), self._link.parent.resolve()))
        with replacing(Path(POINTER)) as scratch:
            scratch.write_text(str(path), encoding="utf-8")

        keep, ratio = self._config.max_ckpt_keep, self._config.ckpt_keep_ratio
        if ratio is not None:
            keep = max(1, math.ceil(ratio * math.ceil(n_steps / self._config.save_freq)))
        for old in list(self.saved().values())[:-keep] if keep > 0 else []:
            old.unlink()
        return path
