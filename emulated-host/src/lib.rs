//! Runs a program on an emulated machine whose KVM works.
