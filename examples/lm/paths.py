"""Arguments that name a local folder."""

import argparse
import os
from pathlib import Path


def local_path(text: str, *, wanted: str = "a local folder") -> Path:
    """`Path` would make a folder named "gs:" for gs://bucket, and one named "~" for ~/runs."""
    if "://" in text:
        raise ValueError(f"{text} is a URL. Give {wanted}.")
    return Path(os.path.expanduser(text))


def local_folder(text: str) -> Path:
    """`local_path` as an argument's type. argparse would hide the message of a `ValueError`."""
    try:
        return local_path(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
