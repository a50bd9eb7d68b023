"""Making the `.pth` of a dipole or a polarisability fit for `compute deeptensor/atom` in LAMMPS.

The files that DeePMD-kit 3.2.0 writes fail there. Its C++ side asks for a method that they lack, wants
derivatives that a polarisability does not have, and reads a row of tensors for each ghost atom too.
A `.pth` is an archive with the TorchScript source of its classes, so the methods are added as text.
"""

import io
import zipfile

# The number of components, and the name under which the atomic model gives the tensors, by the kind of model.
_KINDS = {"dipole": (3, "dipole"), "polar": (9, "polarizability")}
_CLASS_FILE = "code/__torch__/deepmd/pt/model/model/{kind}_model.py"

# Only the C++ side calls `forward_lower`. LAMMPS has no use for the derivatives, which would take most of the
# time, so they are NaN.
_METHODS = """\
  def get_task_dim(self: {owner}) -> int:
    return {width}
  def forward_lower(self: {owner}, coord: Tensor, atype: Tensor, nlist: Tensor,
    mapping: Optional[Tensor]=None, fparam: Optional[Tensor]=None, aparam: Optional[Tensor]=None,
    with_virial: bool=False) -> Dict[str, Tensor]:
    n_all = torch.size(atype, 1)
    positions = torch.view(coord, [1, n_all, 3])
    tensors = torch.new_zeros(positions, [n_all, {width}])
    n_own = torch.size(nlist, 1)
    if torch.gt(n_own, 0):
      slots = (self).format_nlist(positions, atype, nlist, True, )
      atomic_model = self.atomic_model
      found = (atomic_model).forward_common_atomic(positions, atype, slots, mapping, fparam, aparam, )
      own = torch.reshape(torch.detach(found["{output}"]), [n_own, {width}])
      _0 = torch.copy_(torch.narrow(tensors, 0, 0, n_own), own)
    unknown = torch.new_full(tensors, [{width}, n_all, 9], float("nan"))
    results = annotate(Dict[str, Tensor], {{}})
    torch._set_item(results, "{kind}", tensors)
    torch._set_item(results, "global_{kind}", torch.sum(tensors, [0]))
    torch._set_item(results, "extended_force", torch.contiguous(torch.narrow(unknown, 2, 0, 3)))
    torch._set_item(results, "extended_virial", unknown)
    torch._set_item(results, "virial", torch.new_full(tensors, [{width}, 9], float("nan")))
    return results
"""


def with_lammps_methods(content: bytes) -> bytes:
    """Return a `.pth` with the methods that LAMMPS needs. Any other kind of model is returned as it is."""
    # An archive has the names of its files as plain text.
    kind = next((kind for kind in _KINDS if _CLASS_FILE.format(kind=kind).encode() in content), None)
    if kind is None:
        return content
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}

    class_file = next(name for name in files if name.endswith(_CLASS_FILE.format(kind=kind)))
    width, output = _KINDS[kind]
    owner = f"__torch__.deepmd.pt.model.model.{kind}_model.{kind.title()}Model"
    source = files[class_file].decode()
    if "replaced_forward_lower" in source:
        return content
    for method in ("forward_lower", "get_task_dim"):
        source = source.replace(f"  def {method}(", f"  def replaced_{method}(")
    files[class_file] = (
        source + _METHODS.format(owner=owner, kind=kind, width=width, output=output)
    ).encode()

    result = io.BytesIO()
    with zipfile.ZipFile(result, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return result.getvalue()
