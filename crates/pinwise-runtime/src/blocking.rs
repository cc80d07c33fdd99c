//! The blocking forms of `async` calls.

use std::time::Duration;

use pinwise::Result;

use crate::block_on;

/// Runs a future whose every wait has a limit of its own.
pub fn block<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    block_on(Duration::MAX, future)
}

/// Defines the blocking form of each `NAME_async` method, which has limits of its own.
#[macro_export]
macro_rules! blocking {
    ($($(#[$doc:meta])* $name:ident = $twin:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        $(#[$doc])*
        #[doc = concat!("\nThe blocking form of [`", stringify!($twin), "`](Self::", stringify!($twin), ").")]
        pub fn $name(&self, $($argument: $type),*) -> ::pinwise::Result<$output> {
            $crate::block(self.$twin($($argument),*))
        }
    )*};
}
