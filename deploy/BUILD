load("//tools/bazel:install.bzl", "installed")

[genrule(
    name = name,
    srcs = [
        "debian/changelog",
        file + ".in",
    ],
    outs = [file],
    cmd = """
        version=$$(sed -n '1s/.*(\\(.*\\)).*/\\1/p' $(location debian/changelog))
        sed "s/@VERSION@/$$version/" $(location %s.in) >$@
    """ % file,
) for name, file in [
    ("pkg_config", "xrcm.pc"),
    ("cmake_version", "cmake/xrcm-config-version.cmake"),
]]

filegroup(
    name = "units",
    srcs = glob(["systemd/*"]),
)

installed(
    name = "installed",
    files = {
        ":cmake_version": "lib/cmake/xrcm/",
        ":pkg_config": "lib/pkgconfig/",
        ":units": "lib/systemd/system/",
        "cmake/xrcm-config.cmake": "lib/cmake/xrcm/",
        "sysusers.conf": "lib/sysusers.d/xrcm.conf",
        "xrcmd.toml": "share/xrcm/",
    },
    visibility = ["//:__pkg__"],
)
