"""Changing several files of a folder at once: they are made aside, and then moved in by turns."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

# Every entry that a save makes for its own use has a name that starts like this.
UNFINISHED = ".unfinished-save"
_LOCK = f"{UNFINISHED}.lock"


@contextlib.contextmanager
def _holding_lock(folder: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            # Whoever may write to the folder must be able to wait here, or to follow a killed save.
            stack.enter_context(filelock.FileLock(folder / _LOCK, mode=0o666))
        except OSError as error:  # Some network file systems have no locks, and are saved to still.
            if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        yield


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Waits until no other thread or process is changing the checkpoint in `folder`."""
    with _holding_lock(folder):
        try:
            yield
        finally:
            # A waiter notices that the file is gone, and makes another. Windows refuses this,
            # and there filelock removes the file.
            with contextlib.suppress(OSError):
                (folder / _LOCK).unlink()


@contextlib.contextmanager
def staging_folder(folder: Path, target: str) -> Iterator[Path]:
    """An empty hidden folder on the same file system, so that its files can be renamed into place.

    A lock marks it as in use, and so tells it from one that a killed process left.
    """
    folder.mkdir(parents=True, exist_ok=True)
    # Machines that do not see each other's locks may each be saving a file of their own here.
    prefix = f"{UNFINISHED}-{target}-"
    with contextlib.ExitStack() as stack:
        with locked(folder):
            _remove_abandoned(folder, prefix)
            own = Path(tempfile.mkdtemp(prefix=prefix, dir=folder))
            stack.callback(shutil.rmtree, own, ignore_errors=True)
            stack.enter_context(_holding_lock(own))
        (own / "new").mkdir()
        yield own / "new"


def _remove_abandoned(folder: Path, prefix: str) -> None:
    for entry in folder.iterdir():
        if entry.name.startswith(prefix) and entry.is_dir() and not entry.is_symlink():
            # The error is a timeout if it is in use, and a refusal if it is another user's.
            with contextlib.suppress(OSError):
                filelock.FileLock(entry / _LOCK).acquire(blocking=False).lock.release()
                shutil.rmtree(entry)


def check_replaceable(folder: Path, name: str) -> None:
    """Refuses a file that would land outside `folder`, or in place of something of another kind."""
    if (folder / name).is_dir():
        raise IsADirectoryError(f"cannot write the file {folder / name}, which is a folder")
    for parent in (folder / part for part in Path(name).parents[:-1]):
        if parent.is_symlink():
            raise ValueError(
                f"{parent} is a link, so writing {name} would change {parent.resolve()}. "
                "Remove the link, or choose another destination."
            )
        if parent.is_file():
            raise NotADirectoryError(f"cannot write {folder / name}: {parent} is a file")


def publish(staging: Path, folder: Path, names: Sequence[str], switch: tuple[Path, Path]) -> None:
    """Moves the named files in, and then makes the rename `switch`. Short of it, all is undone."""
    backups = staging.with_name("old")
    for name in names:
        check_replaceable(folder, name)
        if os.path.lexists(folder / name):
            (backups / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(folder / name, backups / name, follow_symlinks=False)
    subfolders = {folder / parent for name in names for parent in Path(name).parents}
    missing = sorted(subfolder for subfolder in subfolders if not subfolder.exists())
    try:
        for subfolder in missing:
            subfolder.mkdir()
        for name in names:
            os.replace(staging / name, folder / name)
        os.replace(*switch)
    except BaseException:
        if os.path.lexists(switch[0]):
            for name in (name for name in names if not (staging / name).exists()):
                if os.path.lexists(backups / name):
                    os.replace(backups / name, folder / name)
                else:
                    (folder / name).unlink()
            for subfolder in filter(Path.exists, reversed(missing)):
                subfolder.rmdir()
        raise
    if os.name == "posix":
        flush(folder)  # The switch must reach the disk before the old shards leave it.


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
