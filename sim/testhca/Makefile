# Builds .build/testhca.ko for the guest's kernel. Never load it outside a virtual machine.
# Bazel does not build it, since a module needs the flags and tools of the kernel's own Makefiles.
UNPACKED := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/xrcm/unpacked
IMAGE := $(wildcard $(UNPACKED)/linux-image-amd64/boot/vmlinuz-*)
RELEASE := $(patsubst vmlinuz-%,%,$(notdir $(IMAGE)))
HEADERS := $(UNPACKED)/linux-headers-$(RELEASE)/usr/src
CONFIGURED := $(HEADERS)/linux-headers-$(RELEASE)
COMMON := $(HEADERS)/linux-headers-$(RELEASE:-amd64=-common)
ifeq ($(wildcard $(CONFIGURED)),)
$(error no kernel with its headers in $(UNPACKED): run tools/setup guest)
endif

# Kbuild writes beside the sources, so it gets links to them. It knows what is out of date. With
# BTF on, it would only complain that the headers come without a vmlinux.
module:
	mkdir -p .build
	ln -sf $(addprefix ../,Kbuild $(wildcard *.c *.h)) .build
	$(MAKE) -C $(COMMON) O=$(CONFIGURED) M=$(CURDIR)/.build CONFIG_DEBUG_INFO_BTF_MODULES= modules

# Kbuild's flags are GCC's, so clang-tidy gets only those that decide what the headers mean.
INCLUDES := $(foreach part,arch/x86/include arch/x86/include/generated include \
  arch/x86/include/uapi arch/x86/include/generated/uapi include/uapi include/generated/uapi, \
  $(wildcard $(COMMON)/$(part) $(CONFIGURED)/$(part)))
tidy:
	clang-tidy-19 --quiet --header-filter='/sim/testhca/' $(wildcard *.c) -- -std=gnu11 -nostdinc \
	  $(addprefix -isystem ,$(INCLUDES)) -include linux/kconfig.h -include linux/compiler_types.h \
	  -D__KERNEL__ -DMODULE -DCC_USING_FENTRY -DKBUILD_MODNAME='"testhca"' -O2 -w

.PHONY: module tidy
