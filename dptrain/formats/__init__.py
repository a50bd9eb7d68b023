"""Model files: the `.dp` mapping, checkpoints and DeePMD-kit's own formats."""
