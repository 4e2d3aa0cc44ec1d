load("//tools/bazel:install.bzl", "installed", "tree")

exports_files([".clang-tidy"])

installed(
    name = "installed",
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//client:installed",
        "//client/bench:installed",
        "//client/ofi:installed",
        "//client/xrcctl:installed",
        "//daemon:installed",
        "//deploy:installed",
        "//proto:installed",
        "//sim/cli:installed",
        "//sim/softhca:installed",
    ],
)

# What tools/install copies to its prefix.
tree(
    name = "dist",
    deps = [":installed"],
)
