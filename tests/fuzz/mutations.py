"""Mutations of bytes, of text, of trees of plain data, of arrays and of HDF5 files."""

import copy
import re

import h5py
import numpy as np

NUMBERS = [0, -1, 1, 2, 3, 0.5, 1e-300, 4000, 10**5, 10**9, 2**63 - 1, -(2**63), 1e300, np.nan, np.inf]
VALUES = [*NUMBERS, None, True, False, "", "auto", "auto:1e99", "O", "\0", "é" * 5000, [], {}, [[]], {"a": 1}]
WORDS = [*map(str, NUMBERS), "1,5", "1_0", "1.0D+00", "****", "T", "0x" + "f" * 5000, "9" * 5000, "010"]
WORDS += [*"\"'[]{}=:#,\\\0\xa0\ufeff\r\n\t", "", "O", "é" * 5000, "[" * 3000]


def of_bytes(rng, content):
    content = bytearray(content)
    # Headers come first, and the zeros that pad binary files mean nothing.
    filled = np.flatnonzero(np.frombuffer(bytes(content), np.uint8))
    for _ in range(rng.choice([1, 1, 1, 3])):
        at = int(rng.choice(filled[: rng.choice([130, None, None])])) + rng.choice([0, 0, 1, 3])
        at = min(at, len(content) - 1)
        length = rng.choice([1, 2, 8, 64])
        match rng.randrange(9) if content else None:
            case 0 | 1 | 2:
                content[at] ^= 1 << rng.randrange(8)
            case 3:
                content[at : at + length] = rng.choice([b"\0", b"\xff"]) * length
            case 4:
                content[at : at + length] = rng.randbytes(length)
            case 5:
                del content[at:]
            case 6:
                del content[at : at + length]
            case 7:
                content[at:at] = content[at : at + length]
            case 8:
                content *= 2
    return bytes(content)


def of_text(rng, text, words=()):
    """Drop, repeat, swap or replace a line or a word."""
    if rng.random() < 0.2:
        return of_bytes(rng, text.encode())
    parts = text.splitlines(keepends=True) if rng.random() < 0.3 else re.split(r'([\s=:"]+)', text)
    at, other = (rng.randrange(len(parts[: rng.choice([70, None])])) for _ in "ab")
    word = rng.choice(rng.choice([WORDS, words or WORDS]))
    match rng.randrange(6):
        case 0:
            del parts[at]
        case 1:
            parts.insert(at, parts[at])
        case 2:
            parts[at], parts[other] = parts[other], parts[at]
        case 3:
            parts.insert(at, word)
        case _:
            parts[at] = word
    return "".join(parts).encode()


def paths(tree, path=()):
    if not isinstance(tree, dict | list):
        return
    keys = tree.keys() if isinstance(tree, dict) else range(len(tree))
    for key in keys:
        yield (*path, key)
        yield from paths(tree[key], (*path, key))


def at_path(tree, path):
    for key in path:
        tree = tree[key]
    return tree


def of_tree(rng, tree):
    """Change one entry in place, and return its path."""
    every = list(paths(tree))
    depth = rng.choice([3, 4, 99])
    path = rng.choice([path for path in every if len(path) <= depth])
    parent = at_path(tree, path[:-1])
    key = path[-1]
    match rng.randrange(9):
        case 0:
            del parent[key]
        case 1 if isinstance(parent, list):
            parent[key:key] = [parent[key]] * rng.choice([1, 1, 300])
        case 2:
            parent[key] = copy.deepcopy(at_path(tree, rng.choice(every)))
        case 3:
            for _ in range(rng.choice([1, 1, 40, 200])):
                parent[key] = [parent[key]]
        case 4 | 5 | 6 if isinstance(parent[key], bool):
            parent[key] = not parent[key]
        case 4 | 5 | 6 if isinstance(parent[key], int | float):
            parent[key] = rng.choice(NUMBERS)
        case _:
            parent[key] = copy.deepcopy(rng.choice(VALUES))
    return path


def of_array(rng, array):
    def with_value():
        changed = array.astype(float if rng.random() < 0.5 else array.dtype)
        changed.flat[rng.randrange(array.size)] = np.array(rng.choice(NUMBERS)).astype(changed.dtype)
        return changed

    rows = np.atleast_1d(array)
    changes = [
        *(lambda: rows[1:], lambda: rows[..., 1:], lambda: rows[:0], lambda: np.concatenate([rows, rows])),
        *(array.ravel, lambda: array.T, lambda: np.asfortranarray(array), lambda: array[..., None]),
        *(lambda: rows[::-1], lambda: np.array(rows.flat[0])),
    ]
    if array.dtype.kind in "fiu":
        dtypes = ["f2", "f4", ">f8", "g", "i1", "u8", "?", "S8"]
        changes += [lambda: array.astype(rng.choice(dtypes)), with_value] * 4 + [lambda: array + 1j]
    with np.errstate(all="ignore"):
        return rng.choice(changes)()


def of_hdf5(rng, path):
    """Change one dataset. Return its name, and whether the file no longer holds values for it."""
    with h5py.File(path, "r+") as file:
        names = []
        file.visit(names.append)
        name = rng.choice([name for name in names if isinstance(file[name], h5py.Dataset)])
        array = np.asarray(file[name][()])
        del file[name]
        other = path.with_name("other.bin")
        with h5py.File(other, "w") as outside:
            outside["x"] = array
        rows = np.atleast_1d(array)
        match kind := rng.randrange(20):
            case 0:
                file[name] = h5py.ExternalLink(str(other), "x")
            case 1:
                file[name] = h5py.SoftLink(rng.choice([f"/{name}", "/nowhere", "/"]))
            case 2:
                layout = h5py.VirtualLayout(rows.shape, rows.dtype)
                layout[...] = h5py.VirtualSource(str(other), "x", rows.shape)
                file.create_virtual_dataset(name, layout)
            case 3:
                file.create_dataset(name, rows.shape, rows.dtype, external=[(str(other), 0, rows.nbytes)])
            case 4:
                file.create_dataset(name, array.shape, array.dtype)
            case 5 | 6:  # a writer that stopped, after it had declared the whole or far more
                shape = (rng.choice([max(2, len(rows)), 10**10]), *rows.shape[1:])
                file.create_dataset(name, shape, rows.dtype, chunks=(1, *rows.shape[1:]))[0] = rows[0]
            case 7:
                file[name] = file["/"]
            case 8:
                file[name] = rng.choice([h5py.Empty("f8"), np.dtype("f8"), "text"])
            case 9:
                pass
            case 10 | 11 if array.ndim:
                file.create_dataset(name, data=array, compression="gzip", shuffle=True)
            case _:
                file[name] = of_array(rng, array)
    return name, kind < 7
