"""The `fusekit embed` command."""

import logging
from pathlib import Path
from typing import Any

import click

import fusekit
from fusekit.cli import options

logger = logging.getLogger(__name__)


@click.command("embed")
@options.run
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option("--out", required=True, type=click.Path(dir_okay=False, path_type=Path), help="A Parquet file.")
@options.overwrite_file
@options.overrides
@options.keep_cache
@options.engine
@options.device
@options.allow_remote
def run_command(run: Path, paths: tuple[str, ...], out: Path, overwrite: bool, **load_options: Any) -> None:
    """Write each document's path and fused embedding, for search, clustering or a downstream model."""
    from fusekit.core.storage.permissions import list_record_files
    from fusekit.evaluation.reports.rendering import check_output_file
    from fusekit.inference.embedding import embed_records, write_parquet

    if out.suffix.lower() not in (".parquet", ".pq"):
        raise click.UsageError("--out is written as Parquet, so its name must end in .parquet.")
    check_output_file(out, overwrite=overwrite)
    classifier = options.load_classifier(run, **load_options)
    if not (records := classifier.records(paths)):
        raise fusekit.FusekitError(f"there is nothing to embed in {', '.join(paths)}.")
    embeddings = fusekit.progress(embed_records(classifier.predictor, records), "Embedding", len(records))
    failed = write_parquet(embeddings, out, [*paths, *list_record_files(records)])
    for embedding in failed:
        logger.error("%s: %s", embedding.path, embedding.error)
    logger.info("Wrote %d embeddings to %s.", len(records) - len(failed), out)
    raise SystemExit(bool(failed))
