//! The pinwise provider for devices that rdma-core drives (internal).
