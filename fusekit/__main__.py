"""Entry point of `python -m fusekit`, which torchrun also uses."""

from fusekit.cli import main

main()
