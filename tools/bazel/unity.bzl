"""Compiles a library's sources as one unit.

The headers of gRPC and Protobuf take longer to compile than most of our files, so reading them once
for each library, and not once for each file, is most of a cold build's time saved. File-local
names must differ between the files of such a library.
"""

def cc_unity_library(name, srcs, **kwargs):
    sources = [src for src in srcs if src.endswith(".cc")]
    lines = ['#include "%s/%s"' % (native.package_name(), src) for src in sources]
    native.genrule(
        name = name + "_unit",
        outs = [name + ".unit.cc"],
        cmd = "printf '%%s\\n' %s >$@" % " ".join(["'%s'" % line for line in lines]),
    )
    native.cc_library(
        name = name,
        srcs = [name + ".unit.cc"] + [src for src in srcs if src not in sources],
        textual_hdrs = sources,
        # GCC takes every included file for a header, where local types would be a mistake.
        copts = kwargs.pop("copts", []) + ["-Wno-subobject-linkage"],
        **kwargs
    )
