"""An argument that names a folder to write."""

import argparse
import os
from pathlib import Path


def local_folder(text: str) -> Path:
    """`Path` would make a folder named "gs:" for gs://bucket, and one named "~" for ~/runs."""
    if "://" in text:
        raise argparse.ArgumentTypeError(f"{text} is a URL. Give a local folder.")
    return Path(os.path.expanduser(text))
