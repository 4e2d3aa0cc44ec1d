# What lets programs that are built on one system load on an older one. See docs/install.md.
package(default_visibility = ["//visibility:public"])

[config_setting(
    name = sanitizer,
    define_values = {"sanitizer": sanitizer},
) for sanitizer in ("asan", "tsan")]

config_setting(
    name = "conda",
    define_values = {"toolchain": "conda"},
)

# For everything that ships and calls what glibc added after 2.34.
cc_library(
    name = "old_glibc",
    srcs = ["arc4random.c"],
    alwayslink = True,
)

# For a library that is loaded into other people's programs, which may need another libstdc++ than
# the system's. Its version script must hide this copy. libgcc_s stays shared: cancelling a thread
# unwinds through every library with that one, and a second unwinder would abort.
cc_library(
    name = "private_libstdcxx",
    linkopts = select({
        # The sanitizers intercept calls into libstdc++.
        ":asan": [],
        ":tsan": [],
        "//conditions:default": [
            "-l:libstdc++.a",
            "-Wl,--gc-sections,--as-needed",
            # GCC refers to this weakly, which takes nothing from an archive.
            "-Wl,--undefined=__cxa_pure_virtual",
        ],
    }),
    deps = [":old_glibc"],
)

# For a library that contains nghttp2.
cc_library(
    name = "local_stderr",
    srcs = ["local_stderr.c"],
    linkopts = ["-Wl,--wrap=stderr"],
    alwayslink = True,
)

# For what is linked with -static-libgcc.
cc_library(
    name = "find_object",
    srcs = ["find_object.c"],
    alwayslink = True,
)

cc_test(
    name = "runtime_test",
    size = "small",
    srcs = ["runtime_test.cc"],
    deps = [
        ":find_object",
        ":old_glibc",
        "@gtest",
    ],
)
