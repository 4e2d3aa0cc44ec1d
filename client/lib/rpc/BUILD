load("//tools/bazel:unity.bzl", "cc_unity_library")

PROTOS = [
    "admin",
    "client",
    "types",
]

# nanopb in place of libprotobuf, which cannot be hidden and clashes with an application's own.
genrule(
    name = "messages_gen",
    srcs = ["//proto:xrcm/v1/%s.proto" % name for name in PROTOS] + ["nanopb.options"],
    outs = ["xrcm/v1/%s.pb.%s" % (name, kind) for name in PROTOS for kind in ("c", "h")],
    cmd = "protoc -Iproto --nanopb_out=$(RULEDIR) " +
          "--nanopb_opt=--cpp-descriptors,--quiet,-f$(location nanopb.options) " +
          " ".join(["xrcm/v1/%s.proto" % name for name in PROTOS]),
)

cc_library(
    name = "messages",
    srcs = ["xrcm/v1/%s.pb.c" % name for name in PROTOS],
    hdrs = ["xrcm/v1/%s.pb.h" % name for name in PROTOS],
    # As Debian built nanopb.
    defines = ["PB_ENABLE_MALLOC"],
    includes = ["."],
    linkopts = ["-l:libprotobuf-nanopb.a"],
)

cc_unity_library(
    name = "rpc",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    visibility = ["//client/lib:__pkg__"],
    deps = [
        ":messages",
        "//base",
        "//client:headers",
        "//client/lib/host",
        "//proto:constants",
        "//verbs_core:path",
        "@nghttp2",
    ],
)

cc_test(
    name = "rpc_test",
    size = "small",
    srcs = glob(["*_test.cc"]),
    tags = ["tsan"],
    deps = [
        ":rpc",
        "@gtest",
    ],
)
