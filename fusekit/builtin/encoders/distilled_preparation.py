"""Image preprocessing for the `distilled` encoder."""

from fusekit.builtin.encoders.timm_preparation import TimmPreparation


class DistilledPreparation(TimmPreparation):
    """Resizes the whole page to the size in the fitted state."""

    cache_version = 1

    def __init__(self) -> None:
        super().__init__(augment=False)
