//! The pinwise provider for software iWARP over TCP (internal).
