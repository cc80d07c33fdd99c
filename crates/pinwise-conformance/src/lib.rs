//! One test suite for every pinwise provider.
