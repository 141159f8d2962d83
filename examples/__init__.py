"""The example configs, which are installed so that `fusekit init` can write them out."""
