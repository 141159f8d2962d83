"""The `fusekit cache` command."""

import click

from fusekit.cli.display import print_line, print_table


@click.command("cache")
@click.option("--clear", is_flag=True, help="Delete all entries. They are recomputed when needed.")
def run_command(clear: bool) -> None:
    """Show or clear the cache, which contains the text of your documents."""
    from rich.filesize import decimal

    from fusekit.core.storage.cache import Cache

    cache = Cache()
    if clear:
        cache.clear()
    print_line(f"{cache.root}, capped at {decimal(cache.max_bytes)} (FUSEKIT_CACHE_DIR, FUSEKIT_CACHE_SIZE)")
    print_table(
        ["Holds", "Entries", "Size"],
        ([name, count, decimal(size)] for name, count, size in cache.iter_usage()),
    )
