"""Where checkpoints lie, and how one becomes complete in a single step."""

import json
import os
import secrets
import time

from xla_orch._errors import ConfigError
from xla_orch.protocol._orbax import STAMP
from xla_orch.protocol._storage import Folder

TREE = "_METADATA"
_DONE = "commit_success.txt"  # what marks a checkpoint as complete where nothing can be renamed
_UNFINISHED = ".orbax-checkpoint-tmp"  # Orbax, too, passes over a name with this in it
_REPLACED = f"{_UNFINISHED}-replaced"
_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
_ITEMS = ("default", "pytree", "state")  # where Orbax's managers put the tree of a step


def stamp(folder: Folder, began: int, committed: int | None = None) -> None:
    fields = {"item_handlers": _HANDLER, "metrics": {}, "performance_metrics": {}}
    times = {"init_timestamp_nsecs": began, "commit_timestamp_nsecs": committed}
    folder.write(STAMP, json.dumps({**fields, **times, "custom_metadata": {}}).encode())


def scratch(beside: Folder) -> Folder:
    return Folder(f"{beside}{_UNFINISHED}-{secrets.token_hex(4)}")


class Draft:
    """A checkpoint that is being written. Until `commit`, what was at its place still loads."""

    def __init__(self, target: Folder) -> None:
        self.target = target
        self._began = time.time_ns()
        _check_replaceable(target)
        self.folder = target if target.remote else scratch(target)
        stamp(self.folder, self._began)

    def commit(self) -> None:
        stamp(self.folder, self._began, time.time_ns())
        self.folder.write(_DONE, b"")
        if self.target.remote:
            return
        _check_replaceable(self.target)
        target, replaced = self.target.location, Folder(f"{self.target}{_REPLACED}")
        if os.path.exists(target):
            replaced.remove()
            os.rename(target, replaced.location)  # `locate` looks there, should we die now
        os.rename(self.folder.location, target)
        parent = os.open(os.path.dirname(target), os.O_RDONLY)
        try:
            os.fsync(parent)
        finally:
            os.close(parent)
        replaced.remove()


def _check_replaceable(target: Folder) -> None:
    if not target.remote and os.path.isfile(target.location):
        raise ConfigError(f"{target} is a file, and a checkpoint is a folder. Save elsewhere.")
    names = target.children()
    if names and STAMP not in names:
        raise ConfigError(f"{target} holds files and is no checkpoint, so it is not replaced.")
    if target.remote and _DONE in names:
        raise ConfigError(
            f"{target} holds a checkpoint, and a bucket cannot replace one in a single step. "
            "Save under a new name."
        )


def remove(checkpoint: Folder) -> None:
    """Makes it incomplete first, so that a kill never leaves half of one that looks whole."""
    if checkpoint.remote:
        checkpoint.delete(_DONE)
    else:
        Folder(f"{checkpoint}{_REPLACED}").remove()
        if not os.path.exists(checkpoint.location):
            return
        doomed = scratch(checkpoint)
        os.rename(checkpoint.location, doomed.location)
        checkpoint = doomed
    checkpoint.remove()


def remove_unfinished(parent: Folder, name: str = "") -> None:
    """Clears away what killed saves left: of the checkpoint `name`, or of any."""
    for child in parent.children():
        base, found, _ = child.partition(_UNFINISHED)
        if found and name in ("", base) and not child.endswith(_REPLACED):
            (parent / child).remove()


def steps(parent: Folder) -> list[int]:
    """The complete checkpoints in a folder that are named by their step, oldest first."""
    names = {name.removesuffix(_REPLACED) for name in parent.children()}
    numbers = [int(name) for name in names if name.isdecimal() and name == str(int(name))]
    return sorted(n for n in numbers if not parent.remote or _DONE in (parent / str(n)).children())


def locate(given: Folder) -> Folder:
    """The checkpoint at `given`, or the one of the last step within it."""
    names = given.children()
    if not names and not given.remote and (replaced := Folder(f"{given}{_REPLACED}")).children():
        return replaced
    for item in _ITEMS:
        if TREE not in names and item in names and TREE in (given / item).children():
            return given / item
    if TREE in names or STAMP in names:
        if _UNFINISHED in os.path.basename(given.location) or (given.remote and _DONE not in names):
            raise ConfigError(f"The checkpoint {given} is incomplete: its save never finished.")
        return given
    if found := steps(given):
        return locate(given / str(found[-1]))
    raise ConfigError(f"There is no checkpoint at {given}.")
