//! Samples the vCPUs of a tprof-vmm machine.
