"""Sending the many tensors of a batch to a GPU in one copy."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Inductor copies an input that is not aligned to 16 bytes, and a GPU reads whole lines of this many.
_ALIGNMENT = 128


class _Place(NamedTuple):
    """Where a buffer of bytes holds one tensor."""

    start: int
    stop: int
    dtype: torch.dtype
    shape: torch.Size


class Parcel(NamedTuple):
    """Some tensors as one buffer of bytes.

    Attributes:
        buffer: In pinned memory, from which a device copies without holding up the host.
        places: Equal for two parcels exactly if their tensors have the same types and sizes.
    """

    buffer: Tensor
    places: tuple[_Place, ...]

    @classmethod
    def pack(cls, tensors: Sequence[Tensor], device: torch.device) -> "Parcel":
        """Copy tensors of the host into a buffer that is bound for `device`."""
        places = []
        start = 0
        for tensor in tensors:
            places.append(_Place(start, start + tensor.nbytes, tensor.dtype, tensor.shape))
            start += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        # A loader's thread starts out on the first GPU, where pinning would make each rank take memory.
        with torch.cuda.device(device):
            buffer = torch.empty(start, dtype=torch.uint8, pin_memory=True)
        # Through NumPy, whose copies are lighter and start no team of threads.
        content = buffer.numpy()
        for tensor, place in zip(tensors, places, strict=True):
            array = tensor.numpy()
            content[place.start : place.stop].view(array.dtype).reshape(array.shape)[...] = array
        return cls(buffer, tuple(places))

    def unpack(self, buffer: Tensor) -> list[Tensor]:
        """Return the tensors as views of `buffer`, which is a copy of the parcel's own."""
        return [buffer[start:stop].view(dtype).view(shape) for start, stop, dtype, shape in self.places]
