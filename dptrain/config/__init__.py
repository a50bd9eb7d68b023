"""The input of a training: its keys, their defaults, and the checks on them.

Each key is declared once, as a field of a `Section`. The field has the key's kind of value (`values.py`), its
bounds (`limits.py`), its marks (`marks.py`) and its description, from which the manual's reference is made.
`load.py` is the way in.
"""
