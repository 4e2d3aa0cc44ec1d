"""Surveys of libxrcm: its symbols, and what the compiler makes of its headers."""

import re

from .programs import output_of

# A demangled symbol of the public namespace. The groups are its class, if any, and its name.
MEMBER = re.compile(r"xrcm::(?!internal)(?:(\w+)(?:<\w+>)?::)?(~?\w+|operator[^(]+)\(")
PRIVATE_MEMBERS = {"Deregister", "View"}


def exported_symbols(tree, _scratch):
    for name in ("libxrcm.so", "libfabric/libxrcm-fi.so"):
        path = tree / "lib" / name
        yield from (f"{name} soname {soname}"
                    for soname in re.findall(r"SONAME +(\S+)", output_of("objdump", "-p", path)))
        # A symbol stays usable if a later node becomes its default, which nm marks with @@.
        for symbol in output_of("nm", "-Dj", "--defined-only", path).split():
            yield f"{name} {symbol.replace('@@', '@')}"


def c_declarations(tree, scratch):
    """Prototypes, constants, enum values, and the type, offset and size of each struct field."""
    compiler = ["cc", f"-I{tree / 'include'}"]
    header = tree / "include/xrcm/xrcm.h"
    text = output_of(*compiler, "-E", "-P", "-dD", header)

    # Each fact is a label, and a C expression for the number that follows it.
    facts = [(f"constant {name} =", name)
             for name in re.findall(r"(?m)^#define (XRCM_\w+) +\S", text)]
    for enum, body in re.findall(r"enum (xrcm_\w+) \{(.*?)\}", text, re.DOTALL):
        facts += [(f"enum {enum} {name} =", name) for name in re.findall(r"\bXRCM_\w+", body)]
    for struct, body in re.findall(r"(struct xrcm_\w+) \{(.*?)\}", text, re.DOTALL):
        fields = re.findall(r"\s*([^;]*?) (\w+)(?:\[\w+\])?;", body)
        for kind, name in fields:
            facts.append((f"{struct} {name}: {kind} at offset", f"offsetof({struct}, {name})"))
            facts.append((f"{struct} {name}: bytes", f"sizeof((({struct}*)0)->{name})"))
        # A struct that starts with its size may grow at the end.
        if fields[0][1] != "size":
            facts.append((f"{struct}: bytes", f"sizeof({struct})"))

    source, program, prototypes = scratch / "facts.c", scratch / "facts", scratch / "prototypes"
    prints = "".join(f'printf("{label} %lld\\n", (long long)({value}));\n'
                     for label, value in facts)
    source.write_text(f"#include <stdio.h>\n#include <xrcm/xrcm.h>\nint main(void) {{\n{prints}}}")
    output_of(*compiler, "-aux-info", prototypes, source, "-o", program)
    yield from output_of(program).splitlines()
    for prototype in re.findall(r"extern (.*\bxrcm_\w+ \(.*);", prototypes.read_text()):
        yield f"function {prototype}"


def cpp_declarations(tree, scratch):
    """The member functions of the C++ classes, and the fields of the option structs in order."""
    header, compiled = tree / "include/xrcm/client.h", scratch / "client.o"
    source = scratch / "client.cc"
    source.write_text("#include <xrcm/client.h>\ntemplate class xrcm::Result<int>;\n")
    output_of("g++", "-std=c++20", f"-I{tree / 'include'}", "-fkeep-inline-functions", "-c", source,
              "-o", compiled)
    for symbol in output_of("nm", "-Cj", "--defined-only", compiled).splitlines():
        symbol = re.sub(r"\[abi:\w+\]", "", symbol)
        symbol = re.sub(r"std::__cxx11::basic_string<char, [^>]*>, [^>]*> >", "std::string", symbol)
        member = MEMBER.match(symbol)
        # nm cannot tell private members from public ones. Most constructors here are private.
        if member and member[2].lstrip("~") != member[1] and member[2] not in PRIVATE_MEMBERS:
            yield symbol

    text = re.sub(r"//.*", "", header.read_text() + header.with_name("result.h").read_text())
    for struct, body in re.findall(r"(?ms)^struct (\w+) \{(.*?)^\};", text):
        fields = re.findall(r"(?m)^  ([\w:*]+) (\w+)(?: = [^;]*|\{[^;]*\})?;", body)
        for position, (kind, name) in enumerate(fields):
            yield f"struct xrcm::{struct} field {position}: {kind} {name}"
    yield from (f"alias or constant xrcm::{name}"
                for name in re.findall(r"(?m)^(?:using|inline constexpr \w+) (\w+) =", text))
