"""Where the tests find the checkout and the files that are kept for them."""

from pathlib import Path

TESTS = Path(__file__).resolve().parent
ROOT = TESTS.parent
REFERENCE = TESTS / "reference"
STORED = TESTS / "stored"
