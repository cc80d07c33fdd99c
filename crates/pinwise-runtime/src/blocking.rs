//! The blocking forms of `async` calls.
//!
//! A transport writes each call once, as a future. These run it on the calling thread, with no
//! executor.

use std::time::Duration;

use pinwise::Result;

use crate::block_on;

/// Runs a future on this thread to its end. It is [`block_on`] with no timeout, so the future must
/// bound its own waits. Never call it from a [`Handler`](crate::Handler), whose loop it would stop.
pub fn block<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    block_on(Duration::MAX, future)
}

/// Defines, within an `impl`, a public blocking method for each `async` one, through [`block`].
///
/// The `async` method takes `&self` and returns a [`pinwise::Result`] of the type that is given.
///
/// ```
/// struct Client;
///
/// impl Client {
///     pub async fn double_async(&self, value: u32) -> pinwise::Result<u32> {
///         Ok(2 * value)
///     }
///
///     pinwise_runtime::blocking! {
///         double = double_async(value: u32) -> u32;
///     }
/// }
/// assert_eq!(Client.double(21).unwrap(), 42);
/// ```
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
