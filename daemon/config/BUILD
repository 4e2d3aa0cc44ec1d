load("//tools/bazel:install.bzl", "installed")
load("//tools/bazel:unity.bzl", "cc_unity_library")

package(default_visibility = [
    "//daemon:__subpackages__",
    "//tests:__subpackages__",
])

cc_library(
    name = "limits",
    hdrs = ["limits.h"],
    deps = ["//verbs_core:types"],
)

cc_library(
    name = "address",
    srcs = ["address.cc"],
    hdrs = ["address.h"],
    deps = ["//base"],
)

cc_unity_library(
    name = "config",
    srcs = [
        "config.cc",
        "listen_address.cc",
        "peers.cc",
        "peers.h",
        "table_reader.cc",
        "table_reader.h",
    ],
    hdrs = [
        "config.h",
        "listen_address.h",
    ],
    deps = [
        ":address",
        ":limits",
        "//base:node_names",
        "//proto:constants",
        "@absl",
        "@toml",
    ],
)

cc_test(
    name = "config_test",
    size = "small",
    srcs = ["config_test.cc"],
    deps = [
        ":config",
        "@gtest",
    ],
)

installed(
    name = "installed",
    files = {
        "xrcmd.8": "share/man/man8/",
        "xrcmd.toml.5": "share/man/man5/",
    },
)
