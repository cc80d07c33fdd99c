//! The releases of rdma-core that the cards run on, and where they are installed.

use std::{env, fmt, path::PathBuf};

use clap::ValueEnum;

/// A release of rdma-core.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, ValueEnum)]
pub enum Release {
    /// 28.9, from conda-forge. Ubuntu 20.04 has 28.
    #[value(alias = "28.9")]
    Oldest,
    /// The system's: 44 on Debian 12.
    System,
    /// 65.0, from conda-forge.
    #[value(alias = "65.0")]
    Newest,
}

impl Release {
    /// From the oldest to the newest.
    pub const ALL: [Self; 3] = [Self::Oldest, Self::System, Self::Newest];

    /// Where `install-releases` puts it, unless it is the system's.
    pub(crate) fn prefix(self) -> Option<PathBuf> {
        let version = match self {
            Self::Oldest => "28.9",
            Self::System => return None,
            Self::Newest => "65.0",
        };
        let home = || PathBuf::from(env::var_os("HOME").unwrap_or_default()).join(".cache");
        let cache = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty());
        let cache = cache.map_or_else(home, PathBuf::from);
        Some(cache.join("pinwise/rdma-core").join(version))
    }

    /// What to do to get it, if it is not installed.
    pub fn missing(self) -> Option<&'static str> {
        match self.prefix() {
            Some(prefix) => (!prefix.join("lib/libibverbs.so.1").exists())
                .then_some("run crates/pinwise-fake-cards/install-releases"),
            None => (!std::path::Path::new("/etc/libibverbs.d/mlx5.driver").exists())
                .then_some("install ibverbs-providers and librdmacm1"),
        }
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
