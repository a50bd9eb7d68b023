"""The rules for which descriptors, fitting nets and added terms can make one model."""

from typing import TYPE_CHECKING, Any

from dptrain.config.descriptors.hybrid import HybridConfig
from dptrain.config.fitting.linear import LinearFittingConfig
from dptrain.config.section import Problems

if TYPE_CHECKING:
    from dptrain.config.model import ModelConfig

_ENERGY_KEYS = ("bridging_method", "repulsive_core", "use_srtab", "preset_out_bias", "lone_atom_energies")
# Beyond this ratio of sw_rmax to smin_alpha, the soft minimum's derivatives would overflow.
_SHARPEST_MINIMUM = 150


def problems_between_nets(model: "ModelConfig") -> Problems:
    """Yield the reasons why the descriptor, the fitting and the added terms do not go together."""
    descriptor = model.descriptor
    fitting = model.fitting_net
    pairs: dict[str, tuple[Any, Any]] = {"fitting_net": (descriptor, fitting)}
    if isinstance(fitting, LinearFittingConfig):
        if not isinstance(descriptor, HybridConfig) or len(descriptor.list) != len(fitting.nets):
            yield "fitting_net.type", "needs a hybrid descriptor with a part for each net"
            return
        paths = [f"fitting_net.nets.{index}" for index in range(len(fitting.nets))]
        pairs = dict(zip(paths, zip(descriptor.list, fitting.nets, strict=True), strict=True))
    elif isinstance(descriptor, HybridConfig):
        yield from ((f"descriptor.{key}", reason) for key, reason in descriptor.problems_under_one_net())
    for path, (part, net) in pairs.items():
        if net is None or part.type == "pairtab":
            if net is not None or part.type != "pairtab":
                yield "fitting_net.type", "needs null for the net of each pair table, and of nothing else"
        elif part.type == "dpa4" and net.observable and net.type != "property":
            yield (
                f"{path}.type",
                "dptrain does not support this with DPA4, which fits energies and properties",
            )
        elif net.type != "property" and (part.type == "dpa4") != (net.type == "dpa4_ener"):
            yield (
                f"{path}.type",
                f"dptrain does not support this net with the descriptor {part.type}. For DPA4, "
                'set model.type to "dpa4" and leave out the types of its parts',
            )
        elif net.reads_vectors and not part.has_vectors:
            yield (
                f"{path}.type",
                f"needs the vectors that se_e2_a, DPA1, DPA2 and DPA3 give each atom, "
                f"and {part.type} has none",
            )
        elif 0 in net.neuron and part.type != "dpa4":
            yield f"{path}.neuron", "must be a list of integers ≥ 1"
    for key in _ENERGY_KEYS:
        if fitting.observable is not None and getattr(model, key):
            yield key, f'is for energy models, and fitting_net.type is "{fitting.type}"'


def switch_problems(model: "ModelConfig") -> Problems:
    """Yield what is wrong with the switch to the table of `use_srtab`."""
    if model.sw_rmin is None or model.sw_rmax is None:
        yield "use_srtab", "needs sw_rmin and sw_rmax"
    elif not model.sw_rmin < model.sw_rmax < model.cutoff:
        yield "sw_rmax", f"must lie between sw_rmin ({model.sw_rmin}) and the cutoff ({model.cutoff})"
    elif model.sw_rmax > _SHARPEST_MINIMUM * model.smin_alpha:
        yield "smin_alpha", f"must be at least sw_rmax / {_SHARPEST_MINIMUM}"
    if model.bridging_method or model.repulsive_core:
        yield "use_srtab", "cannot be combined with bridging_method or repulsive_core, which do its work"
    if model.fitting_net.type == "linear" or model.descriptor.type == "dpa4":
        yield "use_srtab", "dptrain does not support this table in a linear model or with DPA4"
    if any(part.exclude_types for part in model.descriptor.parts().values()):
        yield "use_srtab", "dptrain does not support it with the descriptor's exclude_types"
