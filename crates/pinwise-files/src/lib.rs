//! The local half of a copy, which NFS and RNBD share.

#![forbid(unsafe_code)]
