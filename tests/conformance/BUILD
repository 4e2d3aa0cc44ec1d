load("//tools/bazel:install.bzl", "installed")
load("//tools/bazel:unity.bzl", "cc_unity_library")

cc_unity_library(
    name = "rig",
    srcs = [
        "child.cc",
        "rig.cc",
    ],
    hdrs = [
        "child.h",
        "mapping.h",
        "rig.h",
    ],
    deps = ["@ibverbs"],
)

cc_unity_library(
    name = "verbs_tests",
    srcs = glob(["verbs/*"]),
    deps = [
        ":rig",
        "@gtest",
    ],
    alwayslink = True,
)

# Plain verbs, for any device. Not a cc_test, because it needs one.
cc_binary(
    name = "verbs_conformance",
    deps = [":verbs_tests"],
)

cc_library(
    name = "cm_rig",
    srcs = ["cm_rig.cc"],
    hdrs = ["cm_rig.h"],
    deps = [
        ":rig",
        "@rdma",
    ],
)

cc_unity_library(
    name = "cm_tests",
    srcs = glob(["cm/*"]),
    deps = [
        ":cm_rig",
        "@gtest",
    ],
    alwayslink = True,
)

# librdmacm, for any device that has an IP address.
cc_binary(
    name = "cm_conformance",
    deps = [":cm_tests"],
)

# A program of its own, because it takes the device away from every program.
cc_binary(
    name = "removal_conformance",
    srcs = ["removal_test.cc"],
    deps = [
        ":rig",
        "@gtest",
    ],
)

cc_unity_library(
    name = "fabric_tests",
    srcs = glob(["fabric/*"]),
    deps = [
        ":cm_rig",
        ":rig",
        "//sim/softhca:control",
        "@gtest",
        "@rdma",
    ],
    alwayslink = True,
)

# What only softhca has. It starts its own fabrics, and needs libsofthca.so preloaded.
cc_binary(
    name = "softhca_test",
    deps = [":fabric_tests"],
)

installed(
    name = "installed",
    files = {
        ":cm_conformance": "libexec/",
        ":removal_conformance": "libexec/",
        ":softhca_test": "libexec/",
        ":verbs_conformance": "libexec/",
    },
    visibility = ["//tests:__subpackages__"],
)

# xrcm-report runs it on users' adapters.
installed(
    name = "shipped",
    files = {":verbs_conformance": "libexec/xrcm/"},
    visibility = ["//trial:__pkg__"],
)
