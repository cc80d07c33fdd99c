//! Copies between a disk and a local file.
