"""Sending the many tensors of a batch to a GPU in one copy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Inductor copies an input that is not aligned to 16 bytes, and a GPU reads whole lines of this many.
_ALIGNMENT = 128


class Place(NamedTuple):
    """Where a buffer of bytes holds one tensor. `dtype` has the same name in torch and in NumPy."""

    start: int
    stop: int
    dtype: str
    shape: tuple[int, ...]


class Parcel(NamedTuple):
    """Some tensors as one buffer of bytes.

    Attributes:
        buffer: For a GPU it is in pinned memory, from which the device copies without holding up the host.
        places: Equal for two parcels exactly if their tensors have the same types and sizes.
    """

    buffer: Tensor
    places: tuple[Place, ...]

    @classmethod
    def empty(cls, places: tuple[Place, ...], device: torch.device) -> "Parcel":
        """Make a parcel that is bound for `device`, and has yet to be filled."""
        return cls(torch.empty(places[-1].stop, dtype=torch.uint8, pin_memory=device.type == "cuda"), places)

    @classmethod
    def pack(cls, tensors: Sequence[Tensor], device: torch.device) -> "Parcel":
        """Copy tensors of the host into a buffer that is bound for `device`."""
        # Through NumPy, whose copies are lighter and start no team of threads.
        arrays = [tensor.numpy() for tensor in tensors]
        places = []
        start = 0
        for array in arrays:
            places.append(Place(start, start + array.nbytes, array.dtype.name, array.shape))
            start += array.nbytes + -array.nbytes % _ALIGNMENT
        parcel = cls.empty(tuple(places), device)
        for room, array in zip(parcel.arrays(), arrays, strict=True):
            room[...] = array
        return parcel

    def arrays(self) -> list[NDArray[Any]]:
        """Return the tensors on the host, as views of the buffer."""
        content = self.buffer.numpy()
        return [np.ndarray(place.shape, place.dtype, content, place.start) for place in self.places]

    def unpack(self, buffer: Tensor) -> list[Tensor]:
        """Return the tensors as views of `buffer`, which is a copy of the parcel's own."""
        return [
            buffer[start:stop].view(getattr(torch, dtype)).view(shape)
            for start, stop, dtype, shape in self.places
        ]
