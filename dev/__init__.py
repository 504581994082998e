"""Tools for working on Stagewire: generated files, images, throwaway clusters and the demo."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = ROOT / ".cache"
