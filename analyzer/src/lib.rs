//! Turns a tprof-vmm profile into tables, call graphs and exports.
