"""The release. It stands here, and not in the installed metadata, so that a bare checkout runs too."""

__version__ = "0.2.0"
