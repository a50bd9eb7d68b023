"""DeePMD-kit's portable `.dp` model file.

One mapping serves both ways. It describes a model as the file's tree, with the model's own tensors as
leaves. Writing stores those leaves; reading builds a fresh model from the file's options and fills them.
"""
