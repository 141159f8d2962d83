"""Registers the bilinear fusion with fusekit."""

from fusekit import Entry, hookimpl


@hookimpl
def fusekit_components() -> list[Entry]:
    return [Entry("fusions", "bilinear", "fusekit_bilinear.component:BilinearFusion")]
