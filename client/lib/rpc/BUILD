load("//tools/bazel:unity.bzl", "cc_unity_library")

PROTOS = [
    "admin",
    "client",
    "types",
]

# protobuf-c in place of libprotobuf, which cannot be hidden and clashes with an application's own.
# It does not know `optional`, so it gets such a field as what that stands for: a oneof of one.
genrule(
    name = "messages_gen",
    srcs = ["//proto:xrcm/v1/%s.proto" % name for name in PROTOS],
    outs = ["xrcm/v1/%s.pb-c.%s" % (name, kind) for name in PROTOS for kind in ("c", "h")],
    cmd = r"""
        copies=$(RULEDIR)/copies
        mkdir -p $$copies/xrcm/v1
        for file in $(SRCS); do
          sed -E 's/^ *optional (\S+ (\w+) = [0-9]+;)/oneof optional_\2 { \1 }/' $$file \
            >$$copies/xrcm/v1/$${file##*/}
        done
        protoc -I$$copies --c_out=$(RULEDIR) $$copies/xrcm/v1/*.proto
        rm -r $$copies
    """,
)

cc_library(
    name = "messages",
    srcs = ["xrcm/v1/%s.pb-c.c" % name for name in PROTOS],
    hdrs = ["xrcm/v1/%s.pb-c.h" % name for name in PROTOS],
    includes = ["."],
    linkopts = select({
        # conda-forge has no archive, so tools/bundle makes this library private.
        "//tools/runtime:conda": ["-lprotobuf-c"],
        "//conditions:default": ["-l:libprotobuf-c.a"],
    }),
)

cc_unity_library(
    name = "rpc",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    # An archive, so that libxrcm can hide it from an application that has its own.
    linkopts = ["-l:libnghttp2.a"],
    visibility = ["//client/lib:__pkg__"],
    deps = [
        ":messages",
        "//base",
        "//client:headers",
        "//client/lib/host",
        "//proto:constants",
        "//verbs_core:path",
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
