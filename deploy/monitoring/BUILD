load("//tools/bazel:install.bzl", "installed")

installed(
    name = "installed",
    files = {
        "alerts.yml": "share/xrcm/monitoring/",
        "dashboard.json": "share/xrcm/monitoring/",
    },
    visibility = ["//:__pkg__"],
)
