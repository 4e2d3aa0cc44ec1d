load("//tools/bazel:install.bzl", "installed")
load("//tools/bazel:unity.bzl", "cc_unity_library")

config_setting(
    name = "optimised",
    values = {"compilation_mode": "opt"},
)

# A small message passes through a dozen short functions, which -O3 merges.
cc_unity_library(
    name = "provider",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    copts = [
        "-fno-plt",
        "-fvisibility=hidden",
    ] + select({
        ":optimised": ["-O3"],
        "//conditions:default": [],
    }),
    deps = [
        "//client:xrcm",
        "@fabric",
    ],
    alwayslink = True,
)

cc_binary(
    name = "libxrcm-fi.so",
    # gold exports weak symbols of the standard library whatever the version script says.
    features = ["-supports_start_end_lib"],
    linkopts = [
        "-fuse-ld=bfd",
        "-Wl,--version-script,$(location exports.lds)",
        # The thread that watches memory lasts as long as the process.
        "-Wl,-z,nodelete",
    ],
    linkshared = True,
    deps = [
        "exports.lds",
        ":provider",
    ],
)

installed(
    name = "installed",
    files = {":libxrcm-fi.so": "lib/libfabric/"},
    visibility = ["//:__pkg__"],
)
