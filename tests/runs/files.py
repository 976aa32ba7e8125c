"""What a folder holds, to tell whether anything has changed."""

import os


def files_in(folder, left_out=("traces", "__pycache__")):
    def content(path):
        return (
            os.fspath(path.readlink())
            if path.is_symlink()
            else path.is_file() and path.read_bytes()
        )

    paths = (path for path in folder.rglob("*") if not set(left_out) & set(path.parts))
    return {path.relative_to(folder): content(path) for path in paths}
