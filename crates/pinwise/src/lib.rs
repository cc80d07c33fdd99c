//! Safe RDMA that pins only what it uses, on real cards or in software.
