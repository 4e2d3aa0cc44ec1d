"""What the tests of installed trees and packages share."""

import pathlib
import re
import subprocess

ROOT = pathlib.Path(__file__).parents[2]

# The newest symbol versions that xrcm may ask its host for. Rocky 9 and Ubuntu 22.04 have them all.
NEWEST = {"GLIBC": (2, 34), "GCC": (7, 0, 0), "IBVERBS": (1, 11), "RDMACM": (1, 0),
          "FABRIC": (1, 3), "LIBSYSTEMD": (246,)}
HOSTS = re.compile(
    r"ld-linux|lib(c|m|dl|rt|pthread|resolv|gcc_s|ibverbs|rdmacm|fabric|systemd)\.so")


def run(*command, cwd="/", **variables):
    """In an environment that knows nothing of the build."""
    done = subprocess.run(command, cwd=cwd, env={"PATH": "/usr/bin:/bin", **variables},
                          capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def elf_files(tree):
    return [path for path in tree.rglob("*") if path.is_file() and not path.is_symlink()
            and path.read_bytes()[:4] == b"\x7fELF"]


def needed(path):
    return set(re.findall(r"NEEDED +(\S+)", run("objdump", "-p", path)))


def shared_symbols(path):
    """The symbols of C++ and of third-party libraries that a library gives or takes."""
    # libstdc++ looks for libitm's operators, and does without them.
    symbols = run("nm", "--dynamic", "--extern-only", path).replace(" w _ZGTt", "")
    return re.findall(
        r" (?:_Z|__cxa_(?!finalize|atexit|thread_atexit_impl)|nghttp2|protobuf_c).*", symbols)


def too_new(tree, **limits):
    """What a tree asks of its host beyond NEWEST: libraries that it should bring, and versions."""
    newest = {**NEWEST, **limits}
    own = {path.name for path in elf_files(tree)}
    found = set()
    for path in elf_files(tree):
        headers = run("objdump", "-p", path)
        found |= {(path.name, name) for name in re.findall(r"NEEDED +(\S+)", headers)
                  if name not in own and not HOSTS.match(name)}
        for library, lines in re.findall(r"required from (\S+):\n((?:    .*\n)+)", headers):
            for name in re.findall(r"(\S+)\n", lines) if library not in own else []:
                family, _, number = name.partition("_")
                if not number[0].isdigit() or tuple(map(int, number.split("."))) > newest[family]:
                    found.add((path.name, name))
    return found
