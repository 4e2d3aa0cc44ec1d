load("//tools/bazel:install.bzl", "installed")
load(":layer.bzl", "provider_library")

config_setting(
    name = "optimised",
    values = {"compilation_mode": "opt"},
    visibility = [":__subpackages__"],
)

provider_library(
    name = "entry",
    srcs = [
        "entry.cc",
        "old_libfabric.cc",
    ],
    deps = [
        "//provider/api",
        "//provider/rail:xrc",
        "//provider/shm",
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
        ":entry",
        "//tools/runtime:private_libstdcxx",
    ],
)

installed(
    name = "installed",
    files = {":libxrcm-fi.so": "lib/libfabric/"},
    visibility = ["//:__pkg__"],
)
