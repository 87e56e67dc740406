"""What the scripts and the families stand on. Nothing here imports either, or their settings."""

from pathlib import Path

VERSION = "0.2.0"
ROOT = Path(__file__).resolve().parents[1]
ASSETS = ROOT / "assets"
CACHE = Path("out/cache")
