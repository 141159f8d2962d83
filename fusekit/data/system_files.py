"""Recognises files and directories that operating systems, NAS devices and sync tools create."""

import re

# Only whole names match, since "#1 priority", "@home", "trash" and "recycled" are valid classes.
SYSTEM_NAMES = re.compile(
    r"""
    \..* | ~\$.*                                                      # hidden files, Office's locks
    | (eh)?thumbs\.db | desktop\.ini | \$recycle\.bin | (?-i:RECYCLER) | found\.\d{3}    # Windows
    | system\ volume\ information | dfsrprivate
    | __macosx | icon\r | network\ trash\ folder | temporary\ items | thevolumesettingsfolder  # macOS
    | lost\+found                                                     # Linux
    | \#recycle | \#snapshot | @eadir | @tmp | @sharebin | @sharesnap | @syno\w+ | @cloudsync  # Synology
    | @recycle | @recently-snapshot | @transcode | @__thumb | network\ recycle\ bin(\ \d+)?    # QNAP
    | ~snapshot | ~snapsht                                            # NetApp
    | @gmt-\d{4}\.[\d.-]+                                             # Samba's shadow copies
    | ~syncthing~.* | _gsdata_ | recyclebin~.*\.ffs_tmp               # Syncthing, GoodSync, FreeFileSync
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


def is_system_name(name: str) -> bool:
    """Return whether `name` is hidden or belongs to a system entry, such as a recycle bin or a snapshot."""
    return SYSTEM_NAMES.fullmatch(name) is not None
