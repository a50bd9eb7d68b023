"""Small made-up outputs of DFT codes, each of the same three steps of one water molecule.

The constants are CODATA's, and independent of dpdata and ASE.
"""

from pathlib import Path

import numpy as np

HARTREE, BOHR = 27.211386, 0.52917721
KILOBAR = 1 / 1602.1766  # in eV/Å³

_rng = np.random.default_rng(0)
ELEMENTS = ["O", "H", "H"]
CELL = np.array([[6.0, 0.5, 0.25], [0.0, 7.0, 0.75], [0.125, 0.0, -8.0]])  # skewed and left-handed
VOLUME = abs(np.linalg.det(CELL))
POSITIONS = (np.array([[1, 1, -1], [2, 1, -1], [1, 2, -1]]) + _rng.normal(0, 0.05, (3, 3, 3))).round(5)
FORCES = _rng.normal(size=(3, 3, 3)).round(5)
FREE_ENERGIES = np.array([-14.25, -14.5, -14.75])
ENTROPY_TERM = 0.125  # energy(sigma->0) less the free energy
_halves = _rng.normal(0, 10, (3, 3, 3)).round(2)
KILOBARS = _halves + _halves.mT  # positive under compression
NELM = 4


def rows(array, prefix="", suffix="", form="15.9f"):
    return "".join(f"{prefix}{''.join(f' {x:{form}}' for x in row)}{suffix}\n" for row in array)


def outcar(steps, *, ml=False, finished=True, potentials=("O", "H")):
    """`steps` has a letter for each: c if it converged, u if not, and m if the force field computed it."""
    titles = "".join(f" POTCAR:    PAW_PBE {name} 08Apr2002\n" for name in potentials)
    text = f" vasp.6.3.0 20Jan22\n   SYSTEM = Iteration 2 of water\n{titles}{titles}"
    text += f"   ions per type =               1   2\n   NELM   =      {NELM};   NELMIN=  2\n"
    for step, letter in enumerate(steps):
        table = rows(np.hstack([POSITIONS[step], FORCES[step]]))
        if ml:
            text += f" POSITION    TOTAL-FORCE (eV/Angst) (ML)\n ---\n{rows(np.ones((3, 6)))}"
            text += "  free  energy ML TOTEN  =  -1.0 eV\n\n"
            text += "  ML energy  without entropy=  -1.0  ML energy(sigma->0) =  -1.0\n"
        if letter == "m":
            continue
        for iteration in range(NELM if letter == "u" else NELM - 1):
            text += f"------- Iteration {step + 1:6}({iteration + 1:4})  -------\n"
            text += "  free energy    TOTEN  =  -2.0 eV\n"
            text += "  energy without entropy =  -2.0  energy(sigma->0) =  -2.0\n"
        text += "  FORCE on cell =-STRESS in cart. coord.  units (eV):\n" + "  term\n" * 13
        text += rows([KILOBARS[step].ravel()[[0, 4, 8, 1, 5, 6]]], "  in kB")
        text += " VOLUME and BASIS-vectors are now :\n" + "  -\n" * 4 + rows(np.hstack([CELL, CELL]))
        text += f" POSITION    TOTAL-FORCE (eV/Angst)\n ---\n{table} ---\n"
        text += f"  free  energy   TOTEN  =  {FREE_ENERGIES[step]:.8f} eV\n\n  energy  without entropy=  -3.0"
        text += f"  energy(sigma->0) =  {FREE_ENERGIES[step] + ENTROPY_TERM:.8f}\n"
    return text + (" General timing and accounting informations for this job:\n" if finished else "")


def vasprun(steps, *, pstress=0.0):
    """`steps` is as for `outcar`."""

    def varray(name, array):
        return f'<varray name="{name}">\n{rows(array, "<v>", "</v>", ".12f")}</varray>\n'

    def energies(free, zero):
        return f'<energy><i name="e_fr_energy">{free}</i><i name="e_0_energy">{zero}</i></energy>\n'

    atoms = "".join(f"<rc><c>{name} </c><c>{1 + (name == 'H')}</c></rc>" for name in ELEMENTS)
    text = '<?xml version="1.0" encoding="ISO-8859-1"?>\n<modeling>\n'
    text += f'<parameters><i name="NELM">{NELM}</i><i name="PSTRESS">{pstress}</i></parameters>\n'
    text += f'<atominfo><array name="atoms"><set>{atoms}</set></array></atominfo>\n'
    text += '<structure name="initialpos"></structure>\n'
    for step, letter in enumerate(steps):
        fractions = varray("positions", POSITIONS[step] @ np.linalg.inv(CELL))
        body = f"<structure><crystal>{varray('basis', CELL)}</crystal>{fractions}</structure>\n"
        body += varray("forces", FORCES[step]) + varray("stress", KILOBARS[step])
        body += energies(FREE_ENERGIES[step] + pstress * KILOBAR * np.linalg.det(CELL), 0.0)
        iterations = f"<scstep>{energies(-2.0, -2.0 + ENTROPY_TERM)}</scstep>\n" * (NELM - (letter == "c"))
        text += body if letter == "m" else f"<calculation>\n{iterations}{body}</calculation>\n"
    return text + "</modeling>\n"


def write_espresso(folder, *, hybrid=False):
    rydberg = HARTREE / 2
    atoms = "".join(rows([xyz], name) for name, xyz in zip(["O", "H1", "H2"], POSITIONS[0], strict=True))
    cards = f"CELL_PARAMETERS angstrom\n{rows(CELL)}\nATOMIC_POSITIONS angstrom\n{atoms}\n"
    _written(folder, "scf.in", f"&system\n ibrav = 0,\n/\n{cards}")
    text = "     Program PWSCF v.7.2 starts\n"
    if hybrid:
        text += "!    total energy              =  -1.0 Ry\n"
    text += f"{'!!' if hybrid else '! '}   total energy              =  {FREE_ENERGIES[0] / rydberg:.9f} Ry\n"
    text += "     Forces acting on atoms (cartesian axes, Ry/au):\n\n"
    text += rows(FORCES[0] * BOHR / rydberg, "     atom    1 type  1   force =")
    text += "\n          total   stress  (Ry/bohr**3)     (kbar)     P=  1.0\n"
    text += rows(np.hstack([KILOBARS[0] * KILOBAR * BOHR**3 / rydberg, KILOBARS[0]])) + "\n   JOB DONE.\n"
    return _written(folder, "scf.out", text)


def write_cp2k(folder, *, version=7):
    """The kind of its hydrogen atoms has the name of another element."""
    text = " DBCSR| Multiplication driver      XSMM\n GLOBAL| Run type      ENERGY_FORCE\n"
    text += "".join(rows([row], f" CELL| Vector {n} [angstrom]:") for n, row in zip("abc", CELL, strict=True))
    text += "  1. Atomic kind: O    Number of atoms: 1\n  2. Atomic kind: He    Number of atoms: 2\n"
    text += "  Atom  Kind  Element       X           Y           Z\n\n"
    text += rows(POSITIONS[0][:1], " 1 1 O 8") + rows(POSITIONS[0][1:], " 2 2 H 1")
    text += "\n  *** SCF run converged in 9 steps ***\n"
    energy, forces = FREE_ENERGIES[0] / HARTREE, FORCES[0] * BOHR / HARTREE
    if version == 7:
        text += f" ENERGY| Total FORCE_EVAL ( QS ) energy (a.u.):  {energy:.12f}\n"
        text += " ATOMIC FORCES in [a.u.]\n\n # Atom   Kind   Element   X   Y   Z\n" + rows(forces, " 1 1 O")
        text += f" SUM OF ATOMIC FORCES\n STRESS TENSOR [GPa]\n\n X Y Z\n{rows(KILOBARS[0] / 10, ' X')}\n"
    else:
        text += f" ENERGY| Total FORCE_EVAL ( QS ) energy [hartree]  {energy:.12f}\n"
        text += " FORCES| Atomic forces [hartree/bohr]\n" + rows(forces, " FORCES| 1", " 0.1")
        text += " STRESS| Analytical stress tensor [bar]\n STRESS|  x  y  z\n"
        text += rows(KILOBARS[0] * 1000, " STRESS|  x")
    return _written(folder, "cp2k.out", text)


def write_gaussian(folder, steps="c"):
    line = " " + "-" * 69 + "\n"
    text = " Entering Gaussian System, Link 0=g16\n"
    for step, letter in enumerate(steps):
        text += f"{' ' * 26}Input orientation:\n{line} Center\n Number\n{line}"
        text += rows(POSITIONS[step][:1], " 1 8 0") + rows(POSITIONS[step][1:], " 2 1 0") + line
        if letter == "u":
            text += " >>>>>>>>>> Convergence criterion not met.\n"
        text += f" SCF Done:  E(RPBE-PBE) =  {FREE_ENERGIES[step] / HARTREE:.10f}     A.U. after 9 cycles\n"
        text += f" Center     Atomic                   Forces (Hartrees/Bohr)\n Number\n{line}"
        text += rows(FORCES[step] * BOHR / HARTREE, " " * 23, form="14.9f") + line
    return _written(folder, "water.log", text + " Normal termination of Gaussian 16\n")


def write_abacus(folder, calculation="scf", steps="c"):
    _written(folder, "INPUT", f"INPUT_PARAMETERS\ncalculation {calculation}\nsuffix water\n")
    structure = f"ATOMIC_SPECIES\nO 16 O.upf\nH 1 H.upf\n\nLATTICE_CONSTANT\n{1 / BOHR}\n\n"
    structure += f"LATTICE_VECTORS\n{rows(CELL)}\nATOMIC_POSITIONS\nCartesian\n"
    structure += f"O\n0.0\n1\n{rows(POSITIONS[0][:1])}H\n0.0\n2\n{rows(POSITIONS[0][1:])}"
    _written(folder, "STRU", structure)
    log = dump = ""
    for step, letter in enumerate(steps):
        if letter == "u":
            log += " !! convergence has not been achieved @_@\n"
        else:
            log += f" final etot is {FREE_ENERGIES[step]} eV\n"
        log += f" TOTAL-FORCE (eV/Angstrom)\n{rows(FORCES[step], ' H1')}\n"
        log += f" TOTAL-STRESS (KBAR)\n{rows(KILOBARS[step])}\n"
        dump += f"MDSTEP:  {step}\nLATTICE_CONSTANT: 1.0 Angstrom\nLATTICE_VECTORS\n{rows(CELL)}"
        dump += f"VIRIAL (kbar)\n{rows(KILOBARS[step])}INDEX LABEL POSITION FORCE\n"
        dump += rows(np.hstack([POSITIONS[step], FORCES[step]]), " 0 H") + "\n\n"
    _written(folder, "OUT.water/MD_dump", dump)
    return _written(folder, f"OUT.water/running_{calculation}.log", log)


def _written(folder, name, text):
    path = Path(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path
