"""The checkpoints with the least validation error, which the pruning of the others never touches."""

import os
import re
from collections.abc import Callable, Mapping
from glob import escape
from pathlib import Path
from typing import Any

from dptrain.config.input import Input
from dptrain.files import drop_partial, replacing, set_aside
from dptrain.formats.checkpoint import Checkpoint, write_checkpoint
from dptrain.train.judge import AVERAGE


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
