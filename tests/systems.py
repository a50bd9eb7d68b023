"""Write small `deepmd/npy` systems for tests."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike


def write_system(
    path: Path | str,
    *,
    atype: ArrayLike,
    coord: ArrayLike,
    box: ArrayLike | None = None,
    type_map: Sequence[str] | None = None,
    set_name: str = "set.000",
    **label_arrays: ArrayLike,
) -> Path:
    """Write one set of a system and return the system's folder.

    Every array has a leading frame axis, except that one (3, 3) `box` serves all frames. Without
    a box the system is not periodic. Call again with another `set_name` to add a set.
    """
    path = Path(path)
    (path / set_name).mkdir(parents=True, exist_ok=True)
    np.savetxt(path / "type.raw", np.asarray(atype), fmt="%d")
    if type_map is not None:
        (path / "type_map.raw").write_text("\n".join(type_map) + "\n")
    n_frames = len(np.asarray(coord))
    arrays = {"coord": coord, **label_arrays}
    if box is None:
        (path / "nopbc").touch()
    else:
        arrays["box"] = np.broadcast_to(np.reshape(box, (-1, 9)), (n_frames, 9))
    for name, values in arrays.items():
        rows = np.asarray(values)
        np.save(path / set_name / f"{name}.npy", rows.reshape(len(rows), -1) if rows.ndim > 1 else rows)
    return path
