"""C++ code generation with the system's protoc and gRPC plugin."""

def _generate(name, src, imports, suffix, flags, **kwargs):
    stem = src[:-len(".proto")]
    root = native.package_name()
    native.genrule(
        name = name + "_gen",
        srcs = [src] + imports,
        outs = [stem + suffix + ".cc", stem + suffix + ".h"],
        cmd = "protoc -I%s -Iproto %s=$(RULEDIR) $(location %s)" % (root, flags, src),
    )
    native.cc_library(
        name = name,
        srcs = [stem + suffix + ".cc"],
        hdrs = [stem + suffix + ".h"],
        includes = ["."],
        **kwargs
    )

def cc_messages(name, src, imports = [], deps = [], **kwargs):
    """The messages of one .proto, without gRPC. Imports are relative to the package."""
    _generate(name, src, imports, ".pb", "--cpp_out", deps = deps + ["@protobuf"], **kwargs)

def cc_services(name, src, imports = [], deps = [], **kwargs):
    """The stubs and service classes of one .proto."""
    flags = "--plugin=protoc-gen-grpc=$$(command -v grpc_cpp_plugin) --grpc_out"

    # Thin glue made of heavy templates, which -O2 is slow to compile.
    _generate(name, src, imports, ".grpc.pb", flags, deps = deps + ["@grpc"], copts = ["-O1"], **kwargs)
