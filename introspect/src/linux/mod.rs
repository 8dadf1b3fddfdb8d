//! Linux's own records.
