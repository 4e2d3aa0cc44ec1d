load("//tools/bazel:unity.bzl", "cc_unity_library")

cc_unity_library(
    name = "implementation",
    srcs = glob(
        [
            "*.cc",
            "*.h",
            "endpoint/*.cc",
            "endpoint/*.h",
        ],
        exclude = ["**/*_test.cc"],
    ),
    copts = [
        "-fno-semantic-interposition",
        "-fomit-frame-pointer",
        # Packing two words of a completion into a vector costs more than storing both.
        "-fno-tree-slp-vectorize",
    ],
    deps = [
        "//base",
        "//base:memlock",
        "//base:node_names",
        "//client:headers",
        "//client/lib/host",
        "//client/lib/rpc",
        "//proto:constants",
        "//proto:counter_file",
        "//verbs_core",
    ],
    alwayslink = True,
)

cc_binary(
    name = "libxrcm.so.0",
    # gold exports weak symbols of the standard library whatever the version script says.
    features = ["-supports_start_end_lib"],
    linkopts = [
        "-fuse-ld=bfd",
        "-Wl,-soname,libxrcm.so.0",
        "-Wl,--version-script,$(location exports.lds)",
        # A domain that is still open has a thread, so dlclose must leave the code.
        "-Wl,-z,nodelete",
        "-Wl,-z,defs",
        "-Wl,--gc-sections",
        "-Wl,--as-needed",
    ],
    linkshared = True,
    visibility = ["//client:__pkg__"],
    deps = [
        "exports.lds",
        ":implementation",
        "//tools/runtime:local_stderr",
        "//tools/runtime:private_libstdcxx",
    ],
)

cc_test(
    name = "threads_test",
    size = "small",
    srcs = ["threads_test.cc"] + [part + suffix for part in [
        "endpoint/mailbox",
        "events",
    ] for suffix in (".cc", ".h")],
    tags = ["tsan"],
    deps = [
        "//client:headers",
        "//client/lib/host",
        "@gtest",
    ],
)
