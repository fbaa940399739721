# SPDX-License-Identifier: MIT OR GPL-2.0-only
# Builds perfvisor.ko for the running kernel, or for the one whose headers are in KDIR.
KDIR ?= /lib/modules/$(shell uname -r)/build

modules modules_install clean:
	$(MAKE) -C $(KDIR) M=$(CURDIR) $@

.PHONY: modules modules_install clean
