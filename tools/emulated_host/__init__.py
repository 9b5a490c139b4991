"""A machine much like an Ubuntu 24.04 host, under QEMU's emulator, whose emulated CPU gives it a working /dev/kvm."""
