"""Options of a review."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusekit.core.errors import FusekitError
from fusekit.training.destination import check_destination


@dataclass
class ReviewOptions:
    """The options of `fusekit review`."""

    run: Path | None = None
    classes: Sequence[str] = ()
    config: str | Mapping[str, Any] | None = None
    out: Path | None = None
    overwrite: bool = False
    move: bool = False
    allow_remote: bool = False

    def validate_options(self) -> None:
        """Raise `FusekitError` now for options that would otherwise fail at finalisation."""
        if self.run and self.config is not None:
            raise FusekitError(
                "--run and --config are mutually exclusive: a run has its own config. Pass one."
            )
        if self.out:
            check_destination(self.out, resume=False, overwrite=self.overwrite)
