"""Tries each foreign format's reader on a path."""

from collections.abc import Collection

from ppckpt.errors import CheckpointError, CheckpointNotFoundError
from ppckpt.formats.contents import Contents
from ppckpt.storage import Location


def read_foreign(location: Location, allow: Collection[str] = ()) -> Contents | None:
    """Open a file, or a folder or prefix of a known format. None if `location` is none of these."""
    # Imported here, so that a command on ppckpt's own files starts without them.
    from ppckpt.formats.foreign import distcp, fastreid, hub_folder, inference, insightface

    # A format of several files comes before the format of its single files.
    readers = (fastreid.read, distcp.read, insightface.read, inference.read, hub_folder.read)
    try:
        for read in readers:
            if (contents := read(location, allow)) is not None:
                return contents
    except FileNotFoundError as error:
        raise CheckpointNotFoundError(
            f"A file of {location} is gone: {error}. Copy it again, or use another checkpoint."
        ) from error
    except OSError as error:
        raise CheckpointError(f"{location} cannot be read: {error}.") from error
    return None
