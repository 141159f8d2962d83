"""List and copy the example configs that are installed with the package."""

import re
from pathlib import Path

from fusekit.core.config.layers import RECOMMENDED, get_examples_directory
from fusekit.core.errors import FusekitError, format_suggestion

EXTENDS_LINE = re.compile(r'^extends = "(.+\.toml)"$', re.MULTILINE)


def list_examples() -> list[str]:
    root = get_examples_directory()
    return sorted(path.relative_to(root).with_suffix("").as_posix() for path in root.rglob("*.toml"))


def write_example(name: str = RECOMMENDED, file: str | Path | None = None) -> list[Path]:
    """Copy the example `name` to `file`, and the files that it extends next to it. Return their paths."""
    name = name.removesuffix(".toml")
    if name not in list_examples():
        raise FusekitError(f'no example named "{name}". {format_suggestion(name, list_examples())}')
    source = get_examples_directory() / f"{name}.toml"
    target = Path(file or source.name)
    contents = {}
    while True:
        text = source.read_text(encoding="utf-8")
        contents[target] = EXTENDS_LINE.sub(lambda match: f'extends = "{Path(match[1]).name}"', text)
        if not (parent := EXTENDS_LINE.search(text)):
            break
        source = source.parent / parent[1]
        if (target := target.with_name(source.name)) in contents:
            raise FusekitError(f"{name} extends a file named {source.name}. Choose another filename.")
    for path, text in contents.items():
        if path.exists() and (path.is_dir() or path.read_bytes() != text.encode()):
            raise FusekitError(f"{path} exists. Move it, or choose another path.")
    for path, text in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    return list(contents)
