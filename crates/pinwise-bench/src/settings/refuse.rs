//! The two ways in which an option is refused: by a condition, and by its range.

use std::{fmt::Display, ops::RangeInclusive};

use pinwise::{Error, Result};

pub(super) fn refuse_if(wrong: bool, message: impl Display) -> Result<()> {
    if wrong { Err(Error::invalid_input(message.to_string())) } else { Ok(()) }
}

pub(super) fn within<T>(
    flag: &str,
    value: Option<u64>,
    range: RangeInclusive<T>,
) -> Result<Option<T>>
where
    T: Display + PartialOrd + TryFrom<u64>,
{
    let check = |value| {
        T::try_from(value).ok().filter(|value| range.contains(value)).ok_or_else(|| {
            let least = range.start();
            let most = range.end();
            Error::invalid_input(format!("{flag} is {value}, but must be from {least} to {most}"))
        })
    };
    value.map(check).transpose()
}
