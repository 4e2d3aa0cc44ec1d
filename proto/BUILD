load("//tools/bazel:install.bzl", "installed")

installed(
    name = "installed",
    visibility = ["//:__pkg__"],
)
