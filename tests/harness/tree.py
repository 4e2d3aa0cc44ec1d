"""The installed tree under test, and the Python modules made from its .proto files."""

import importlib
import shutil
import subprocess
import sys


class Tree:
    """`tree / "lib/libxrcm.so"` is a path in it."""

    def __init__(self, root):
        self.root = root
        self.asan = b"libasan.so" in (root / "bin/xrcmd").read_bytes()

    @classmethod
    def copy(cls, source, destination):
        shutil.copytree(source, destination, symlinks=True, dirs_exist_ok=True)
        for directory in [destination, *filter(lambda path: path.is_dir(), destination.rglob("*"))]:
            directory.chmod(0o755)
        return cls(destination)

    def __truediv__(self, relative):
        return self.root / relative

    def __fspath__(self):
        return str(self.root)

    def __str__(self):
        return str(self.root)


class Stubs:
    """Each module of the package xrcm.v1 is an attribute. `path` is for a child's PYTHONPATH."""

    def __init__(self, tree, path):
        protos = tree / "share/xrcm/proto"
        subprocess.run(
            ["/usr/bin/protoc", f"-I{protos}", f"--python_out={path}", f"--grpc_out={path}",
             "--plugin=protoc-gen-grpc=/usr/bin/grpc_python_plugin", *protos.rglob("*.proto")],
            check=True)
        path.chmod(0o755)
        self.path = path
        sys.path.insert(0, str(path))

    def __getattr__(self, name):
        if "_pb2" not in name:
            raise AttributeError(name)
        return importlib.import_module(f"xrcm.v1.{name}")
