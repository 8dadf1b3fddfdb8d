//! The guests that tprof-vmm brings along, and its initramfs packer.
