//! RDMA benchmarks that speak perftest's protocol.
