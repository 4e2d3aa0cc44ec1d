package(default_visibility = [
    "//client:__subpackages__",
    "//daemon:__subpackages__",
    "//tests:__subpackages__",
])

exports_files(["include/xrcm/result.h"])

cc_library(
    name = "result",
    hdrs = [
        "include/xrcm/result.h",
        "try.h",
    ],
    includes = ["include"],
)
