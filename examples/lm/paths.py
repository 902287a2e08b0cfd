"""An argument that names a folder to write."""

import argparse
from pathlib import Path


def local_folder(text: str) -> Path:
    """`Path` would take gs://bucket for a local folder named "gs:"."""
    if "://" in text:
        raise argparse.ArgumentTypeError(f"{text} is a URL. Give a local folder.")
    return Path(text)
